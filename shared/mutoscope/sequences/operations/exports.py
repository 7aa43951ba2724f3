"""Writes a table as one Parquet file, which `events load` and any other tool can read."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mutoscope.durability import replacing
from mutoscope.errors import naming_shortages
from mutoscope.protocol.sequences import Column
from mutoscope.protocol.urls import is_url
from mutoscope.s3 import Address, parse
from mutoscope.sequences.columns import TYPES, arrow_type
from mutoscope.sequences.history import History, items_of
from mutoscope.sequences.progress import Progress, quietly
from mutoscope.sequences.sources.s3_upload import Uploader
from mutoscope.sequences.table import Table
from mutoscope.sequences.values import MISSING, Ints

USERS_A_SCAN, VALUES_A_GROUP = 50_000, 4_000_000


@naming_shortages()
def export(table: Table, to: Address, *, progress: Progress = quietly) -> int:
    """Each user's events lie together, oldest first. Returns their number.

    The file appears only once it is whole, and an earlier one stays until then.
    """
    writing: AbstractContextManager[Any]
    if is_url(to):
        writing = Uploader(to).open(parse(to).path)
    else:
        Path(to).parent.mkdir(parents=True, exist_ok=True)
        writing = replacing(Path(to))
    table = Table(table._source, table.name, token=table.token)
    users, columns = np.sort(table.users()), table._schema.columns[table.is_static :]
    pages = np.array_split(users, len(users) // USERS_A_SCAN + 1)
    are_numbers = all((table.text(table.user_column, p) == p.astype(str)).all() for p in pages)
    fields = [(table.user_column, TYPES["integer" if are_numbers else "text"])]
    schema = pa.schema(fields + [(column.name, arrow_type(column)) for column in columns])
    done = events = 0
    with writing as stream, pq.ParquetWriter(stream, schema, compression="zstd") as file:
        for some in _groups(table, pages):
            history = table.scan(some)
            names = some if are_numbers else table.text(table.user_column, some)
            values = [_as_arrow(history, column) for column in columns]
            file.write_table(
                pa.table([names.repeat(np.diff(history.offsets)), *values], schema=schema)
            )
            events += int(history.offsets[-1])
            progress("export", (done := done + len(some)) / len(users))
    return events


def _groups(table: Table, pages: list[Ints]) -> Iterator[Ints]:
    widths = sum(64 if column.is_list else 1 for column in table._schema.columns)
    for page in (page for page in pages if len(page)):
        ends = table.scan(page, columns=[]).offsets[1:] * widths // VALUES_A_GROUP
        yield from np.split(page, np.flatnonzero(np.diff(ends)) + 1)


def _as_arrow(history: History, column: Column) -> pa.Array:
    name, absent = column.name, items_of(history._find(column.name)[1], column).ravel() == MISSING
    if column.kind == "empty":
        items = pa.nulls(len(absent))
    else:
        plain = history.text(name) if column.kind == "text" else history[name]
        item = arrow_type(column).value_type if column.is_list else arrow_type(column)
        items = pa.array(plain.ravel(), item, mask=absent)
    if not column.is_list:
        return items
    offsets, mask = history.item_offsets(name), pa.array(history.missing(name))
    if column.size:
        return pa.FixedSizeListArray.from_arrays(items, column.size, mask=mask)
    return pa.LargeListArray.from_arrays(offsets, items, mask=mask)
