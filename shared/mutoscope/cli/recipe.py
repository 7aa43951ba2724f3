"""From the flags of `load` or `simulate` to the jobs that they mean."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from mutoscope.cli.traffic_options import by_region, job_times
from mutoscope.errors import MutoscopeError
from mutoscope.traffic.simulation.workload import Arrival, Pattern, Workload

if TYPE_CHECKING:
    from mutoscope.traffic.simulation.trace import Trace

USUAL_LOAD = 0.9
PEAKS = {"steady": 1.0, "ramp": 2.0, "spike": 5.0}
SPIKE_JOB_TIMES = 10
MAX_JOBS = 2_000_000


@dataclass(frozen=True, kw_only=True)
class Sources:
    """Where the times of jobs come from. Each field is the flag of its name."""

    trace: Path | None
    durations: Path | None
    job_time: str | None
    time_column: str | None
    seconds_column: str | None
    region_column: str | None
    time_format: str | None
    decimal: str | None

    def read(self, speed: float = 1) -> tuple[Trace | None, Sequence[float] | None]:
        """The trace, and the job times. --job-time and --durations replace a trace's own."""
        if self.durations and self.job_time:
            raise MutoscopeError("Give --job-time or --durations, and not both.")
        trace = self._read(self.trace).sped_up(speed) if self.trace else None
        seconds: Sequence[float] | None = job_times(self.job_time) if self.job_time else None
        if self.durations and not (seconds := self._read(self.durations).sped_up(speed).seconds):
            raise MutoscopeError(f"{self.durations} has no durations. Check --seconds-column.")
        if trace and seconds:
            return replace(trace, seconds=None), seconds
        return trace, trace.seconds if trace else seconds

    def _read(self, path: Path) -> Trace:
        from mutoscope.load.traces import Columns, read_trace

        names = (self.time_column, self.seconds_column, self.region_column)
        return read_trace(path, Columns(*names, self.time_format, self.decimal))


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Each field is the flag of its name."""

    load: float | None
    rate: float | None
    demand: str | None
    pattern: Pattern
    peak: float | None
    spike: float | None
    jobs: int | None
    duration: float | None
    high: float
    low: float
    busiest: bool
    seed: int

    def __post_init__(self) -> None:
        if self.load and self.rate:
            raise MutoscopeError("Give --load or --rate, and not both.")
        if self.high + self.low > 1:
            raise MutoscopeError("--high and --low are shares, and together at most 1.")
        if (self.peak and self.pattern == "steady") or (self.spike and self.pattern != "spike"):
            raise MutoscopeError("--peak needs a --pattern, and --spike needs --pattern spike.")

    def arrivals(
        self,
        workers: dict[str, int],
        homes: list[str],
        trace: Trace | None,
        seconds: Sequence[float],
        usual_s: float,
    ) -> list[Arrival]:
        """`usual_s` is the duration if the flags give no bound."""
        if trace and (self.load or self.rate or self.pattern != "steady"):
            raise MutoscopeError("A trace has its own rate and pattern. --speed replays it faster.")
        job_s, peak = fmean(seconds), self.peak or PEAKS[self.pattern]
        rate = self.rate or (self.load or USUAL_LOAD) * sum(workers.values()) / job_s
        shares = self._shares(workers, homes, trace)
        duration_s = self.duration or (math.inf if self.jobs else usual_s)
        spike_s = self.spike or SPIKE_JOB_TIMES * job_s
        if self.jobs and not self.duration and self.pattern != "steady":
            extra_s = (peak - 1) * spike_s if self.pattern == "spike" else 0
            even_s = max(self.jobs / rate - extra_s, self.jobs / rate / peak)
            duration_s = even_s * (2 / peak if self.pattern == "ramp" else 1)
        workload = Workload(
            rates={home: rate * share / sum(shares.values()) for home, share in shares.items()},
            seconds=seconds,
            duration_s=duration_s,
            jobs=min(self.jobs or math.inf, MAX_JOBS + 1),
            pattern=self.pattern,
            peak=peak,
            spike_s=spike_s,
            high=self.high,
            low=self.low,
            trace=trace.busiest(duration_s, self.jobs) if trace and self.busiest else trace,
            seed=self.seed,
        )
        is_far_over = not trace and min(rate * duration_s, self.jobs or math.inf) > 2 * MAX_JOBS
        if is_far_over or len(arrivals := list(workload.arrivals())) > MAX_JOBS:
            raise MutoscopeError(f"That is over {MAX_JOBS:,} jobs. Lower --jobs or --duration.")
        if not arrivals:
            raise MutoscopeError("No job arrives in that time. Raise --duration, or give --jobs.")
        return arrivals

    def _shares(
        self, workers: dict[str, int], homes: list[str], trace: Trace | None
    ) -> dict[str, float]:
        shares: dict[str, float] = {home: workers[home] for home in homes}
        if self.demand:
            shares = by_region(self.demand, "--demand", homes)
        for region in sorted({*shares, *(trace.regions or () if trace else ())} - set(homes)):
            raise MutoscopeError(f"No gateway is in {region!r}. The regions: {', '.join(homes)}.")
        return shares if any(shares.values()) else dict.fromkeys(homes, 1)
