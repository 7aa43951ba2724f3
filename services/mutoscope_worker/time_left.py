"""Estimates how long a running job still needs, from its own pace and from the job before it."""

MEASURED_S = 0.5  # of progress in a stage, before its pace counts


class TimeLeft:
    """`before` is the last job that ended well, and `pixels` the volume of this one's video."""

    def __init__(self, expected_s: float, pixels: int, before: "TimeLeft | None", now_s: float):
        self.stages_s: dict[str, float] = {}  # how long each would take from its beginning
        self._pixels, self._end_s = pixels, now_s + expected_s
        scale = pixels / before._pixels if before else 1.0
        self._before_s = {k: s * scale for k, s in before.stages_s.items()} if before else {}
        self._stage, self._began_s = "", now_s
        self._first: tuple[float, float] | None = None

    def estimate_s(self, stage: str, fraction: float, now_s: float) -> float | None:
        if stage != self._stage:
            self.end_stage(now_s)
            self._stage, self._began_s, self._first = stage, now_s, None
        # A resumed stage leaps to where it was, so the pace counts from its first real progress.
        if fraction > 0 and self._first is None:
            self._first = fraction, now_s
        if self._first and fraction > self._first[0] and now_s - self._first[1] >= MEASURED_S:
            self.stages_s[stage] = (now_s - self._first[1]) / (fraction - self._first[0])
        if stage not in self.stages_s:
            return round(self._end_s - now_s, 1) if now_s < self._end_s else None
        order = list(self._before_s)
        later = order[order.index(stage) + 1 :] if stage in order else []
        left_s = (1 - fraction) * self.stages_s[stage] + sum(self._before_s[s] for s in later)
        self._end_s = now_s + left_s
        return round(left_s, 1)

    def end_stage(self, now_s: float) -> None:
        if self._stage:
            self.stages_s.setdefault(self._stage, now_s - self._began_s)
