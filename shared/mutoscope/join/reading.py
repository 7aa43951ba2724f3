"""Reads training rows from files, an Arrow table or PostgreSQL, and checks them."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mutoscope.errors import MutoscopeError
from mutoscope.join import postgres
from mutoscope.join.rows import RowFile
from mutoscope.ledger.rows import FOR_TRAINING
from mutoscope.protocol.ids import folded
from mutoscope.protocol.sequences import Schema
from mutoscope.protocol.tokens import PREFIX, Token, read_token
from mutoscope.sequences import Table
from mutoscope.sequences.names import find_name
from mutoscope.sequences.sources.cells import plain
from mutoscope.sequences.sources.paths import Paths, open_sources
from mutoscope.sequences.sources.reader import Reader
from mutoscope.sequences.sources.source import ReadOptions, Source
from mutoscope.sequences.values import MISSING, Ints, Values

TOKEN = "token"
UNSET = Token(-1, -1)


class Wanted(NamedTuple):
    """JoinedDataset's arguments."""

    user: str | None
    time: str | None
    has_position: bool
    token: str | None
    query: str | None
    read_options: Mapping[str, Any]


def is_query(rows: Paths | pa.Table) -> bool:
    return isinstance(rows, str) and rows.startswith(postgres.SCHEMES)


def read_rows(rows: Paths | pa.Table, wanted: Wanted, table: Table) -> RowFile:
    if wanted.query and not is_query(rows):
        raise MutoscopeError("With a `query`, `rows` is a postgresql:// URL.")
    usual = (
        ("user", "time")
        if is_query(rows) and not wanted.query
        else (table.user_column, table.time_column)
    )
    user, time = wanted.user or usual[0], wanted.time or (None if wanted.has_position else usual[1])
    with tempfile.TemporaryDirectory(prefix="mutoscope-") as folder:
        if is_query(rows):
            query, arguments = (wanted.query, ()) if wanted.query else (FOR_TRAINING, (table.name,))
            sources = [postgres.query_source(str(rows), query, arguments, Path(folder))]
        else:
            # A header is known by the columns that it must have.
            options = ReadOptions(
                user=user, time=time, other_times=(wanted.token or TOKEN,), **wanted.read_options
            )
            sources = open_sources(rows, options, Path(folder))
        named = {folded(name) for source in sources for name in source.names} - {folded(user)}
        token = wanted.token or (
            TOKEN if TOKEN in named and any(map(_has_tokens, sources)) else None
        )
        if token and not wanted.time and folded(time or "") not in named:
            time = None
        # An item called 123 must get the same id in a row as in a history.
        types = {k: v for k, v in table.columns.items() if v == "text" and folded(k) in named}
        if token:
            types[
                sources[0].names[find_name(sources[0].names, token, sources[0].label)].strip()
            ] = "text"
        if is_query(rows) and not wanted.query:  # the ledger has each name as its table does
            types[user] = "text"
        types |= wanted.read_options.get("types", {})
        options = ReadOptions(user=user, time=time, **{**wanted.read_options, "types": types})
        reader, file = Reader(sources, options, [], held=table._has_names), RowFile()
        file.fill(_with_limits(reader, token, table))
    file.user, file.columns = reader.user, reader.columns
    file.has_time, file.has_tokens = time is not None, token is not None
    return file


def _has_tokens(source: Source) -> bool:
    """A column of that name may be something else, such as a word of a text."""
    for index in (i for i, name in enumerate(source.names) if folded(name) == TOKEN):
        for batch in source.batches():
            if len(texts := plain(batch[index]).cast(pa.large_string()).drop_null()):
                return bool(
                    pc.any(pc.match_substring_regex(texts, rf"(?i)^\s*{PREFIX}[0-9a-f]")).as_py()
                )
    return False


def _with_limits(
    reader: Reader, token: str | None, table: Table
) -> Iterator[tuple[Ints, list[Values]]]:
    schema = table._schema
    for rows in reader.rows():
        values = list(rows.columns.values())
        for name in (name for name in rows.columns if token and folded(name) == folded(token)):
            values += list(_limits(np.asarray(rows.columns[name]), rows.words.get(name), schema).T)
        # Users that come as integers may be the ids of a history's text.
        yield rows.users if None in rows.words else table._own_ids(rows.users), values


def _limits(ids: Ints, words: pa.RecordBatch | None, schema: Schema) -> Ints:
    """[rows, 2], from a text column's ids and their words. A row with no token gets UNSET."""
    texts = words["text"].to_pylist() if words else []
    known = np.append(words["id"].to_numpy() if words else ids[:0], MISSING)
    limits = np.array([*(read_token(text, schema) if text else UNSET for text in texts), UNSET])
    order = known.argsort()
    return limits[order[known.searchsorted(ids, sorter=order)]]
