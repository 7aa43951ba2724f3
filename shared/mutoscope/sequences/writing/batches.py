"""Turns a stream's batches of checked events into the arrays of a frame."""

from collections.abc import Iterable
from itertools import chain, compress
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from mutoscope.protocol.ids import user_id
from mutoscope.protocol.sequences import Column
from mutoscope.protocol.stream import Batch
from mutoscope.sequences.layout.arrow import arrow_type
from mutoscope.sequences.layout.manifest import ARRIVAL, SERIAL_STEP
from mutoscope.sequences.layout.tail import Frame
from mutoscope.sequences.sources.cells import Flags
from mutoscope.sequences.sources.column_parser import ColumnParser, float_bits
from mutoscope.sequences.sources.times import TimeParser
from mutoscope.sequences.values import MISSING, streams, user_keys

T = TypeVar("T")


class Arrived:
    """Batches that have the same columns, each with its serial. `users` are every event's."""

    def __init__(self, batches: list[Batch], serials: list[int]) -> None:
        self._batches = batches
        self._serials = np.repeat(serials, [len(batch.users) for batch in batches])
        self._names = list(chain.from_iterable(batch.users for batch in batches))
        self._has_names = str in set(map(type, self._names))
        ids = list(map(user_id, self._names)) if self._has_names else self._names
        self.users = np.array(ids, np.int64)

    def ids(self, kept: Flags) -> list[str | None]:
        return _only(kept, (batch.ids for batch in self._batches))

    def fill(self, frame: Frame, kept: Flags) -> None:
        if not kept.any():
            return
        frame.keys = user_keys(users := self.users[kept]).tobytes()
        frame.arrivals = (self._serials[kept] * SERIAL_STEP).tobytes()
        if self._has_names:
            pairs = zip(users.tolist(), _only(kept, [self._names]), strict=True)
            if spelt := {user: name for user, name in pairs if isinstance(name, str)}:
                ids = np.array(list(spelt), np.int64).tobytes()
                frame.words[ARRIVAL] = ids, list(spelt.values())
        for i, column in enumerate(self._batches[0].columns):
            _add_column(frame, column, _only(kept, (batch.values[i] for batch in self._batches)))


def _only(kept: Flags, lists: Iterable[list[T]]) -> list[T]:
    values = chain.from_iterable(lists)
    return list(values if kept.all() else compress(values, kept.tolist()))


def _add_column(frame: Frame, column: Column, values: list[Any]) -> None:
    array = pa.array(values, pa.int64() if column.type == "time" else arrow_type(column))
    if column.type in ("integer", "time", "float"):  # a Field would cost more than the rest of it
        if column.kind == "float":
            stored = float_bits(array.to_numpy(zero_copy_only=False))
        else:
            stored = (array.fill_null(MISSING) if array.null_count else array).to_numpy()
        frame.columns.append((column, [stored.tobytes()]))
        return
    converted, _, words = ColumnParser(TimeParser(None), set()).convert(array, column)
    frame.columns.append((column, [stream.tobytes() for stream in streams(converted)]))
    if words:
        frame.words[column.name] = words["id"].to_numpy().tobytes(), words["text"].to_pylist()
