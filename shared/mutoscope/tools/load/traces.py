"""Reads a file of past jobs: when each arrived and, if it says, where and for how long."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import folded
from mutoscope.protocol.limits import MAX_TIMEOUT_S
from mutoscope.sequences.names import find_name
from mutoscope.sequences.sources.paths import open_sources
from mutoscope.sequences.sources.reader import Reader
from mutoscope.sequences.sources.source import ReadOptions
from mutoscope.sequences.values import MISSING, Ints
from mutoscope.tools.simulation.trace import Trace


def _spellings(*names: str) -> tuple[str, ...]:
    return tuple(each for name in names for each in (name, name.replace("_", " ")))


TIMES = _spellings("time", "timestamp", "gmt_create", "created_at", "arrival", "date", "ts")
SECONDS = _spellings("seconds", "duration_s", "duration", "exec_time_seconds", "work_s")
REGIONS = ("region",)
MAX_JOBS = 10_000_000


@dataclass(frozen=True)
class Columns:
    """Their names, where those are not the usual ones, and how to read their values."""

    time: str | None = None
    seconds: str | None = None
    region: str | None = None
    time_format: str | None = None
    decimal: str | None = None


def read_trace(path: Path, columns: Columns) -> Trace:
    """A job with an empty duration gets the mean of the others."""
    time, *others = [columns.time] if columns.time else TIMES
    options = ReadOptions(
        user=None,
        time=time,
        other_times=tuple(others),
        time_format=columns.time_format,
        decimal=columns.decimal,
    )
    with tempfile.TemporaryDirectory(prefix="mutoscope-") as scratch:
        sources = open_sources(path, options, Path(scratch))
        names = sources[0].names
        seconds = _find(names, columns.seconds, SECONDS, path)
        region = _find(names, columns.region, REGIONS, path)
        # The rest are text, so that no doubt about a column that is never used can stop it.
        time = _find(names, columns.time, TIMES, path) or time
        options.types.update({n: "text" for n in names if n.strip() not in (time, "")})
        options.types.update({n: "float" for n in names if n.strip() == seconds})
        reader = Reader(sources, options, [])
        parts: dict[str, list[Ints]] = {name: [] for name in (time, seconds, region) if name}
        words: dict[int, str] = {}
        count = 0
        for rows in reader.rows():
            if (count := count + len(rows.users)) > MAX_JOBS:
                raise MutoscopeError(f"{path} has over {MAX_JOBS:,} jobs. Give a part of it.")
            for name, part in parts.items():
                part.append(np.asarray(rows.columns[name]))
            if region and region in rows.words:
                words.update(zip(*rows.words[region].to_pydict().values(), strict=True))
    if not count:
        raise MutoscopeError(f"{path} has no jobs.")
    found = {name: np.concatenate(part) for name, part in parts.items()}
    order = np.argsort(found[time], kind="stable")
    if region and MISSING in found[region]:
        raise MutoscopeError(f"{path}: job {found[region].argmin() + 1} has no {region}.")
    return Trace(
        ((found[time][order] - found[time].min()) / 1e6).tolist(),
        _durations(found[seconds], f"{path}: the column {seconds}")[order].tolist()
        if seconds
        else None,
        [words[each] for each in found[region][order].tolist()] if region else None,
    )


def _find(names: list[str], given: str | None, usual: tuple[str, ...], path: Path) -> str | None:
    name = given or next((each for each in usual if each in map(folded, names)), None)
    return name and names[find_name(names, name, path)].strip()


def _durations(bits: Ints, label: str) -> np.ndarray:
    seconds, is_known = bits.view(np.float64), bits != MISSING
    if len(bad := np.flatnonzero(is_known & ~((seconds >= 0) & (seconds <= MAX_TIMEOUT_S)))):
        raise MutoscopeError(
            f"{label} has {seconds[bad[0]]:g} for job {bad[0] + 1}. It needs seconds, from 0 to "
            f"{MAX_TIMEOUT_S:g}."
        )
    if not seconds[is_known].any():
        raise MutoscopeError(f"{label} has no duration above 0.")
    return np.where(is_known, seconds, seconds[is_known].mean())
