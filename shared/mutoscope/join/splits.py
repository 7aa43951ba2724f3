"""Rows that are made from the table itself: a split by time, and leave-one-out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.sequences import History, Table
from mutoscope.sequences.values import Ints, offsets_of, ranges

USERS_A_SCAN = 50_000
AFTER_HISTORY = {"test": 1, "valid": 2, "train": 3}  # how many of a user's events follow it
FEWEST_EVENTS = 3  # so that valid and test have the same users, and each of them a history


class Window(NamedTuple):
    """A user gets a row only with `least` events in it."""

    least: int
    after: np.datetime64 | None
    before: np.datetime64
    where: Mapping[str, Any] | None


@dataclass(frozen=True)
class ByTime:
    at: np.datetime64
    windows: list[Window]

    @property
    def recipe(self) -> str:
        """With the table, this decides the rows."""
        return repr(
            [self.at, *((*each[:3], _plain(each.where)) for each in self.windows if each.least)]
        )

    def rows(self, table: Table) -> pa.Table:
        users = table.users()
        for least, after, before, where in self.windows:
            if least:
                scans = _scans(
                    table, users, after=after, before=before, last=least, columns=[], where=where
                )
                users = users[np.concatenate([np.diff(scan.offsets) for scan in scans]) == least]
        return pa.table({table.user_column: users, table.time_column: np.full(len(users), self.at)})


@dataclass(frozen=True)
class LeaveOneOut:
    """Cuts histories and targets from each user's last events. It counts, so ties do no harm."""

    split: str
    where: Mapping[str, Any] | None

    def __post_init__(self) -> None:
        if self.split not in AFTER_HISTORY:
            raise MutoscopeError(f"`split` is 'train', 'valid' or 'test', and got {self.split!r}.")

    @property
    def recipe(self) -> str:
        return repr([self.split, _plain(self.where)])

    @property
    def after_history(self) -> int:
        return AFTER_HISTORY[self.split]

    def rows(self, table: Table) -> pa.Table:
        """A row's time is that of its last target."""
        users, least = table.users(), max(self.after_history + 1, FEWEST_EVENTS)
        columns = [] if table.is_static else [table.time_column]
        enough, times = [], []
        for scan in _scans(table, users, last=least, columns=columns, where=self.where):
            enough.append(np.diff(scan.offsets) == least)
            times += [
                scan[name][scan.offsets[1:][enough[-1]] - self.after_history] for name in scan
            ]
        rows = {table.user_column: users[np.concatenate(enough)]}
        return pa.table(rows | {name: np.concatenate(times) for name in columns})

    def cut(self, offsets: Ints, too_old: Ints | int) -> dict[str, tuple[Ints, Ints]]:
        """For the history and the targets: which of the scanned events they have, and offsets."""
        lengths, ends = np.diff(offsets), offsets[1:] - self.after_history
        counts = (lengths - too_old - self.after_history).clip(min=0)
        history = ranges(ends - counts, counts), offsets_of(counts)
        if self.split == "train":
            return {"history": history, "targets": (history[0] + 1, history[1])}
        has_target = lengths >= self.after_history  # a forgotten user has none
        return {"history": history, "targets": (ends[has_target], offsets_of(has_target))}


Split = ByTime | LeaveOneOut


def _scans(table: Table, users: Ints, **options: Any) -> Iterator[History]:
    for some in np.array_split(users, len(users) // USERS_A_SCAN + 1):
        yield table.scan(some, **options)


def _plain(where: Mapping[str, Any] | None) -> dict[str, Any]:
    """A set of strings has another order in each process."""
    return {
        name: sorted(map(repr, value)) if isinstance(value, set | frozenset) else value
        for name, value in (where or {}).items()
    }
