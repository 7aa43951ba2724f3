"""The temporary file of training rows, from which each batch is taken."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mutoscope.join.groups import Groups
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.names import find_name
from mutoscope.sequences.sources.sql import connect_duckdb
from mutoscope.sequences.values import (
    MISSING,
    NOTHING,
    Ints,
    Lists,
    Values,
    ranges,
    user_keys,
)

SORTED_ROWS = 2**16


class RowFile:
    """A row is its user, each column and perhaps its token's two limits, as int64.

    A list is its length and its start.
    """

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="mutoscope-rows-"))
        self.count = self.user_count = 0  # users are counted by `sort`
        self.columns: list[Column] = []
        self.user, self.has_time, self.has_tokens = "", False, False
        self.position: int | None = None  # the index of that column
        self.groups: Groups | None = None
        self.fingerprint = ""
        weakref.finalize(self, _remove, self.folder, os.getpid())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mapped"}

    def fill(self, batches: Iterable[tuple[Ints, list[Values]]]) -> None:
        with (self.folder / "rows").open("wb") as rows, (self.folder / "items").open("wb") as items:
            items.write(bytes(8))  # an empty file cannot be mapped
            for users, columns in batches:
                cells = [users]
                for values in columns:
                    if isinstance(values, Lists):
                        cells += [values.lengths, items.tell() // 8 + values.offsets[:-1]]
                        items.write(np.ascontiguousarray(values.values).data)
                    else:
                        cells.append(values)
                rows.write(np.stack(cells, axis=1).ravel().data)
                self.count += len(users)

    def sort(self) -> None:
        """Into the order of the events on disk: by user's key, and by time or position."""
        rows, moment = self._mapped[0], 0 if self.has_time else self.position
        moments, row = self.users if moment is None else self.column(moment), rows[0].nbytes

        def piece(start: int) -> pa.RecordBatch:
            some = slice(start, start + SORTED_ROWS)
            cells = pa.Array.from_buffers(
                pa.binary(row), len(rows[some]), [None, pa.py_buffer(rows[some])]
            )
            numbers = start + np.arange(len(cells))
            return pa.record_batch(
                [user_keys(self.users[some]), moments[some], numbers, cells],
                names=["key", "moment", "number", "cells"],
            )

        pieces = map(piece, range(0, self.count, SORTED_ROWS))
        with connect_duckdb(self.folder) as duck, (self.folder / "sorted").open("wb") as file:
            unsorted = duck.from_arrow(pa.RecordBatchReader.from_batches(piece(0).schema, pieces))
            last = NOTHING
            for batch in unsorted.order("key, moment, number").to_arrow_reader(SORTED_ROWS):
                keys = np.append(last, batch["key"].to_numpy())
                self.user_count += int(np.count_nonzero(np.diff(keys))) + (not len(last))
                file.write(batch["cells"].buffers()[2][: len(batch) * row])
                last = keys[-1:]
        (self.folder / "sorted").replace(self.folder / "rows")
        del self._mapped

    @property
    def users(self) -> Ints:
        return self._mapped[0][:, 0] if self.count else NOTHING

    def column(self, index: int) -> Ints:
        """A view of the file, for a column of single values."""
        if not self.count or self.columns[index].kind == "empty":
            return np.broadcast_to(np.int64(MISSING), self.count)
        before = sum(1 + each.is_list for each in self.columns[:index] if each.kind != "empty")
        return self._mapped[0][:, 1 + before]

    def find(self, name: str) -> int:
        return find_name([column.name for column in self.columns], name, "The rows' file")

    def take(self, indices: Ints) -> tuple[Ints, list[Values], Ints | None]:
        rows, items = self._mapped
        cells = iter(rows[indices].T.copy())
        users, columns = next(cells), []
        for column in self.columns:
            values: Values = np.full(len(users), MISSING) if column.kind == "empty" else next(cells)
            if column.is_list and column.kind != "empty":
                lengths = np.asarray(values)
                values = Lists(lengths, items[ranges(next(cells), lengths.clip(min=0))])
            columns.append(values)
        return users, columns, np.stack(list(cells), axis=1) if self.has_tokens else None

    @cached_property
    def _mapped(self) -> tuple[Ints, Ints]:
        rows, items = (np.memmap(self.folder / name, np.int64, "r") for name in ("rows", "items"))
        return np.asarray(rows).reshape(self.count, -1), np.asarray(items)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked worker
        shutil.rmtree(folder, ignore_errors=True)
