"""A table as a dataset reads it: pinned, and with its scans checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Column, Join, Scan
from mutoscope.sequences import Table
from mutoscope.sequences.history import FORGOTTEN, Arrays, answer_join, part_of, unpacked
from mutoscope.sequences.remote.client import Remote
from mutoscope.sequences.values import EARLIEST, LATEST, NOTHING, Ints, Values, take

Span = timedelta | np.timedelta64


class Events(NamedTuple):
    """A part of a batch, before it becomes tensors. `times` are there if they were asked for."""

    columns: list[Column]
    values: list[Values]
    offsets: Ints
    times: Ints | None = None

    def take(self, columns: list[Column], events: Ints, offsets: Ints) -> "Events":
        names = [column.name for column in self.columns]
        chosen = [names.index(column.name) for column in columns]
        return Events(
            [self.columns[index] for index in chosen],
            [take(self.values[index], events) for index in chosen],
            offsets,
            None if self.times is None else self.times[events],
        )


@dataclass(frozen=True)
class Selection:
    """Which events of a table are wanted, and which of their columns."""

    table: Table
    columns: Sequence[str] | None = None
    last: int | None = None
    where: Mapping[str, Any] | None = None
    lookback: Span | None = None

    @classmethod
    def given(cls, given: Table | Mapping[str, Any], option: str, *allowed: str) -> "Selection":
        if isinstance(given, Table):
            return cls(given)
        is_mapping = isinstance(given, Mapping) and isinstance(given.get("table"), Table)
        if not is_mapping or given.keys() - {"table", *allowed}:
            raise MutoscopeError(
                f"Each of `{option}` is a table, or a dict of a `table` and any of: "
                f"{', '.join(allowed)}."
            )
        return cls(**given)


class Scanned:
    """One scan of each batch. It is checked at once, and lacks only its users and their bounds."""

    def __init__(self, selection: Selection, with_times: bool) -> None:
        self.table = table = selection.table
        self.lookback_us = micros(selection.lookback, "lookback")
        self.scan = table._request(selection.last, selection.columns, selection.where)
        self.columns = table._columns_of(self.scan)
        time = table.time_column if with_times and not table.is_static else None
        if time and time not in self.scan.columns:
            self.scan.columns.append(time)
        self._time = self.scan.columns.index(time) if time else None
        self._scanned = table._columns_of(self.scan)

    def between(self, users: Ints, after: Ints | None, before: Ints | None) -> Scan:
        after = np.full(len(users), EARLIEST) if after is None else after
        before = np.full(len(users), LATEST) if before is None else before
        return msgspec.structs.replace(
            self.scan, users=users.tobytes(), after=after.tobytes(), before=before.tobytes()
        )

    def before(self, users: Ints, times: Ints | None) -> Scan:
        if times is None or self.table.is_static:
            return self.between(users, None, None)
        return self.between(users, times - self.lookback_us if self.lookback_us else None, times)

    def events(self, arrays: Arrays) -> Events:
        columns, values, offsets = unpacked(arrays, self._scanned)
        times = None if self._time is None else np.asarray(values[self._time])
        return Events(columns[: len(self.columns)], values[: len(self.columns)], offsets, times)


def pinned(table: Table, token: str | None = None) -> Table:
    return Table(table._source, table.name, token=token or table.token)


def answer(table: Table, scans: dict[str, Scan], connector: bool | None) -> dict[str, Arrays]:
    source, join = table._source, Join(scans)
    is_away = isinstance(source, Remote) and (
        source.prefers_connector() if connector is None else connector
    )
    arrays = source.answer(join) if is_away else answer_join(source, join)  # type: ignore[arg-type]
    return {part: part_of(arrays, part) for part in scans}


def forgotten_among(table: Table, users: Ints) -> Ints:
    never = np.full(len(users), EARLIEST)
    scan = Scanned(Selection(table, [], 0), with_times=False).between(users, never, never)
    return table._source.answer(scan).get(FORGOTTEN, NOTHING)


def micros(span: Span | None, name: str) -> int | None:
    if span is None:
        return None
    if isinstance(span, timedelta | np.timedelta64):
        found = int(np.timedelta64(span).astype("timedelta64[us]").view(np.int64))
        if 0 < found < 2**61:
            return found
    raise MutoscopeError(f"`{name}` is a positive timedelta, and got {span!r}.")
