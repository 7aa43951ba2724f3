"""Training rows in a temporary file, from which a batch can take any of them."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mutoscope.protocol.sequences import Column
from mutoscope.sequences.values import MISSING, Ints, Lists, Values, ranges

ROWS_A_STEP = 4096


class RowFile:
    """A row is its user, each column and perhaps its token's two limits, as int64.

    A list is its length and its start.
    """

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="mutoscope-rows-"))
        self.count = 0
        self.columns: list[Column] = []
        self.user, self.has_time, self.has_tokens = "", False, False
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

    def least(self, index: int) -> int:
        """Of a column of integers."""
        starts = range(0, self.count, ROWS_A_STEP)
        steps = (np.arange(start, min(start + ROWS_A_STEP, self.count)) for start in starts)
        return min((int(np.min(self.take(step)[1][index])) for step in steps), default=0)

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
