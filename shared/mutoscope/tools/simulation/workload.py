"""The jobs of a load test or a simulation: when each arrives, where, and how long it takes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from random import Random
from typing import TYPE_CHECKING, Literal, NamedTuple

from mutoscope.protocol.public import Priority

if TYPE_CHECKING:
    from mutoscope.tools.simulation.trace import Trace

Pattern = Literal["steady", "ramp", "spike"]


class Arrival(NamedTuple):
    at_s: float
    region: str
    seconds: float
    priority: Priority = "normal"


@dataclass(frozen=True, kw_only=True)
class Workload:
    """`rates` are jobs a second, for each region. With a trace they only share out its jobs.

    A ramp rises from nothing to `peak` times the rates. A spike has that height, and begins a
    third of the way in. It all ends after `duration_s` or `jobs`, whichever comes first.
    """

    rates: dict[str, float]
    seconds: Sequence[float]
    duration_s: float = math.inf
    jobs: float = math.inf
    pattern: Pattern = "steady"
    peak: float = 1.0
    spike_s: float = 0.0
    high: float = 0.0
    low: float = 0.0
    trace: "Trace | None" = None
    seed: int = 0

    def arrivals(self) -> Iterator[Arrival]:
        rng, trace = Random(self.seed), self.trace
        regions, weights = list(self.rates), list(accumulate(self.rates.values()))
        for i, at_s in enumerate(trace.at_s if trace else self._random_times(rng)):
            if i >= self.jobs or at_s > self.duration_s:
                return
            draw = rng.random()
            yield Arrival(
                at_s,
                trace.regions[i]
                if trace and trace.regions
                else rng.choices(regions, cum_weights=weights)[0],
                trace.seconds[i] if trace and trace.seconds else rng.choice(self.seconds),
                "high" if draw < self.high else "low" if draw >= 1 - self.low else "normal",
            )

    def _random_times(self, rng: Random) -> Iterator[float]:
        """Poisson arrivals: an even stream of them, on a clock that the pattern stretches."""
        rate, even_s = sum(self.rates.values()), 0.0
        begins_s = self.duration_s / 3
        while True:
            even_s += rng.expovariate(rate)
            if self.pattern == "ramp":
                yield math.sqrt(2 * even_s * self.duration_s / self.peak)
            elif self.pattern == "spike" and even_s > begins_s:
                inside_s = min(even_s - begins_s, self.peak * self.spike_s)
                yield even_s - inside_s + inside_s / self.peak
            else:
                yield even_s
