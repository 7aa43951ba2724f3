"""Past traffic: its peak, its busiest stretch, and what it would be if it grew."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import numpy as np


@dataclass(frozen=True)
class Trace:
    """Past jobs, in order, from 0 s. A column that the file lacks is None."""

    at_s: Sequence[float]
    seconds: Sequence[float] | None = None
    regions: Sequence[str] | None = None

    def sped_up(self, speed: float) -> "Trace":
        """Gaps and durations alike, so that the load stays the same."""
        seconds = self.seconds and [each / speed for each in self.seconds]
        return Trace([each / speed for each in self.at_s], seconds, self.regions)

    def busiest(self, span_s: float = math.inf, jobs: int | None = None) -> "Trace":
        """The stretch within both bounds that has the most jobs, and then is the shortest."""
        at_s = np.array(self.at_s)
        starts = np.arange(len(at_s))
        ends = np.minimum(
            np.searchsorted(at_s, at_s + span_s, "right"), starts + (jobs or len(at_s))
        )
        start = int(np.lexsort((at_s[ends - 1] - at_s, starts - ends))[0])
        return self._picked([(self.at_s[i], i) for i in range(start, ends[start])])

    def peak_rates(self, window_s: float) -> dict[str, float]:
        """Jobs of the mean length a second, in each region's own busiest window."""
        at_s, homes = np.array(self.at_s), np.array(self.regions or [""] * len(self.at_s))
        work = (
            np.array(self.seconds) / np.mean(self.seconds) if self.seconds else np.ones(len(at_s))
        )
        window_s, rates = min(window_s, max(at_s[-1], 1.0)), {}
        for region in sorted(set(homes.tolist())):
            times_s, done = at_s[homes == region], np.append(0, work[homes == region].cumsum())
            within = done[np.searchsorted(times_s, times_s + window_s, "right")] - done[:-1]
            rates[region] = float(within.max() / window_s)
        return rates

    def grown(self, growth: float, spread_s: float, rng: Random) -> "Trace":
        """Copies, each shifted by up to `spread_s`: new users have bursts, but at other moments."""
        picks = []
        for copy in range(math.ceil(growth)):
            shift_s = rng.uniform(0, spread_s)
            kept = (
                i for i in range(len(self.at_s)) if not (i or copy) or rng.random() < growth - copy
            )
            picks += [(self.at_s[i] + shift_s, i) for i in kept]
        return self._picked(sorted(picks))

    def _picked(self, picks: list[tuple[float, int]]) -> "Trace":
        return Trace(
            [at_s - picks[0][0] for at_s, _ in picks],
            self.seconds and [self.seconds[i] for _, i in picks],
            self.regions and [self.regions[i] for _, i in picks],
        )
