"""A gateway's knowledge of which models have no worker, and how long one would take to come."""

import math
from collections.abc import Iterable

from msgspec.structs import astuple, replace

from mutoscope.protocol.internal import ModelInfo, ModelTimes
from mutoscope.protocol.public import ModelState, Problem
from mutoscope.traffic.config import Config

USUAL_JOB_S, USUAL_START_S = 60.0, 30.0  # where none was measured, and none stated
SILENCE_S = 2.5  # a worker names its model every second
SOONEST_RETRY_S = 2.0
OVERDUE_SHARE = 0.1  # of its time so far, what a worker that should be warm is given


def merge(views: Iterable[ModelTimes]) -> ModelTimes:
    """The longest of each time that any of them knows."""
    return ModelTimes(*map(max, zip(*map(astuple, views), strict=True)))


class ColdStarts:
    """`own` has the models that were declared to this gateway, or that its region has had."""

    def __init__(self, config: Config) -> None:
        self.own: dict[str, ModelTimes] = {}
        self._config = config
        self._fleet: dict[str, ModelTimes] = {}
        self._learned_s = -math.inf
        self._job_s: dict[str, float] = {}
        self._warm_s: dict[str, float] = {}
        self._slowest_s: dict[str, float] = {}  # when the worker of the longest start was heard
        self._loading: dict[str, tuple[float, float]] = {}  # since when, and when last heard

    def __contains__(self, model: str) -> bool:
        return model in self.own or model in self._fleet

    @property
    def names(self) -> list[str]:
        return sorted({*self.own, *self._fleet})

    def hear(self, info: ModelInfo, now_s: float) -> None:
        """Of several workers that load, the first to have begun counts, and of several warm ones
        the slowest, as the next may find nothing cached either.
        """
        times = self.own.setdefault(model := info.name, ModelTimes())
        if not info.loading:
            self._warm_s[model] = self._warm_s.get(model, -math.inf) if info.leaving else now_s
            has_gone = now_s - self._slowest_s.get(model, -math.inf) > SILENCE_S
            if info.load_s and (has_gone or info.load_s >= times.start_s):
                self.own[model], self._slowest_s[model] = replace(times, start_s=info.load_s), now_s
        elif info.load_s + 1 >= self._loading_s(model, now_s):
            self._loading[model] = (now_s - info.load_s, now_s)

    def learn(self, fleet: dict[str, ModelTimes], now_s: float) -> None:
        self._fleet, self._learned_s = fleet, now_s

    def measure(self, job_s: dict[str, float]) -> None:
        """The ledger's job times. A model that it no longer lists keeps its last."""
        self._job_s |= job_s

    def report(self, now_s: float) -> dict[str, ModelTimes]:
        """Nothing from the table goes back to the aggregator, or no name could ever be retired."""
        return {model: self._own_times(model, now_s) for model in self.own}

    def job_s(self, model: str, now_s: float) -> float:
        times = self._times(model, now_s)
        return times.job_s or times.stated_job_s or USUAL_JOB_S

    def was_warm(self, model: str) -> bool:
        return model in self._warm_s

    def state(self, model: str, is_routed: bool, now_s: float) -> ModelState:
        if is_routed or now_s - self._warm_s.get(model, -math.inf) <= SILENCE_S:
            return "warm"
        return "loading" if self._times(model, now_s).loading_s else "cold"

    def refusal(self, model: str, now_s: float) -> Problem:
        times = self._times(model, now_s)
        left_s = max(
            start_s(times) - times.loading_s, OVERDUE_SHARE * times.loading_s, SOONEST_RETRY_S
        )
        advice = (
            f"One has been loading for {times.loading_s:.0f} s."
            if times.loading_s
            else "Wait for one to be started, or start one with `mutoscope run worker`."
        )
        message = f"No worker is ready for the model {model!r}. {advice}"
        return Problem("overloaded", message, round(left_s, 1))

    def _loading_s(self, model: str, now_s: float) -> float:
        since_s, heard_s = self._loading.get(model, (0.0, -math.inf))
        return max(now_s - since_s, 1e-3) if now_s - heard_s <= SILENCE_S else 0.0

    def _own_times(self, model: str, now_s: float) -> ModelTimes:
        times, job_s = self.own.get(model, ModelTimes()), self._job_s.get(model, 0.0)
        return replace(times, job_s=job_s, loading_s=self._loading_s(model, now_s))

    def _times(self, model: str, now_s: float) -> ModelTimes:
        fleet, age_s = self._fleet.get(model, ModelTimes()), now_s - self._learned_s
        if fleet.loading_s:
            loading_s = fleet.loading_s + age_s if age_s <= self._config.stale_s else 0.0
            fleet = replace(fleet, loading_s=loading_s)
        return merge([fleet, self._own_times(model, now_s)])


def start_s(times: ModelTimes) -> float:
    return times.start_s or times.stated_start_s or USUAL_START_S
