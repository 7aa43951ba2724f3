"""Builds the dictionaries that turn a segment's ids back into text, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mutoscope.errors import MutoscopeError
from mutoscope.sequences.engine import connect_duckdb, literal

WORDS = pa.schema([("id", pa.int64()), ("text", pa.large_string())])
BATCH_ROWS = 250_000


class Dictionaries:
    """Takes pairs of id and text in any order, with repeats, under each dictionary's file name."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._drafts: dict[str, pq.ParquetWriter] = {}

    def add(self, name: str, pairs: pa.RecordBatch) -> None:
        if len(pairs):
            if name not in self._drafts:
                self._drafts[name] = pq.ParquetWriter(
                    self._scratch / name, WORDS, use_dictionary=False
                )
            self._drafts[name].write_batch(pairs.cast(WORDS))

    def write(self, folder: Path) -> None:
        for name, draft in self._drafts.items():
            draft.close()
            with pa.ipc.new_file(str(folder / name), WORDS) as file:
                for batch in self._sorted(name):
                    file.write_batch(batch)

    def _sorted(self, name: str) -> Iterator[pa.RecordBatch]:
        draft = literal(self._scratch / name)
        query = f"SELECT DISTINCT id, text FROM read_parquet({draft}) ORDER BY id"
        previous = pa.RecordBatch.from_pylist([], WORDS)
        with connect_duckdb(self._scratch) as duck:
            for batch in duck.sql(query).to_arrow_reader(BATCH_ROWS):
                both = pa.concat_batches([previous[-1:], batch := batch.cast(WORDS)])
                for at in np.flatnonzero(np.diff(both["id"].to_numpy()) == 0):
                    first, second = both["text"][at : at + 2].to_pylist()
                    raise MutoscopeError(
                        f"{first!r} and {second!r} have the same 64-bit hash, so the store could "
                        "not tell them apart. Rename one."
                    )
                if len(batch):
                    previous = batch
                    yield batch
