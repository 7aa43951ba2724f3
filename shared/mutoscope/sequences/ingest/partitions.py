"""Decides which partition each file of a load is of, and which stored files it takes the place of.

A name alone cannot tell: `hour=09` comes round each day. So a stored partition counts as the one
that is being loaded only if it also covers the same times.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import folded
from mutoscope.sequences.origins import Origin, Spread
from mutoscope.sequences.sources.partitions import is_pair, natural, pair_of
from mutoscope.sequences.sources.paths import File
from mutoscope.sequences.values import LATEST, Ints

Folders = tuple[str, ...]
Stored = dict[int, Origin]

POINTS_A_BATCH = 64
DAY_US = 86_400 * 10**6
UNITS_US = {
    "minute|min": DAY_US // 1440,
    "hour|hr|h": DAY_US // 24,
    "day|date|dt|ds|d": DAY_US,
    "week": 7 * DAY_US,
    "month": 28 * DAY_US,
    "year": 365 * DAY_US,
}
DATE = re.compile(r"(19|20)\d\d([-_./]?[01]\d[-_./]?[0-3]\d(\D.*|\d{2,6})?|-W?\d\d?(-\d\d?)?)")
NO_TIMES = Spread(1, 0, -1)  # of a file with no events, which covers nothing


class Times:
    """A few of each batch's times, which are enough to tell what each file covers."""

    def __init__(self) -> None:
        self._points: dict[int, list[tuple[Ints, int]]] = defaultdict(list)

    def add(self, file: int, times: Ints) -> None:
        if len(times):
            self._points[file].append(
                (times[:: -(-len(times) // POINTS_A_BATCH)].copy(), len(times))
            )

    def of(self, files: Iterable[int]) -> Spread:
        if not (batches := [batch for file in files for batch in self._points[file]]):
            return NO_TIMES
        points = np.concatenate([some for some, _ in batches])
        weights = np.concatenate([np.full(len(some), n / len(some)) for some, n in batches])
        found = np.quantile(points, [0.05, 0.5, 0.95], weights=weights, method="inverted_cdf")
        return Spread(*map(int, found))


def under_name(files: list[File], name: str, stored: Stored) -> list[File]:
    """The files as `--partition` has them: in the folder that it names, if it names one."""
    own = [_named(name, file.partition) for file in files]
    if all(own):
        return [f._replace(whole_from=len(folders)) for f, folders in zip(files, own, strict=True)]
    folders = _only_one(name, stored)
    if not folders and all(map(is_pair, _split(name))):
        folders = _split(name)
    return [
        f._replace(partition=folders, home="", source="", whole_from=len(folders)) for f in files
    ]


def origins_of(files: list[File], times: Times) -> list[Origin]:
    together = defaultdict(list)
    for number, file in enumerate(files):
        together[file.home].append(number)
    spreads = {home: times.of(numbers) for home, numbers in together.items()}
    return [
        Origin(
            "/".join(f.partition), f.within, times.of([n]), spreads[f.home], not f.whole_from,
            f.source,
        )
        for n, f in enumerate(files)
    ]  # fmt: skip


def superseded(files: list[File], new: list[Origin], stored: Stored, is_named: bool) -> set[int]:
    """The stored files that these replace: a whole folder its partition, and a file itself.

    With `is_named`, the user has said which partition, so a date in its name is enough. If they
    have not, a source that shares a stored partition with another is replaced only by itself.
    """
    index, found, wholes = _Index(stored), set(), set()
    shared = defaultdict(set)
    for each in stored.values():
        shared[each.partition, each.folder_times.middle // DAY_US].add(each.source)
    rivals = {source for some in shared.values() if len(some - {""}) > 1 for source in some}

    def alike(rows: Ints, folders: Folders, times: Spread, source: str) -> list[int]:
        if rivals and not is_named:
            others = rivals - {source, ""}
            rows = rows[
                np.array([stored[n].source not in others for n in rows[:, 0].tolist()], bool)
            ]
        is_alike = _cover_the_same(folders, rows[:, 1:4], times)
        if _is_dated(folders):
            is_alike |= is_named or times == NO_TIMES
            is_alike |= is_alike.any() & (rows[:, 4] == 1)  # a late file may cover any times
        return rows[is_alike, 0].tolist()

    for file, origin in zip(files, new, strict=True):
        if folders := _key(file.partition):
            rows = index.by_file[folders, origin.file]
            found.update(alike(rows, folders, origin.times, file.source))
        if file.whole_from:
            wholes.add((folders, file.whole_from, origin.folder_times, file.source))
    for folders, outermost, times, source in wholes:
        for depth in range(outermost, len(folders) + 1):
            takes_inner = depth == len(folders) or (is_named and depth == outermost)
            rows = (index.under if takes_inner else index.exactly)[folders[:depth]]
            found.update(alike(rows, folders[:depth], times, source))
    return found


class _Index:
    """Stored files, as rows of a number, a Spread and whether the file was added on its own."""

    def __init__(self, stored: Stored) -> None:
        by_file, exactly, under = defaultdict(list), defaultdict(list), defaultdict(list)
        for number, origin in stored.items():
            folders = _key(_split(origin.partition))
            by_file[folders, origin.file].append([number, *origin.times, False])
            exactly[folders].append(row := [number, *origin.folder_times, origin.is_added])
            for depth in range(1, len(folders) + 1):
                under[folders[:depth]].append(row)
        self.by_file = _as_arrays(by_file)
        self.exactly, self.under = _as_arrays(exactly), _as_arrays(under)


def _as_arrays(rows: Mapping[Any, list[list[int]]]) -> dict[Any, Ints]:
    arrays = {key: np.array(each, np.int64) for key, each in rows.items()}
    return defaultdict(lambda: np.empty((0, 5), np.int64), arrays)


def kept_namesakes(files: list[File], kept: Iterable[Origin], is_named: bool) -> list[str]:
    """The stored partitions that the user may have expected these files to replace."""
    wholes = {f.partition for f in files if f.whole_from and (is_named or _is_dated(f.partition))}
    return sorted(set(map("/".join, wholes)) & {origin.partition for origin in kept}, key=natural)


def superseded_loads(files: list[File], names: Iterable[str]) -> list[str]:
    """Of the loads with these names, those that are called what a whole, dated folder is."""
    wholes = {file.partition for file in files if file.whole_from and _is_dated(file.partition)}
    spellings = {spelling for folders in wholes for spelling in _spellings(folders)}
    return [name for name in names if _plain(name) in spellings]


def files_named(name: str, stored: Stored) -> list[int]:
    """Those of the one partition that a user means. NAME@TIME tells apart several of one name."""
    plain, _, moment = name.rpartition("@")
    for given, start in ((name, ""), (plain, moment)):
        if folders := _only_one(given, stored):
            own = {n: o for n, o in stored.items() if _named(given, _split(o.partition)) == folders}
            rounds = dict(_rounds(folders, own))
            if len(chosen := [each for each in rounds if each.startswith(start)]) > 1:
                raise _in_doubt(name, [f"{given}@{each}" for each in chosen])
            return [number for each in chosen for number in rounds[each]]
    return []


def _rounds(folders: Folders, stored: Stored) -> Iterator[tuple[str, list[int]]]:
    """The files of each time that a name such as `hour=09` has come round, by its middle time."""
    unit_us = (not _is_dated(folders) and _unit_us(folders)) or LATEST
    numbers = sorted(stored, key=lambda number: stored[number].folder_times.middle)
    middles = np.array([stored[number].folder_times.middle for number in numbers])
    edges = np.flatnonzero(np.diff(middles) >= unit_us) + 1
    for some in np.split(np.arange(len(numbers)), edges):
        moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=int(middles[some[0]]))
        yield f"{moment:%Y-%m-%dT%H:%M}", [numbers[at] for at in some]


def _cover_the_same(folders: Folders, spreads: Ints, times: Spread) -> NDArray[np.bool_]:
    """Whether the middle of one lies within the other, or both in the unit that the name has."""
    (early, middle, late), unit_us = spreads.T, _unit_us(folders)
    has_theirs = (times.early <= middle) & (middle <= times.late)
    is_in_theirs = (early <= times.middle) & (times.middle <= late)
    if times == NO_TIMES:
        return has_theirs
    if _is_dated(folders):
        return has_theirs | is_in_theirs | (np.abs(middle - times.middle) < max(unit_us, DAY_US))
    if unit_us:  # the same hour of another day may have many late events of this one
        return (has_theirs & is_in_theirs) | (np.abs(middle - times.middle) < unit_us)
    return has_theirs | is_in_theirs


def _unit_us(folders: Folders) -> int:
    """The shortest span of time that a key stands for, or 0."""
    words = [folded(pair_of(folder)[0]).rpartition("_")[2] for folder in folders]
    units = (unit_us for keys, unit_us in UNITS_US.items() if set(keys.split("|")) & set(words))
    return min(units, default=0)


def _is_dated(folders: Folders) -> bool:
    """Whether its name can never come round again."""
    return any(
        DATE.fullmatch(value) or folded(key).endswith("year")
        for key, value in map(pair_of, folders)
    )


def _only_one(name: str, stored: Stored) -> Folders:
    """The stored folder that has this name, or () if none has."""
    partitions = {origin.partition for origin in stored.values()}
    found = {_named(name, _split(partition)) for partition in partitions} - {()}
    found = {folders for folders in found if _key(folders) == _key(_split(name))} or found
    if len(found) > 1:
        raise _in_doubt(name, map("/".join, found))
    return min(found, default=())


def _named(name: str, partition: Folders) -> Folders:
    """The partition's folders as far as those that `name` spells, or () if it spells none."""
    wanted = _plain(name)
    for end in range(1, len(partition) + 1):
        if any(wanted in _spellings(partition[start:end]) for start in range(end)):
            return partition[:end]
    return ()


def _spellings(folders: Folders) -> list[str]:
    """As they are, or as their bare values: `2025/03/14` and `2025-03-14` for three folders."""
    values = [pair_of(folder)[1] for folder in folders]
    return ["/".join(_key(folders)), "/".join(values), "-".join(values)]


def _plain(name: str) -> str:
    return "/".join(_key(_split(name)))


def _key(folders: Folders) -> Folders:
    """Keys match in any letter case, as columns do."""
    pairs = ((folder, *pair_of(folder)) for folder in folders)
    return tuple(f"{folded(k)}={v}" if is_pair(folder) else folder for folder, k, v in pairs)


def _split(name: str) -> Folders:
    return tuple(name.removesuffix("/").split("/")) if name else ()


def _in_doubt(name: str, choices: Iterable[str]) -> MutoscopeError:
    listed = sorted(choices, key=natural)
    shown = ", ".join(["..."] * (len(listed) > 5) + listed[-5:])
    return MutoscopeError(
        f"--partition {name} could be any of these, so give one in full: {shown}."
    )
