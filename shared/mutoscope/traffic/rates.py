"""Measures that stand still under steady load, so that the table made from them does not flap."""

import math

WINDOWS = 4  # each four times as long as the last
SHORTEST_JOBS, SHORTEST_S, LONGEST_S = 30, 2.0, 3600.0
CHANGE_DEVIATIONS = 4.5
HOLD_DEVIATIONS, HOLD_SHARE = 2.5, 0.03


def with_hysteresis(old: float, new: float, samples: float) -> float:
    """`old`, unless `new`, from so many random samples, differs by more than chance explains."""
    allowed = max(HOLD_DEVIATIONS / math.sqrt(max(samples, 1)), HOLD_SHARE)
    return old if old and abs(new - old) <= allowed * min(old, new) else new


class Rate:
    """Jobs a second, over the longest stretch in which that has not changed.

    A short window notices a jump at once, and a longer one a drift. Whichever notices makes the
    longer ones forget what came before.
    """

    def __init__(self) -> None:
        self.per_s = 0.0
        self._windows = [(0.0, 0.0)] * WINDOWS  # jobs, seconds

    def add(self, jobs: int, span_s: float) -> None:
        if span_s <= 0:
            return
        shortest_s = max(SHORTEST_JOBS / self.per_s, SHORTEST_S) if self.per_s else SHORTEST_S
        windows = self._windows
        for i, (count, seconds) in enumerate(windows):
            kept = math.exp(-span_s / min(shortest_s * 4**i, LONGEST_S))
            windows[i] = (count * kept + jobs, seconds * kept + span_s)
        for i, (count, seconds) in enumerate(windows[:-1]):
            expected = seconds * windows[-1][0] / windows[-1][1]
            # The root of a count deviates by 1/2 at any rate, and by 1/√8 in a fading window.
            if abs(math.sqrt(count) - math.sqrt(expected)) > CHANGE_DEVIATIONS / math.sqrt(8):
                windows[i:] = [windows[i]] * (WINDOWS - i)
                break
        count, seconds = windows[-1]
        self.per_s = with_hysteresis(self.per_s, count / seconds, count)
