"""Finds the live events that one replica has and another lacks, after the bus lost their records.

Serials cannot tell, as the two may have given one serial to different records. So events are
compared by their user and all their values. Those that the other replica has count as the same
event, sent again.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mutoscope.protocol.sequences import Column
from mutoscope.protocol.stream import Batch
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.layout.events import Events
from mutoscope.sequences.layout.ids import (
    MISSING,
    SHUFFLE,
    Ints,
    Lists,
    Values,
    ranges,
    streams,
    users_of_keys,
)
from mutoscope.sequences.layout.manifest import SERIAL_STEP
from mutoscope.sequences.layout.tail import Frame
from mutoscope.sequences.reading import summaries
from mutoscope.sequences.reading.scanning import ARRIVALS, EVERYTHING, Reading, whole
from mutoscope.sequences.reading.state import State
from mutoscope.sequences.reading.view import Sight, View

BATCH_EVENTS = 2000


def lacking_in(theirs: State, ours: State, since: int) -> Iterator[Batch]:
    """Our live events after a serial, each with its equals, where they have fewer such events."""
    sight = ours.sight(Token(ours.manifest.version, ours.serial))
    late = [s for s in sight.view.segments if s.facts.serials and s.facts.serials[1] > since]
    sight = sight._replace(view=View(ours.manifest, late))
    columns = [column for column in ours.manifest.columns if column.kind != "empty"]
    shared = [column for column in columns if column in theirs.manifest.columns]
    for page in range(sight.view.pages):
        reading = whole(sight, keys := sight.keys(page, sight.view.pages))
        values = {column.name: reading.read(column) for column in columns}
        serials, versions = np.divmod(streams(reading.read(ARRIVALS))[0], SERIAL_STEP)
        events = Events(np.repeat(keys, np.diff(reading.offsets)), values)
        events = events.only((serials > since) & (versions == 0))
        hashes = _hashes(events, shared)
        events = events.only(np.isin(hashes, hashes[_are_surplus(events, shared, theirs)]))
        for rows in _in_batches(events):
            yield _as_batch(events.take(rows), columns, sight)


def are_surplus(frame: Frame, state: State) -> NDArray[np.bool_]:
    """Which of a frame's events are left once each that the table has is matched with one."""
    names = {column.name for column, _ in frame.columns}
    columns = [c for c in state.manifest.columns if c.name in names and c.kind != "empty"]
    return _are_surplus(frame.events(state.manifest.columns), columns, state)


def _are_surplus(events: Events, columns: list[Column], state: State) -> NDArray[np.bool_]:
    keys, times = np.unique(np.stack([events.keys, events.times]), axis=1)
    reading = Reading(state.everything(), np.stack([keys, times, times + 1]))
    reading.choose(EVERYTHING, {})
    values = {column.name: reading.read(column) for column in columns}
    held = np.sort(_hashes(Events(np.repeat(keys, np.diff(reading.offsets)), values), columns))
    order = (hashes := _hashes(events, columns)).argsort(kind="stable")
    ascending, surplus = hashes[order], np.empty(len(hashes), bool)
    equals_before = np.arange(len(order)) - ascending.searchsorted(ascending)
    equals_held = held.searchsorted(ascending, "right") - held.searchsorted(ascending)
    surplus[order] = equals_before >= equals_held
    return surplus


def _hashes(events: Events, columns: list[Column]) -> Ints:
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


def _in_batches(events: Events) -> list[Ints]:
    """Equal events share a batch, or those of a later one would be matched with the earlier."""
    if not (count := len(events.keys)):
        return []
    starts = np.flatnonzero((np.diff(events.keys) != 0) | (np.diff(events.times) != 0)) + 1
    most = max(BATCH_EVENTS * min(count * 16, events.values) // events.values, 1)
    cuts = starts[np.diff(starts // most, prepend=0) > 0]
    return np.split(np.arange(count), cuts)


def _as_batch(events: Events, columns: list[Column], sight: Sight) -> Batch:
    ids = users_of_keys(events.keys)
    names = summaries.words(sight, None, ids)
    users = [
        number if name is None else name for number, name in zip(ids.tolist(), names, strict=True)
    ]
    values = [_plain(events.columns[column.name], column, sight) for column in columns]
    return Batch(users, [None] * len(users), columns, values)


def _plain(values: Values, column: Column, sight: Sight) -> list[Any]:
    stored = streams(values)[-1]
    if column.kind == "text":
        items = np.array(summaries.words(sight, column.name, stored), object)
    elif column.kind == "float":
        items = stored.view(np.float64).astype(object)
    else:
        items = (stored != 0 if column.kind == "boolean" else stored).astype(object)
    items[stored == MISSING] = None
    if not isinstance(values, Lists):
        return list(items)
    lists = zip(values.lengths, np.split(items, values.offsets[1:-1]), strict=True)
    return [None if length == MISSING else list(own) for length, own in lists]
