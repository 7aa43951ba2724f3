"""Learns how long a model's jobs take, from their size, frames and parameters."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mutoscope.protocol.internal import Shape

MEMORY_JOBS = 50
MAX_SHAPES, MAX_SETTINGS = 256, 24
MOST_RUNNING = 4  # mean job times, so that one endless job cannot stretch every wait
RIDGE = 1e-4


@dataclass(slots=True)
class _Mean:
    seconds: float
    count: int = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += (seconds - self.seconds) / min(self.count, MEMORY_JOBS)


class Costs:
    """A shape that has run costs what it cost then. Any other is read off a fit to those."""

    def __init__(self) -> None:
        self._all = _Mean(1.0)
        self._squares = _Mean(0.0)
        self._squared_errors = _Mean(0.0)
        self._shapes: OrderedDict[Shape, _Mean] = OrderedDict()
        self._fitted: Callable[[Shape], float] | None = None
        self._refit_at = 0

    @property
    def job_s(self) -> float:
        return self._all.seconds

    @property
    def running_s(self) -> float:
        """The mean length of the job that a busy worker is found with: long ones weigh more."""
        weighted_s = self._squares.seconds / max(self.job_s, 1e-9)
        return min(max(weighted_s, self.job_s), MOST_RUNNING * self.job_s)

    @property
    def error_s(self) -> float:
        """How far an estimate is off, as a root mean square."""
        return math.sqrt(self._squared_errors.seconds)

    def expect(self, job_s: float) -> None:
        """The model's own guess, which holds until a job has been measured."""
        if not self._all.count:
            self._all.seconds = job_s

    def measure(self, shape: Shape | None, job_s: float) -> None:
        if self._all.count:
            error_s = min(abs(job_s - self.estimate_s(shape)), MOST_RUNNING * self.job_s)
            self._squared_errors.add(error_s**2)
        self._all.add(job_s)
        self._squares.add(job_s**2)
        if shape is not None:
            self._shapes.setdefault(shape, _Mean(job_s)).add(job_s)
            self._shapes.move_to_end(shape)
            if len(self._shapes) > MAX_SHAPES:
                self._shapes.popitem(last=False)

    def estimate_s(self, shape: Shape | None) -> float:
        if shape is None or len(self._shapes) < 2:
            return self._all.seconds
        if known := self._shapes.get(shape):
            return known.seconds
        if self._fitted is None or self._all.count >= self._refit_at:
            self._fitted = _fit(self._shapes)
            self._refit_at = self._all.count + 1 + len(self._shapes) // 4
        return self._fitted(shape)


def _fit(shapes: dict[Shape, _Mean]) -> Callable[[Shape], float]:
    """Time as a sum of terms, each a setting's value or presence, alone or for each pixel."""
    common = Counter(name for shape in shapes for name, _ in shape.settings)
    names = [name for name, _ in common.most_common(MAX_SETTINGS)]

    def terms(shape: Shape) -> list[float]:
        settings = dict(shape.settings)
        alone = [1.0, *(settings.get(n, 0.0) for n in names), *(n in settings for n in names)]
        return [*alone, *(term * shape.size**2 * shape.frames for term in alone), shape.frames]

    seconds = np.array([mean.seconds for mean in shapes.values()])
    rows = np.array([terms(shape) for shape in shapes])
    centre, spread = rows.mean(0), rows.std(0)
    scale = np.where(spread > 1e-9 * np.abs(centre), spread, np.inf)
    rows = (rows - centre) / scale
    gram = rows.T @ rows + RIDGE * len(rows) * np.eye(len(centre))
    weights = np.linalg.solve(gram, rows.T @ (seconds - seconds.mean())) / scale
    usual, low, high = seconds.mean() - centre @ weights, seconds.min() / 4, seconds.max() * 16
    return lambda shape: float(min(max(usual + weights @ terms(shape), low), high))
