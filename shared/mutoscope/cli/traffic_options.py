"""The flags that describe traffic, which `load`, `simulate` and `plan` share."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from mutoscope.cli.options import finite
from mutoscope.cli.options import text as text
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.limits import MAX_TIMEOUT_S
from mutoscope.protocol.subjects import check_region
from mutoscope.traffic.simulation.workload import Pattern

MAX_REGIONS = 200


def number(metavar: str, help: str, least: float = 1e-6, most: float = 1e9) -> Any:
    return typer.Option(metavar=metavar, help=help, min=least, max=most, callback=finite)


Load = Annotated[float | None, number("X", "Demand, as a share of capacity. Default: 0.9.")]
Rate = Annotated[float | None, number("R", "Jobs a second, in place of --load.")]
Demand = Annotated[
    str | None, text("A=3,B=1", "How the regions share the jobs. Default: as they do the workers.")
]
Shape = Annotated[Pattern, typer.Option(case_sensitive=False, help="How the rate changes.")]
Peak = Annotated[
    float | None, number("X", "Times the rate: where a ramp ends (2), or a spike's height (5).")
]
Spike = Annotated[float | None, number("SECONDS", "A spike's length. Default: ten job times.")]
Jobs = Annotated[int | None, typer.Option(metavar="N", min=1, help="Stop after so many jobs.")]
Duration = Annotated[float | None, number("SECONDS", "Stop after this long.")]
High = Annotated[float, number("SHARE", "The share of jobs with high priority.", 0, 1)]
Low = Annotated[float, number("SHARE", "The share of jobs with low priority.", 0, 1)]
TraceFile = Annotated[Path | None, text("FILE", "Past jobs: CSV, JSON Lines or Parquet.")]
Speed = Annotated[float, number("X", "Divides a file's gaps and durations alike.")]
Busiest = Annotated[
    bool, typer.Option("--busiest", help="Replay the trace's busiest stretch, and not its start.")
]
Durations = Annotated[Path | None, text("FILE", "Draw each job's time from this trace's.")]
JobTime = Annotated[str | None, text("SECONDS", "A job's time. 10,10,120 is a mix of them.")]
TimeColumn = Annotated[str | None, text("COL", "A trace's arrival times.")]
SecondsColumn = Annotated[str | None, text("COL", "A trace's durations, in seconds.")]
RegionColumn = Annotated[str | None, text("COL", "A trace's regions.")]
TimeFormat = Annotated[str | None, text("F", "s, ms, us, ns, excel, or as %d/%m/%Y.")]
Decimal = Annotated[str | None, text("MARK", "A trace's decimal mark, where 1,234 is in doubt.")]
Seed = Annotated[int, typer.Option(metavar="N", help="The same seed gives the same jobs.")]
Chart = Annotated[Path | None, text("FILE", "Draw the run as a .png, .svg or .pdf.")]


def by_region(spelt: str, flag: str, regions: list[str] | None = None) -> dict[str, float]:
    """From `eu=3,us=1` or, for known `regions`, from one number for all or one for each."""
    parts = [part.rpartition("=") for part in spelt.split(",")]
    names = [name.strip() for name, _, _ in parts]
    values = [_amount(value, flag, 1e9) for _, _, value in parts]
    if regions and not any(names) and len(values) in (1, len(regions)):
        names, values = regions, values * (len(regions) // len(values))
    if not all(names) or len(set(names)) < len(names) or len(names) > MAX_REGIONS:
        raise MutoscopeError(
            f"{flag} takes a number for each region, once, such as eu=3,us=1, for up to "
            f"{MAX_REGIONS} regions."
        )
    if not any(values):
        raise MutoscopeError(f"{flag} needs a number above 0.")
    return dict(zip(map(check_region, names), values, strict=True))


def job_times(spelt: str) -> list[float]:
    seconds = [_amount(each, "--job-time", MAX_TIMEOUT_S) for each in spelt.split(",")]
    if min(seconds) < 0.001:
        raise MutoscopeError("--job-time takes at least 0.001 seconds.")
    return seconds


def _amount(spelt: str, flag: str, most: float) -> float:
    try:
        value = float(spelt)
    except ValueError:
        value = math.nan
    if not 0 <= value <= most:
        raise MutoscopeError(f"{flag} takes numbers from 0 to {most:g}, and got {spelt!r}.")
    return value
