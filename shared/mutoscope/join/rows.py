"""Training rows: read once into a temporary file, from which a Sampler picks each batch."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mutoscope.errors import MutoscopeError
from mutoscope.join import postgres
from mutoscope.ledger.rows import FOR_TRAINING
from mutoscope.protocol.ids import folded
from mutoscope.protocol.sequences import Column, Schema
from mutoscope.protocol.tokens import PREFIX, Token, read_token
from mutoscope.sequences import Table
from mutoscope.sequences.jit import kernel
from mutoscope.sequences.names import find_name
from mutoscope.sequences.sources.cells import plain
from mutoscope.sequences.sources.paths import Paths, open_sources
from mutoscope.sequences.sources.reader import Reader
from mutoscope.sequences.sources.source import ReadOptions, Source
from mutoscope.sequences.values import MISSING, Ints, Lists, Values, ranges

ROWS_A_STEP = 4096
ROUNDS = 8
TOKEN = "token"
UNSET = Token(-1, -1)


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


@dataclass(frozen=True)
class Sampler:
    """Which rows make each batch: a function of the step, so that nothing need be remembered."""

    rows: int
    batch_size: int
    world_size: int
    shuffle: bool
    seed: int

    @property
    def steps(self) -> int:
        """The number of batches in an epoch, which is the same for every rank."""
        return -(-self.rows // (self.batch_size * self.world_size))

    def batch(self, epoch: int, step: int, rank: int) -> Ints:
        # Ranks share the last step's rows evenly, or the last two steps' if some would get none.
        a_step = self.batch_size * self.world_size
        full = self.steps - 1
        if full and self.rows - full * a_step < self.world_size:
            full -= 1
        if step < full:
            start = step * a_step + rank * self.batch_size
            end = start + self.batch_size
        else:
            left, shares = self.rows - full * a_step, (self.steps - full) * self.world_size
            share = (step - full) * self.world_size + rank
            start, end = (full * a_step + left * n // shares for n in (share, share + 1))
        places = np.arange(start, end)
        if not self.shuffle:
            return places
        keys = np.random.SeedSequence([self.seed, epoch]).generate_state(ROUNDS).astype(np.int64)
        return _permuted(places, self.rows, max((self.rows - 1).bit_length() + 1 >> 1, 3), keys)


@kernel
def _permuted(places: Ints, count: int, half_bits: int, keys: Ints) -> Ints:
    """A Feistel network shuffles all rows in no memory. A miss goes round again."""
    mask, out = (1 << half_bits) - 1, np.empty_like(places)
    for i, place in enumerate(places):
        while True:
            left, right = place >> half_bits, place & mask
            for key in keys:
                mixed = (right + key) * 0x2545F4914F6CDD1D
                mixed = (mixed ^ mixed >> 29) * 0x1B873593CC9E2D51
                left, right = right, left ^ (mixed >> 32 & mask)
            place = left << half_bits | right
            if place < count:
                break
        out[i] = place
    return out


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
