"""Folders named `day=2025-03-14`, as Spark and Hive write them, are partitions and columns.

A partition's name is all such folders of its path, as in `day=2025-03-14/hour=09`.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from mutoscope.protocol.ids import folded
from mutoscope.sequences.sources.source import Source

NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def is_pair(folder: str) -> bool:
    return "=" in folder[1:]


def pair_of(folder: str) -> tuple[str, str]:
    key, _, value = folder.partition("=")
    return unquote(key), unquote(value)


def natural(name: str) -> str:
    """A key that sorts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def with_partitions(source: Source, folders: Iterable[str]) -> Source:
    """A column that the file has itself outranks its folder's."""
    own = set(map(folded, source.names))
    pairs = map(pair_of, filter(is_pair, folders))
    values = {k: None if v == NO_VALUE else v for k, v in pairs if folded(k) not in own}
    return _Partitioned(source, values) if values else source


class _Partitioned(Source):
    def __init__(self, source: Source, values: dict[str, str | None]) -> None:
        self._source, self._values = source, values
        self.label, self.names = source.label, [*values, *source.names]
        self.typed, self.rows, self.ends_mid_line = source.typed, source.rows, source.ends_mid_line
        self.may_have_decimal_commas = source.may_have_decimal_commas

    def batches(self) -> Iterator[pa.RecordBatch]:
        with closing(self._source.batches()) as batches:  # type: ignore[type-var]
            for batch in batches:
                is_empty = pa.repeat(True, len(batch))
                for column in batch.columns:
                    is_empty = pc.and_(is_empty, column.is_null())
                scalars = (pa.scalar(value, pa.string()) for value in self._values.values())
                added = [pc.if_else(is_empty, None, value) for value in scalars]
                yield pa.record_batch([*added, *batch.columns], self.names)

    def place(self, row: int) -> str:
        return self._source.place(row)

    def rejects(self) -> tuple[int, str]:
        return self._source.rejects()
