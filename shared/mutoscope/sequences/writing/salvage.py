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
from mutoscope.sequences.layout.columns import ARRIVAL
from mutoscope.sequences.layout.events import Events
from mutoscope.sequences.layout.manifest import SERIAL_STEP
from mutoscope.sequences.layout.tail import Frame
from mutoscope.sequences.reading import summaries
from mutoscope.sequences.reading.scanning import ARRIVALS, EVERYTHING, Reading, whole
from mutoscope.sequences.reading.state import State
from mutoscope.sequences.reading.view import Sight, View
from mutoscope.sequences.values import (
    LATEST,
    MISSING,
    SHUFFLE,
    Ints,
    Lists,
    Values,
    ranges,
    streams,
    users_of_keys,
)
from mutoscope.sequences.writing.dropping import within

BATCH_EVENTS, BATCH_VALUES, BATCH_BYTES = 2000, 30_000, 900_000

Stored = dict[Column, Column]
"""A version's columns, each with the stored column that holds its values."""


def lacking_in(theirs: State, ours: State, since: int) -> Iterator[Batch]:
    """Our live events after a serial, each with its equals, where they have fewer such events."""
    sight = ours.sight(Token(ours.manifest.version, ours.serial))
    late = [s for s in sight.view.segments if s.facts.serials and s.facts.serials[1] > since]
    sight = sight._replace(view=View(ours.manifest, late))
    stored, their_stored = _stored(ours), _stored(theirs)
    shared = {column: their_stored[column] for column in stored if column in their_stored}
    for page in range(sight.view.pages):
        reading = whole(sight, keys := sight.keys(page, sight.view.pages))
        values = {column.name: reading.read(own) for column, own in stored.items()}
        values[ARRIVAL] = arrivals = streams(reading.read(ARRIVALS))[0]
        events = Events(np.repeat(keys, np.diff(reading.offsets)), values)
        events = events.only((arrivals // SERIAL_STEP > since) & (arrivals % SERIAL_STEP == 0))
        hashes = _hashes(events, shared)
        events = events.only(np.isin(hashes, hashes[_are_surplus(events, shared, theirs)]))
        most = min(BATCH_VALUES * len(events.keys) // max(events.values, 1), BATCH_EVENTS)
        for some in _split(events, most):
            yield from _as_batches(some.only(~_were_dropped(some, theirs)), stored, sight)


def are_surplus(frame: Frame, state: State) -> NDArray[np.bool_]:
    """Which of a frame's events are left once each that the table has is matched with one."""
    names = {column.name for column, _ in frame.columns}
    stored = {column: own for column, own in _stored(state).items() if column.name in names}
    return _are_surplus(frame.events(list(stored)), stored, state)


def _stored(state: State) -> Stored:
    columns = state.columns(state.manifest.version)
    return {c: columns.find(c.name) for c in state.manifest.columns if c.kind != "empty"}


def _were_dropped(events: Events, state: State) -> NDArray[np.bool_]:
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
        reading = Reading(state.sight(Token(state.manifest.version, state.serial)), asked)
        reading.choose(length, {})
        dropped |= (serials <= serial) & (np.diff(reading.offsets) == length)
    return dropped


def _are_surplus(events: Events, columns: Stored, state: State) -> NDArray[np.bool_]:
    keys, times = np.unique(np.stack([events.keys, events.times]), axis=1)
    reading = Reading(state.everything(), np.stack([keys, times, times + 1]))
    reading.choose(EVERYTHING, {})
    values = {column.name: reading.read(own) for column, own in columns.items()}
    held = np.sort(_hashes(Events(np.repeat(keys, np.diff(reading.offsets)), values), columns))
    order = (hashes := _hashes(events, columns)).argsort(kind="stable")
    ascending, surplus = hashes[order], np.empty(len(hashes), bool)
    equals_before = np.arange(len(order)) - ascending.searchsorted(ascending)
    equals_held = held.searchsorted(ascending, "right") - held.searchsorted(ascending)
    surplus[order] = equals_before >= equals_held
    return surplus


def _hashes(events: Events, columns: Stored) -> Ints:
    hashes = _mixed(events.keys)
    for column in columns:
        values = events.columns[column.name]
        if isinstance(values, Lists):
            lengths = values.lengths.clip(min=0)
            items = _mixed(_mixed(values.values) + ranges(np.zeros_like(lengths), lengths))
            values = values.lengths + np.diff(np.append(0, items.cumsum())[values.offsets])
        hashes = _mixed(hashes + values)
    return hashes


def _mixed(values: Ints) -> Ints:
    bits = values.view(np.uint64)
    for _ in range(2):
        bits = (bits ^ bits >> np.uint64(31)) * np.uint64(SHUFFLE)
    return bits.view(np.int64)


def _split(events: Events, most: int) -> list[Events]:
    """Equal events stay together, or those of a later batch would be matched with the earlier."""
    starts = np.flatnonzero((np.diff(events.keys) != 0) | (np.diff(events.times) != 0)) + 1
    cuts = starts[np.diff(starts // max(most, 1), prepend=0) > 0]
    return [events.take(rows) for rows in np.split(np.arange(len(events.keys)), cuts) if len(rows)]


def _as_batches(events: Events, columns: Stored, sight: Sight) -> Iterator[Batch]:
    """Long texts show their size only once they are spelt out."""
    if not (count := len(events.keys)):
        return
    batch = _as_batch(events, columns, sight)
    is_large = len(msgspec.msgpack.encode(batch)) > BATCH_BYTES
    if is_large and len(halves := _split(events, count // 2)) > 1:
        for half in halves:
            yield from _as_batches(half, columns, sight)
    else:
        yield batch


def _as_batch(events: Events, columns: Stored, sight: Sight) -> Batch:
    ids = users_of_keys(events.keys)
    names = summaries.words(sight, None, ids)
    users = [
        number if name is None else name for number, name in zip(ids.tolist(), names, strict=True)
    ]
    values = [_plain(events.columns[c.name], own, sight) for c, own in columns.items()]
    return Batch(users, [None] * len(users), list(columns), values)


def _plain(values: Values, column: Column, sight: Sight) -> list[Any]:
    stored = streams(values)[-1]
    if column.kind == "text":
        items = np.array(summaries.words(sight, [column.name], stored), object)
    elif column.kind == "float":
        items = stored.view(np.float64).astype(object)
    else:
        items = (stored != 0 if column.kind == "boolean" else stored).astype(object)
    items[stored == MISSING] = None
    if not isinstance(values, Lists):
        return list(items)
    lists = zip(values.lengths, np.split(items, values.offsets[1:-1]), strict=True)
    return [None if length == MISSING else list(own) for length, own in lists]
