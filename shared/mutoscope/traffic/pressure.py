"""Tells sustained overload from a burst."""

from collections import deque

LONG_JOB_TIMES, SHORT_JOB_TIMES = 15, 3
MOST_LOAD = 3.0  # of one job time, so that no single burst passes for an overload
RELIEF = 0.1


class Pressure:
    """Load is the work that arrives in a job time, over the work that the workers can do in it.

    An overload begins when the long average passes `limit`. It ends as soon as the short one is
    back within capacity, since the long one would remember a spike for twenty job times more.
    """

    def __init__(self, limit: float) -> None:
        self.is_overloaded = False
        self._limit = limit
        self._long = 0.0
        self._short: deque[float] = deque(maxlen=SHORT_JOB_TIMES)
        self._since_s: float | None = None
        self._work_s = 0.0

    def add(self, work_s: float) -> None:
        self._work_s += work_s

    def advance(self, job_s: float, workers: int, now_s: float) -> None:
        if self._since_s is None or not workers:
            self._since_s, self._work_s = now_s, 0.0
        job_s = max(job_s, 1e-3)
        passed = int((now_s - self._since_s) / job_s)
        self._since_s += passed * job_s
        for _ in range(min(passed, 4 * LONG_JOB_TIMES)):
            load, self._work_s = min(self._work_s / (workers * job_s), MOST_LOAD), 0.0
            self._long += (load - self._long) / LONG_JOB_TIMES
            self._short.append(load)
            if sum(self._short) < SHORT_JOB_TIMES:
                self._long = min(self._long, self._limit - RELIEF)
            self.is_overloaded = self._long > self._limit
