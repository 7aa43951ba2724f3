"""The calls that change a table. `store` is a folder, or a running stack's `admin_nats_url`."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Key, Retention
from mutoscope.protocol.stream import Note
from mutoscope.sequences.files.addresses import Address
from mutoscope.sequences.files.cells import Flags
from mutoscope.sequences.files.finding import Paths, open_sources
from mutoscope.sequences.files.reader import Reader
from mutoscope.sequences.files.source import ReadOptions
from mutoscope.sequences.layout.ids import Ints, ints_of
from mutoscope.sequences.layout.notes import merged
from mutoscope.sequences.operations.barring import barred, heed
from mutoscope.sequences.operations.targets import is_served, open_target
from mutoscope.sequences.store import Store
from mutoscope.sequences.writing.build import Progress
from mutoscope.sequences.writing.change import quietly, scratch_folder
from mutoscope.sequences.writing.loading import Loaded, load
from mutoscope.sequences.writing.on_dask import builders_at

TOKENS = timedelta(days=7)
LONGEST = timedelta(days=365_000)


def load_events(
    events: Paths | pa.Table,
    store: Address,
    table: str,
    *,
    user: str | None = None,
    time: str | None = None,
    partition: str | None = None,
    keyed_by: Key | None = None,
    scheduler: str | None = None,
    progress: Progress = quietly,
    **reading: Any,
) -> Loaded:
    """Loads files, or an Arrow table. `reading` takes the other flags of `events load`."""
    if partition is not None and not (partition.strip() and partition.isprintable()):
        raise MutoscopeError(f"{partition!r} is no partition name.")
    with (
        builders_at(scheduler) as builders,
        open_target(store, progress) as target,
        target.turn(table) as turn,
    ):
        known = turn.manifests[0].columns if turn.manifests else []
        user, time = (
            (user or turn.manifests[0].user, time or known[0].name) if known else (user, time)
        )
        if not (user and time):
            raise MutoscopeError("A table's first load needs --user and --time.")
        keyed_by = keyed_by or (None if known else "person")
        if keyed_by == "person":
            turn.notes = merged(turn.notes, barred(target))
        options = ReadOptions(user=user, time=time, **reading)
        sources = open_sources(events, options, scratch_folder(turn.scratch))
        held = partial(_held, store, table, turn.notes, bool(known))
        reader = Reader(sources, options, known, progress, held)
        loaded = load(turn, table, reader, partition, keyed_by, builders, progress)
        if keyed_by == "person":
            heed(target, table)
        return loaded


def _held(store: Address, table: str, notes: Note, exists: bool, ids: Ints) -> Flags:
    """Which of these names' ids the table has, or has forgotten."""
    is_forgotten = np.isin(ids, ints_of(notes.forgotten))
    if not exists:
        return is_forgotten
    with Store.connect(str(store)) if is_served(store) else Store.open(store) as opened:
        return is_forgotten | opened.table(table)._has_names(ids)


def create_table(
    store: Address,
    table: str,
    *,
    user: str,
    time: str,
    types: Mapping[str, str],
    keyed_by: Key | None = None,
) -> Loaded:
    """A table with no events, for live ones. To a table that exists, it adds the new columns."""
    names = [user, time, *types]
    empty = pa.table([pa.array([], pa.string())] * len(names), names)
    return load_events(
        empty, store, table, user=user, time=time, keyed_by=keyed_by, types=dict(types)
    )


def retain(
    store: Address,
    table: str,
    *,
    age: timedelta | None = None,
    length: int | None = None,
    versions: int | None = None,
    tokens: timedelta | None = None,
    progress: Progress = quietly,
) -> Retention:
    """Sets the table's whole retention, and applies it as a new version. None keeps all.

    With `age` or `length`, `tokens` is 7 days unless it is given, or no bytes would ever go.
    """
    for name, count in {"length": length, "versions": versions}.items():
        if count is not None and not (isinstance(count, int) and 1 <= count < 2**62):
            raise MutoscopeError(f"`{name}` is a whole number from 1, and got {count!r}.")
    if tokens is None and (age, length) != (None, None):
        tokens = TOKENS
    retention = Retention(_seconds(age, "age", 1), length, versions, _seconds(tokens, "tokens", 0))
    with open_target(store, progress) as target, target.turn(table) as turn:
        if not turn.manifests:
            raise target.no_table(table)
        turn.commit(turn.manifests[0].trim(retention, turn.serial))
    return retention


def compact(store: Address, table: str, *, progress: Progress = quietly) -> tuple[int, int]:
    """Folds live events, applies the retention, merges segments and erases forgotten users.

    Returns the number of the latest version's segments, before and after.
    """
    with open_target(store, progress) as target, target.turn(table) as turn:
        if not turn.manifests:
            raise target.no_table(table)
        before, first = sum(len(each.current) for each in turn.manifests), turn.manifests[0]
        trim = first.trim(first.retention, turn.serial) if first.retention.drops_events else None
        turn.commit(trim, compacts=True)
        return before, sum(len(each.current) for each in turn.manifests)


def _seconds(span: timedelta | None, name: str, least_s: float) -> float | None:
    if span is not None and not (
        isinstance(span, timedelta) and timedelta(seconds=least_s) <= span <= LONGEST
    ):
        raise MutoscopeError(
            f"`{name}` is a timedelta of {least_s:g} s to 1,000 years, and got {span}."
        )
    return None if span is None else span.total_seconds()
