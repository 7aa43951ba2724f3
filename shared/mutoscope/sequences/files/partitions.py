"""Folders named `day=2025-03-14`, as Spark and Hive write them, stand for columns."""

from collections.abc import Iterator
from contextlib import closing
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from mutoscope.protocol.ids import folded
from mutoscope.sequences.files.source import Source

NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def with_partitions(source: Source, folders: tuple[str, ...]) -> Source:
    """A column that the file has itself outranks its folder's."""
    own = set(map(folded, source.names))
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:])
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
