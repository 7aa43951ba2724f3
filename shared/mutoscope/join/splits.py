"""Rows that are made from the table itself: a split by time, and leave-one-out."""

from collections.abc import Iterator, Mapping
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


def rows_at(at: np.datetime64, windows: list[Window], table: Table) -> pa.Table:
    users = table.users()
    for least, after, before, where in windows:
        if least:
            scans = _scans(table, users, after=after, before=before, last=least, where=where)
            users = users[np.concatenate([np.diff(scan.offsets) for scan in scans]) == least]
    return pa.table({table.user_column: users, table.time_column: np.full(len(users), at)})


class LeaveOneOut:
    """Cuts histories and targets from each user's last events. It counts, so ties do no harm."""

    def __init__(self, split: str) -> None:
        if split not in AFTER_HISTORY:
            raise MutoscopeError(f"`split` is 'train', 'valid' or 'test', and got {split!r}.")
        self.split, self.after_history = split, AFTER_HISTORY[split]

    def rows(self, where: Mapping[str, Any] | None, table: Table) -> pa.Table:
        """A row's time is that of its last target."""
        users, least = table.users(), max(self.after_history + 1, FEWEST_EVENTS)
        enough, times = [], []
        for scan in _scans(table, users, last=least, where=where):
            enough.append(np.diff(scan.offsets) == least)
            times.append(scan[table.time_column][scan.offsets[1:][enough[-1]] - self.after_history])
        kept = users[np.concatenate(enough)]
        return pa.table({table.user_column: kept, table.time_column: np.concatenate(times)})

    def cut(self, offsets: Ints, times: Ints, since: Ints) -> dict[str, tuple[Ints, Ints]]:
        """For the history and the targets: which of the scanned events they have, and offsets."""
        lengths = np.diff(offsets)
        too_old = np.diff(offsets_of(times < since.repeat(lengths))[offsets])
        ends = offsets[1:] - self.after_history
        counts = (lengths - too_old - self.after_history).clip(min=0)
        history = ranges(ends - counts, counts), offsets_of(counts)
        if self.split == "train":
            return {"history": history, "targets": (history[0] + 1, history[1])}
        has_target = lengths >= self.after_history  # a forgotten user has none
        return {"history": history, "targets": (ends[has_target], offsets_of(has_target))}


def _scans(table: Table, users: Ints, **options: Any) -> Iterator[History]:
    for some in np.array_split(users, len(users) // USERS_A_SCAN + 1):
        yield table.scan(some, columns=[table.time_column], **options)
