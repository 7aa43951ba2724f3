"""Builds the dictionaries that turn a segment's ids back into text, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mutoscope.errors import MutoscopeError
from mutoscope.sequences.layout.segment import WORDS
from mutoscope.sequences.sources.sql import connect_duckdb, literal
from mutoscope.sequences.values import Ints

BATCH_ROWS = 250_000
HELD_BYTES = 1_000_000  # sorting so little takes less than starting DuckDB does


class _Pile:
    """Rows in memory, or in a Parquet file once they are many."""

    def __init__(self, path: Path) -> None:
        self.held: list[pa.RecordBatch] = []
        self.is_spilled = False
        self._path, self._held_bytes = path, 0

    def add(self, rows: pa.RecordBatch) -> None:
        self.held.append(rows)
        self._held_bytes += rows.nbytes
        if self._held_bytes > HELD_BYTES:
            self._spill()

    def as_sql(self) -> str:
        self._spill()
        self._file.close()
        return f"read_parquet({literal(self._path)})"

    def _spill(self) -> None:
        if not self.is_spilled:
            self._file = pq.ParquetWriter(self._path, self.held[0].schema, use_dictionary=False)
        if self.held:
            self._file.write_table(pa.Table.from_batches(self.held))
        self.held, self._held_bytes, self.is_spilled = [], 0, True


class Dictionaries:
    """Takes pairs of id and text in any order, with repeats, under each dictionary's file name.

    A segment gets only the words that it uses, so none outlives its events. Of two texts with one
    hash, a `strict` one refuses both, and with another the first in order counts.
    """

    def __init__(self, scratch: Path, strict: bool) -> None:
        self._scratch, self._strict = scratch, strict
        self._pairs: dict[str, _Pile] = {}
        self._used: dict[str, _Pile] = {}

    @property
    def names(self) -> list[str]:
        return list(self._pairs)

    def add(self, name: str, pairs: pa.RecordBatch) -> None:
        if len(pairs):
            self._pairs.setdefault(name, _Pile(self._scratch / name)).add(pairs.cast(WORDS))

    def use(self, ids: dict[str, Ints]) -> None:
        for name, some in ids.items():
            pile = self._used.setdefault(name, _Pile(self._scratch / f"{name}.used"))
            pile.add(pa.record_batch({"id": some}))

    def write(self, folder: Path) -> None:
        """Writes what was used since the last call."""
        for name, used in self._used.items():
            previous = pa.RecordBatch.from_pylist([], WORDS)
            with pa.ipc.new_file(str(folder / name), WORDS) as file:
                for batch in filter(len, self._sorted(self._pairs[name], used)):
                    if self._strict:
                        _check_distinct(pa.concat_batches([previous[-1:], batch.cast(WORDS)]))
                    file.write_batch(previous := batch.cast(WORDS))
        self._used = {}

    def _sorted(self, pairs: _Pile, used: _Pile) -> Iterator[pa.RecordBatch]:
        if not (pairs.is_spilled or used.is_spilled):
            table, ids = pa.Table.from_batches(pairs.held), pa.concat_batches(used.held)["id"]
            table = table.filter(pc.is_in(table["id"], ids)).sort_by(
                [(n, "ascending") for n in WORDS.names]
            )
            for batch in filter(len, table.combine_chunks().to_batches()):
                is_repeat = pc.and_(*(pc.equal(each[1:], each[:-1]) for each in batch.columns))
                yield batch.filter(np.append(True, ~is_repeat.to_numpy(False)))
            return
        wanted = f"id IN (SELECT id FROM {used.as_sql()})"
        query = f"SELECT DISTINCT * FROM {pairs.as_sql()} WHERE {wanted} ORDER BY 1, 2"
        with connect_duckdb(self._scratch) as duck:
            yield from duck.sql(query).to_arrow_reader(BATCH_ROWS)


def _check_distinct(pairs: pa.RecordBatch) -> None:
    for at in np.flatnonzero(np.diff(pairs["id"].to_numpy()) == 0):
        first, second = pairs["text"][at : at + 2].to_pylist()
        raise MutoscopeError(
            f"{first!r} and {second!r} have the same 64-bit hash, so the store could not tell them "
            "apart. Rename one."
        )
