"""The calls that change a table. `store` is a folder, or a running stack's `admin_nats_url`."""

from collections.abc import Mapping
from contextlib import closing
from datetime import date, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Key, Retention
from mutoscope.s3 import Address
from mutoscope.sequences.arguments import as_times
from mutoscope.sequences.files import scratch_folder
from mutoscope.sequences.ingest.dask_cluster import builders_at
from mutoscope.sequences.ingest.loader import Intent, Load, Loaded
from mutoscope.sequences.ingest.partitions import under_name
from mutoscope.sequences.manifest import Manifest
from mutoscope.sequences.operations.people import check_key, inherit_tombstones, store_tombstones
from mutoscope.sequences.operations.targets import StoreLookup, changing, open_target
from mutoscope.sequences.progress import Progress, quietly
from mutoscope.sequences.sources.paths import Paths, find_files, open_files
from mutoscope.sequences.sources.reader import Reader
from mutoscope.sequences.sources.source import ReadOptions
from mutoscope.sequences.tombstones import union
from mutoscope.sequences.values import EARLIEST, LATEST

TOKENS = timedelta(days=7)
LONGEST = timedelta(days=365_000)
IF_NO_TIME = " For a table with no times, pass --static in place of --time."
FIRST_LOAD = f"A table's first load needs --user and --time.{IF_NO_TIME}"

Moment = date | np.datetime64 | str


def load_events(
    events: Paths | pa.Table,
    store: Address,
    table: str,
    *,
    user: str | None = None,
    time: str | None = None,
    static: bool = False,
    partition: str | None = None,
    replace_from: Moment | None = None,
    replace_until: Moment | None = None,
    allow_repeats: bool = False,
    keyed_by: Key | None = None,
    scheduler: str | None = None,
    progress: Progress = quietly,
    **reading: Any,
) -> Loaded:
    """Loads files, an Arrow table or a frame. `reading` takes the other flags of `events load`."""
    if partition is not None and not (partition.strip() and partition.isprintable()):
        raise MutoscopeError(f"{partition!r} is no partition name.")
    check_key(keyed_by)
    span = _span(replace_from, replace_until)
    with (
        builders_at(scheduler) as builders,
        open_target(store, progress) as target,
        target.transaction(table) as transaction,
        closing(StoreLookup(store, transaction, table)) as lookup,
    ):
        user, time = _key_columns(transaction.manifests, user, time, static)
        static, is_new = time is None, not transaction.manifests
        if static and span:
            raise MutoscopeError(f"{table} is static, so it has no span of time to replace.")
        known = [] if is_new else transaction.manifests[0].columns[static:]
        keyed_by = keyed_by or ("person" if is_new else None)
        if keyed_by == "person":
            transaction.tombstones = union(transaction.tombstones, store_tombstones(target))
        options = ReadOptions(user=user, time=time, if_no_time=IF_NO_TIME * is_new, **reading)
        files = find_files(events)
        if partition:
            files = under_name(files, partition, lookup.origins)
        names = [user, *filter(None, [time]), *(column.name for column in known)]
        sources = open_files(files, options, scratch_folder(transaction.scratch), names)
        reader = Reader(sources, options, known, progress, lookup.held)
        intent = Intent(partition, span, allow_repeats, keyed_by, static)
        load = Load(transaction, table, reader, dict(zip(sources, files, strict=True)), intent)
        loaded = load.run(lookup, builders, progress)
        if keyed_by == "person":
            inherit_tombstones(target, table)
        return loaded


def create_table(
    store: Address,
    table: str,
    *,
    user: str | None = None,
    time: str | None = None,
    static: bool = False,
    types: Mapping[str, str] | None = None,
    keyed_by: Key | None = None,
) -> Loaded:
    """A table with no events, for live ones. To a table that exists, it adds the new columns."""
    if not (user and (time or static)):
        with open_target(store, quietly) as target, target.transaction(table) as transaction:
            if not transaction.manifests:
                raise MutoscopeError(f"There is no table {table!r}. {FIRST_LOAD}")
            user, time = _key_columns(transaction.manifests, user, time, static)
    names = [user, *filter(None, [time]), *(types := types or {})]
    empty = pa.table([pa.array([], pa.string())] * len(names), names)
    return load_events(
        empty, store, table, user=user, time=time, static=static, keyed_by=keyed_by,
        types=dict(types),
    )  # fmt: skip


def _key_columns(
    manifests: list[Manifest], user: str | None, time: str | None, static: bool
) -> tuple[str, str | None]:
    """The columns of the user and the time, as given or as the table has them. None if static."""
    if static and time:
        raise MutoscopeError("Give --time or --static, and not both.")
    if not manifests:
        if not (user and (time or static)):
            raise MutoscopeError(FIRST_LOAD)
        return user, time or None
    manifest = manifests[0]
    if manifest.is_static and time:
        raise MutoscopeError(f"{manifest.table} is static, so leave out --time.")
    if static and not manifest.is_static:
        raise MutoscopeError(f"{manifest.table} has times, so leave out --static.")
    return user or manifest.user, None if manifest.is_static else time or manifest.columns[0].name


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
    with changing(store, table, progress) as transaction:
        if age is not None and transaction.manifests[0].is_static:
            raise MutoscopeError(f"{table} is static, so its rows have no age.")
        transaction.commit(transaction.manifests[0].trim(retention, transaction.serial))
    return retention


def compact(store: Address, table: str, *, progress: Progress = quietly) -> tuple[int, int]:
    """Flushes live events, applies the retention, merges segments and erases forgotten users.

    Returns the number of the latest version's segments, before and after.
    """
    with changing(store, table, progress) as transaction:
        before, first = sum(len(m.current) for m in transaction.manifests), transaction.manifests[0]
        trims = first.retention.drops_events
        trim = first.trim(first.retention, transaction.serial) if trims else None
        transaction.commit(trim, compacts=True)
        return before, sum(len(each.current) for each in transaction.manifests)


def _span(start: Moment | None, end: Moment | None) -> tuple[int, int] | None:
    if start is None and end is None:
        return None
    (start_us,) = as_times(start, 1, EARLIEST, "replace_from").tolist()
    (end_us,) = as_times(end, 1, LATEST, "replace_until").tolist()
    if start_us >= end_us:
        raise MutoscopeError(
            f"--replace-until {end} is left out of the span, so it must be after --replace-from "
            f"{start}."
        )
    return start_us, end_us


def _seconds(span: timedelta | None, name: str, least_s: float) -> float | None:
    if span is not None and not (
        isinstance(span, timedelta) and timedelta(seconds=least_s) <= span <= LONGEST
    ):
        raise MutoscopeError(
            f"`{name}` is a timedelta of {least_s:g} s to 1,000 years, and got {span}."
        )
    return None if span is None else span.total_seconds()
