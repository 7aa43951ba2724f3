"""Holds a load on disk, in buckets by user, so that each part can be sorted alone."""

import os
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from mutoscope.sequences.layout.ids import Ints, Lists, of_streams, streams
from mutoscope.sequences.reading.view import PAGE_VALUES
from mutoscope.sequences.writing.events import Events, group_by, joined

BUCKET_BITS = 12
BUCKETS = 1 << BUCKET_BITS
BUFFER_VALUES = 2_000_000
PART_VALUES = 2 * PAGE_VALUES


class Spill:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._waiting: list[Events] = []
        self._waiting_values = 0
        self._shape: dict[str, int] = {}
        self._places: list[list[Ints]] = []  # for each flush and stream, each bucket's offset
        self._values = np.zeros(BUCKETS, np.int64)

    def add(self, events: Events) -> None:
        self._waiting.append(events)
        self._waiting_values += events.values
        if self._waiting_values >= BUFFER_VALUES:
            self._flush()

    def parts(self) -> list[Callable[[], Events]]:
        """Calls that each give a range of users' events, sorted. Threads may share them out."""
        self._flush()
        self._file.flush()
        edges = np.flatnonzero(np.diff(self._values.cumsum() // PART_VALUES)) + 1
        buckets = pairwise([0, *edges.tolist(), BUCKETS])
        return [partial(self._part, a, b) for a, b in buckets if self._values[a:b].any()]

    def _flush(self) -> None:
        if not self._waiting:
            return
        events, self._waiting, self._waiting_values = joined(self._waiting), [], 0
        order, offsets = group_by((events.keys >> 64 - BUCKET_BITS) + BUCKETS // 2, BUCKETS)
        events, places = events.take(order), []
        self._shape = {name: len(streams(values)) for name, values in events.columns.items()}
        for values in (events.keys, *events.columns.values()):
            bounds = [offsets, values.offsets[offsets]] if isinstance(values, Lists) else [offsets]
            for stream, at in zip(streams(values), bounds, strict=True):
                places.append(self._file.tell() + 8 * at)
                self._values += np.diff(at)
                self._file.write(stream.data)
        self._places.append(places)

    def _part(self, first: int, end: int) -> Events:
        def stream(places: tuple[Ints, ...]) -> Ints:
            out, at = np.empty(sum(p[end] - p[first] for p in places), np.uint8), 0
            for place in places:
                size = place[end] - place[first]
                if os.preadv(self._file.fileno(), [out[at : at + size].data], place[first]) < size:
                    raise OSError("a temporary file was cut short")
                at += size
            return out.view(np.int64)

        read = map(stream, zip(*self._places, strict=True))
        keys = next(read)
        columns = {k: of_streams([next(read) for _ in range(n)]) for k, n in self._shape.items()}
        return Events(keys, columns).sorted()
