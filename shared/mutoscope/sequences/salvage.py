"""Finds the live events that one replica has and another lacks, after the bus lost their records.

Serials cannot tell, as the two may have given one serial to different records. So events are
compared by their user and all their values. Those that the other replica has count as the same
event, sent again.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from mutoscope.protocol.sequences import Column, Retention
from mutoscope.protocol.stream import Batch
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.columns import ARRIVAL, SERIAL_STEP
from mutoscope.sequences.compaction.filters import within
from mutoscope.sequences.events import Events
from mutoscope.sequences.log.format import Frame
from mutoscope.sequences.scan import summaries
from mutoscope.sequences.scan.scanner import ARRIVALS, EVERYTHING, Scanner, scan_all
from mutoscope.sequences.scan.snapshot import SegmentSet, Snapshot, TableCache, TableState
from mutoscope.sequences.values import (
    LATEST,
    MISSING,
    Ints,
    Lists,
    Values,
    counts_among,
    mixed,
    one_for_each_event,
    streams,
    users_of_keys,
)

BATCH_EVENTS, BATCH_VALUES, BATCH_BYTES = 2000, 30_000, 900_000

Stored = dict[Column, Column]
"""A version's columns, each with the stored column that holds its values."""


def lacking_in(theirs: TableState, ours: TableState, since: int) -> Iterator[Batch]:
    """Our live events after a serial, each with its equals, where they have fewer such events."""
    snapshot = ours.snapshot(Token(ours.manifest.version, ours.serial))
    late = [
        s for s in snapshot.segment_set.segments if s.meta.serials and s.meta.serials[1] > since
    ]
    snapshot = snapshot._replace(segment_set=SegmentSet(ours.manifest, late))
    stored, their_stored = _stored(ours), _stored(theirs)
    shared = {column: their_stored[column] for column in stored if column in their_stored}
    for page in range(snapshot.segment_set.pages):
        scanner = scan_all(snapshot, keys := snapshot.keys(page, snapshot.segment_set.pages))
        values = {column.name: scanner.read(own) for column, own in stored.items()}
        values[ARRIVAL] = arrivals = streams(scanner.read(ARRIVALS))[0]
        events = Events(np.repeat(keys, np.diff(scanner.offsets)), values)
        events = events.only((arrivals // SERIAL_STEP > since) & (arrivals % SERIAL_STEP == 0))
        hashes = _hashes(events, shared)
        events = events.only(np.isin(hashes, hashes[_are_surplus(events, shared, theirs)]))
        most = min(BATCH_VALUES * len(events.keys) // max(events.values, 1), BATCH_EVENTS)
        for some in _split(events, most):
            yield from _as_batches(some.only(~_were_dropped(some, theirs)), stored, snapshot)


def are_surplus(table: TableCache, frame: Frame) -> NDArray[np.bool_]:
    """Which of a frame's events are left once each that the table has is matched with one."""
    if (state := table.state()) is None:
        return np.zeros(len(frame.keys) // 8, bool)
    names = {column.name for column, _ in frame.columns}
    stored = {column: own for column, own in _stored(state).items() if column.name in names}
    return _are_surplus(frame.events(list(stored)), stored, state)


def _stored(state: TableState) -> Stored:
    columns = state.columns(state.manifest.version)
    return {c: columns.find(c.name) for c in state.manifest.columns if c.kind != "empty"}


def _were_dropped(events: Events, state: TableState) -> NDArray[np.bool_]:
    """Those that a load replaced or a trim dropped, and whose version may have gone since."""
    serials = streams(events.columns[ARRIVAL])[0] // SERIAL_STEP
    dropped, lengths = np.zeros(len(serials), bool), dict[int, int]()
    for _, version in state.manifest.lineage(state.manifest.version):
        came, retention = serials <= version.serial, version.retention or Retention()
        if version.span:
            dropped |= came & within(events.times, version.span)
        if retention.age_s:
            dropped |= came & (events.times < version.made_us - retention.age_s * 1e6)
        if retention.length:
            lengths.setdefault(retention.length, version.serial)
    for length, serial in lengths.items():
        asked = np.stack([events.keys, events.times, np.full_like(serials, LATEST)])
        scanner = Scanner(state.snapshot(Token(state.manifest.version, state.serial)), asked)
        scanner.choose(length, {})
        dropped |= (serials <= serial) & (np.diff(scanner.offsets) == length)
    return dropped


def _are_surplus(events: Events, columns: Stored, state: TableState) -> NDArray[np.bool_]:
    keys, times = np.unique(np.stack([events.keys, events.times]), axis=1)
    scanner = Scanner(state.everything(), np.stack([keys, times, times + 1]))
    scanner.choose(EVERYTHING, {})
    values = {column.name: scanner.read(own) for column, own in columns.items()}
    held = np.sort(_hashes(Events(np.repeat(keys, np.diff(scanner.offsets)), values), columns))
    order = (hashes := _hashes(events, columns)).argsort(kind="stable")
    ascending, surplus = hashes[order], np.empty(len(hashes), bool)
    equals_before = np.arange(len(order)) - ascending.searchsorted(ascending)
    surplus[order] = equals_before >= counts_among(ascending, held)
    return surplus


def _hashes(events: Events, columns: Stored) -> Ints:
    hashes = events.keys
    for column in columns:
        hashes = mixed(hashes, one_for_each_event(events.columns[column.name], in_order=True))
    return hashes


def _split(events: Events, most: int) -> list[Events]:
    """Equal events stay together, or those of a later batch would be matched with the earlier."""
    starts = np.flatnonzero((np.diff(events.keys) != 0) | (np.diff(events.times) != 0)) + 1
    cuts = starts[np.diff(starts // max(most, 1), prepend=0) > 0]
    return [events.take(rows) for rows in np.split(np.arange(len(events.keys)), cuts) if len(rows)]


def _as_batches(events: Events, columns: Stored, snapshot: Snapshot) -> Iterator[Batch]:
    """Long texts show their size only once they are spelt out."""
    if not (count := len(events.keys)):
        return
    batch = _as_batch(events, columns, snapshot)
    is_large = len(msgspec.msgpack.encode(batch)) > BATCH_BYTES
    if is_large and len(halves := _split(events, count // 2)) > 1:
        for half in halves:
            yield from _as_batches(half, columns, snapshot)
    else:
        yield batch


def _as_batch(events: Events, columns: Stored, snapshot: Snapshot) -> Batch:
    ids = users_of_keys(events.keys)
    names = summaries.words(snapshot, None, ids)
    users = [
        number if name is None else name for number, name in zip(ids.tolist(), names, strict=True)
    ]
    values = [_plain(events.columns[c.name], own, snapshot) for c, own in columns.items()]
    return Batch(users, [None] * len(users), list(columns), values)


def _plain(values: Values, column: Column, snapshot: Snapshot) -> list[Any]:
    stored = streams(values)[-1]
    if column.kind == "text":
        items = np.array(summaries.words(snapshot, [column.name], stored), object)
    elif column.kind == "float":
        items = stored.view(np.float64).astype(object)
    else:
        items = (stored != 0 if column.kind == "boolean" else stored).astype(object)
    items[stored == MISSING] = None
    if not isinstance(values, Lists):
        return list(items)
    lists = zip(values.lengths, np.split(items, values.offsets[1:-1]), strict=True)
    return [None if length == MISSING else list(own) for length, own in lists]
