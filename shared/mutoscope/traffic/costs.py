"""Learns how long a model's jobs take, from their size, frames and parameters."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from mutoscope.protocol.internal import Shape

MEMORY_JOBS = 50
MAX_SHAPES, MAX_SETTINGS = 256, 24
MOST_RUNNING = 4  # mean job times, so that one endless job cannot stretch every wait
QUICK_SHARE = 0.5  # of the full cost, until a quick job has run: a guess that errs high
NO_SHAPE = Shape(0, 0)
RIDGE = 1e-4


@dataclass(slots=True)
class _Mean:
    seconds: float
    count: int = 0

    def add(self, seconds: float) -> float:
        self.count += 1
        weight = self.count if self.count < MEMORY_JOBS else MEMORY_JOBS
        self.seconds += (seconds - self.seconds) / weight
        return self.seconds


class Costs:
    """A shape that has run costs what it cost then. Any other is read off a fit to those.

    The means are of jobs at full quality, and a quick job counts as what it would have cost.
    `running_s` is the mean length of the job that a busy worker is found with, so long ones weigh
    more in it. `error_s` is how far an estimate is off, as a root mean square.
    """

    def __init__(self) -> None:
        self.job_s = self.running_s = 1.0
        self.error_s = 0.0
        self._all = _Mean(1.0)
        self._squares = _Mean(0.0)
        self._squared_errors = _Mean(0.0)
        self._shapes: OrderedDict[Shape, _Mean] = OrderedDict()
        self._quick_shapes: OrderedDict[Shape, _Mean] = OrderedDict()
        self._quick, self._quick_in_full = _Mean(QUICK_SHARE), _Mean(1.0)
        self._fitted: Callable[[Shape], float] | None = None
        self._refit_at = 0

    def expect(self, job_s: float) -> None:
        """The model's own guess, which holds until a job has been measured."""
        if not self._all.count:
            self.job_s = self.running_s = self._all.seconds = job_s

    def measure(self, shape: Shape | None, job_s: float) -> float:
        """Gives the job's cost at full quality."""
        if shape is not None and shape.quick:
            return self._measure_quick(shape, job_s)
        if self._all.count:
            error_s = min(abs(job_s - self.estimate_s(shape)), MOST_RUNNING * self.job_s)
            self.error_s = math.sqrt(self._squared_errors.add(error_s * error_s))
        self._count(job_s, job_s * job_s)
        if shape is not None:
            _remember(self._shapes, shape, job_s)
        return job_s

    def _measure_quick(self, shape: Shape, job_s: float) -> float:
        full_s = self.estimate_s(_in_full(shape))
        if not self._all.count:  # the model's guess may be far too low
            full_s = max(full_s, job_s / QUICK_SHARE)
        self._count(full_s, full_s**2 + self.error_s**2)
        self._quick.add(job_s)
        self._quick_in_full.add(full_s)
        _remember(self._quick_shapes, shape, job_s)
        return full_s

    def _count(self, job_s: float, square: float) -> None:
        mean_s = self.job_s = self._all.add(job_s)
        weighted_s = self._squares.add(square) / (mean_s or 1)
        self.running_s = min(max(weighted_s, mean_s), MOST_RUNNING * mean_s)

    def estimate_s(self, shape: Shape | None) -> float:
        if shape is not None and shape.quick:
            if known := self._quick_shapes.get(shape):
                return known.seconds
            share = self._quick.seconds / max(self._quick_in_full.seconds, 1e-9)
            return share * self.estimate_s(_in_full(shape))
        if shape is None or len(self._shapes) < 2:
            return self._all.seconds
        if known := self._shapes.get(shape):
            return known.seconds
        if self._fitted is None or self._all.count >= self._refit_at:
            self._fitted = _fit(self._shapes)
            self._refit_at = self._all.count + 1 + len(self._shapes) // 4
        return self._fitted(shape)


def as_quick(shape: Shape | None) -> Shape:
    return replace(shape or NO_SHAPE, quick=True)


def _in_full(shape: Shape) -> Shape | None:
    return replace(shape, quick=False) if shape.size else None


def _remember(shapes: OrderedDict[Shape, _Mean], shape: Shape, job_s: float) -> None:
    shapes.setdefault(shape, _Mean(job_s)).add(job_s)
    shapes.move_to_end(shape)
    if len(shapes) > MAX_SHAPES:
        shapes.popitem(last=False)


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
