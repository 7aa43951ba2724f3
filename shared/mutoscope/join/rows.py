"""Reads training rows, from files, a table in memory or a query, into a RowFile."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64

from mutoscope.errors import MutoscopeError
from mutoscope.join import postgres
from mutoscope.join.groups import Groups
from mutoscope.join.row_file import RowFile
from mutoscope.ledger.rows import FOR_TRAINING
from mutoscope.protocol.events import Labels
from mutoscope.protocol.ids import folded
from mutoscope.protocol.sequences import Column, Schema
from mutoscope.protocol.tokens import PREFIX, Token, read_token
from mutoscope.sequences import Table
from mutoscope.sequences.history import typed
from mutoscope.sequences.names import find_name
from mutoscope.sequences.sources.cells import plain
from mutoscope.sequences.sources.paths import Paths, open_sources
from mutoscope.sequences.sources.reader import Reader, Rows
from mutoscope.sequences.sources.source import ReadOptions, Source
from mutoscope.sequences.values import (
    MISSING,
    Ints,
    Values,
    streams,
)

TOKEN = "token"
UNSET = Token(-1, -1)


class Wanted(NamedTuple):
    """JoinedDataset's arguments."""

    user: str | None
    time: str | None
    position: str | None
    token: str | None
    group_by: str | None
    query: str | None
    read_options: Mapping[str, Any]
    in_blocks: bool


def is_query(rows: object) -> bool:
    return isinstance(rows, str) and rows.startswith(postgres.SCHEMES)


def read_rows(rows: Paths | pa.Table, wanted: Wanted, table: Table, *others: Table) -> RowFile:
    if wanted.query and not is_query(rows):
        raise MutoscopeError("With a `query`, `rows` is a postgresql:// URL.")
    is_ledger = is_query(rows) and not wanted.query
    own_time = None if table.is_static else table.time_column
    usual = ("user", "time") if is_ledger else (table.user_column, own_time)
    user, time = wanted.user or usual[0], wanted.time or (None if wanted.position else usual[1])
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
        types = {
            name: "text"
            for each in (*others, table)
            for name, kind in each.columns.items()
            if kind == "text" and folded(name) in named
        }
        if token:
            types[
                sources[0].names[find_name(sources[0].names, token, sources[0].label)].strip()
            ] = "text"
        if is_ledger:  # the ledger has each name as its table does
            types[user] = "text"
        types |= wanted.read_options.get("types", {})
        options = ReadOptions(user=user, time=time, **{**wanted.read_options, "types": types})
        reader, file = Reader(sources, options, [], held=table._has_names), RowFile()
        # The ledger's rows are labelled as time passes, and are the same rows for all that.
        fingerprint = _Fingerprint(Labels.__struct_fields__ if is_ledger else ())
        file.fill(_with_limits(map(fingerprint.add, reader.rows()), token, table))
        file.user, file.columns, file.fingerprint = reader.user, reader.columns, str(fingerprint)
        file.has_time, file.has_tokens = time is not None, token is not None
        if wanted.position:
            file.position = _find_position(file, wanted.position)
        if wanted.in_blocks and file.count:
            file.sort()
        if wanted.group_by:
            file.groups = _groups(file, wanted.group_by, token, reader)
    return file


class _Fingerprint:
    """A hash of the rows' values. It is the same however the rows are cut into files or batches."""

    def __init__(self, ignored: Iterable[str]) -> None:
        self._ignored = set(ignored)
        self._hashes: defaultdict[int, xxh3_64] = defaultdict(xxh3_64)

    def add(self, rows: Rows) -> Rows:
        columns = (values for name, values in rows.columns.items() if name not in self._ignored)
        for index, stream in enumerate(chain([rows.users], *map(streams, columns))):
            self._hashes[index].update(np.ascontiguousarray(stream).data)
        return rows

    def __str__(self) -> str:
        return xxh3_64(b"".join(each.digest() for each in self._hashes.values())).hexdigest()


def _find_position(file: RowFile, name: str) -> int:
    column = file.columns[index := file.find(name)]
    if file.count and (column.type != "integer" or file.column(index).min() < 0):
        raise MutoscopeError(
            f"The rows' column {column.name} needs a whole number in every row, from 0."
        )
    return index


def _groups(file: RowFile, name: str, token: str | None, reader: Reader) -> Groups:
    shared = {file.user: file.users}
    for index in (0 if file.has_time else None, file.position, token and file.find(token)):
        if isinstance(index, int):
            shared[file.columns[index].name] = file.column(index)
    if folded(name) == folded(file.user):
        return Groups(file.users, shared, partial(_spelt, reader, Column(file.user, "integer")))
    column = file.columns[index := file.find(name)]
    if file.count and (column.is_list or column.has_missing):
        raise MutoscopeError(f"`group_by` needs one value of {column.name} in every row.")
    return Groups(file.column(index), shared, partial(_spelt, reader, column))


def _spelt(reader: Reader, column: Column, value: int) -> str:
    """For an error. Only ids were kept, so a text is looked for in the rows again."""
    key = None if column.name == reader.user else column.name
    for words in (rows.words[key] for rows in reader.rows() if key in rows.words):
        for index in np.flatnonzero(words["id"].to_numpy() == value):
            return f"{column.name} = {words['text'][index].as_py()!r}"
    return f"{column.name} = {typed(np.array([value]), column)[0]}"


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
    batches: Iterable[Rows], token: str | None, table: Table
) -> Iterator[tuple[Ints, list[Values]]]:
    schema = table._schema
    for rows in batches:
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
