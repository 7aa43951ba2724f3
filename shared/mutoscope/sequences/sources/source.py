"""A file, or an Arrow table, as batches of rows whose values are not yet checked."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mutoscope.errors import MutoscopeError, shortage_in

BATCH_ROWS = 122_880
LIST_BATCH_ROWS = 4096  # a list may be an embedding of a thousand numbers


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """`user` and `time` name columns. docs/event-files.md explains the rest.

    `other_times` are names to try, in order, in a file that has no column `time`.
    `if_no_time` ends the error about a file that has none of them.
    """

    user: str | None
    time: str | None
    other_times: tuple[str, ...] = ()
    if_no_time: str = ""
    names: list[str] | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    decimal: str | None = None
    time_format: str | None = None
    types: dict[str, str] = field(default_factory=dict)
    skip_bad_rows: bool = False


class Source:
    """`typed` has the names of the columns that the file itself calls text."""

    label: str
    names: list[str]
    typed: frozenset[str] = frozenset()
    rows: int | None = None  # known after the first pass, at the latest
    ends_mid_line = False
    may_have_decimal_commas = False

    def batches(self) -> Iterator[pa.RecordBatch]:
        raise NotImplementedError

    def place(self, row: int) -> str:
        """Where the row of this index is, in the user's terms."""
        return f"{self.label}, row {row + 1}"

    def rejects(self) -> tuple[int, str]:
        """How many rows the last pass could not split into fields, and a message for the first."""
        return 0, ""


def batch_rows(schema: pa.Schema) -> int:
    return LIST_BATCH_ROWS if any(pa.types.is_nested(kind) for kind in schema.types) else BATCH_ROWS


def _text_columns(schema: pa.Schema) -> frozenset[str]:
    return frozenset(f.name for f in schema if "string" in str(f.type) or "binary" in str(f.type))


def _without_index(names: list[str]) -> list[str]:
    """pandas adds a column for an index that has no name."""
    return [name for name in names if not name.startswith("__index_level_")]


class ArrowSource(Source):
    def __init__(self, table: pa.Table) -> None:
        if (names := _without_index(table.column_names)) != table.column_names:
            table = table.select(names)
        self.label, self.names, self.rows = "the Arrow table", table.column_names, len(table)
        self.typed = _text_columns(table.schema)
        self._table = table

    def batches(self) -> Iterator[pa.RecordBatch]:
        yield from self._table.to_batches(batch_rows(self._table.schema))


class ParquetSource(Source):
    def __init__(self, path: Path, label: str) -> None:
        self.label, self._path = label, path
        with self._open() as file:
            self._schema, self.rows = file.schema_arrow, file.metadata.num_rows
        self.names = _without_index(self._schema.names)
        self.typed = _text_columns(self._schema)

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            try:
                for batch in file.iter_batches(batch_rows(self._schema)):
                    yield batch.select(self.names)
            except (pa.ArrowException, OSError) as error:
                fault = MutoscopeError(f"{self.label} is damaged: {error}")
                raise shortage_in(error) or fault from error

    def _open(self) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(
                pa.OSFile(bytes(self._path)),
                buffer_size=1 << 20,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
            )
        except pa.ArrowException as error:
            raise MutoscopeError(f"{self.label} is a truncated or damaged Parquet file.") from error
