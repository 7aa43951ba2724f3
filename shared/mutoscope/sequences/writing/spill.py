"""Holds a load on disk, packed and in buckets by user, so that each part can be sorted alone."""

import os
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np

from mutoscope.sequences.layout import blocks
from mutoscope.sequences.layout.events import Events, group_by, joined
from mutoscope.sequences.layout.ids import Ints, Lists, of_streams, reusable, streams
from mutoscope.sequences.reading.view import PAGE_VALUES

BUCKET_BITS = 10
BUCKETS = 1 << BUCKET_BITS
BUFFER_VALUES = 500_000  # shuffling within the processor's cache is several times faster
PART_VALUES = PAGE_VALUES


class Spill:
    """`helper` writes one buffer while the caller fills the next."""

    def __init__(self, file: BinaryIO, helper: Executor) -> None:
        self._file, self._helper = file, helper
        self._writing: Future[None] | None = None
        self._waiting: list[Events] = []
        self._waiting_values = 0
        self._shape: dict[str, int] = {}
        self._places: list[list[Ints]] = []  # for each buffer and stream, each bucket's offset
        self._counts = np.zeros((1, BUCKETS), np.int64)  # each stream's values in each bucket

    def add(self, events: Events) -> None:
        self._waiting.append(events)
        self._waiting_values += events.values
        if self._waiting_values >= BUFFER_VALUES:
            self._hand_over()

    def parts(self) -> list[Callable[[], Events]]:
        """Calls that each give a range of users' events, sorted. Threads may share them out."""
        self._hand_over()
        self._hand_over()  # which waits for the last buffer
        self._file.flush()
        values = self._counts.sum(0)
        edges = np.flatnonzero(np.diff(values.cumsum() // PART_VALUES)) + 1
        buckets = pairwise([0, *edges.tolist(), BUCKETS])
        return [_SpilledPart(self, a, b) for a, b in buckets if values[a:b].any()]

    def _hand_over(self) -> None:
        if self._writing:
            self._writing.result()
        self._writing = self._helper.submit(self._write, self._waiting) if self._waiting else None
        self._waiting, self._waiting_values = [], 0

    def _write(self, batches: list[Events]) -> None:
        events = joined(batches)
        order, offsets = group_by((events.keys >> 64 - BUCKET_BITS) + BUCKETS // 2, BUCKETS)
        events, places, counts = events.take(order), [], []
        self._shape = {name: len(streams(values)) for name, values in events.columns.items()}
        for values in (events.keys, *events.columns.values()):
            bounds = [offsets, values.offsets[offsets]] if isinstance(values, Lists) else [offsets]
            for stream, at in zip(streams(values), bounds, strict=True):
                packed, ends = blocks.encode(stream, at)
                places.append(self._file.tell() + ends)
                counts.append(np.diff(at))
                self._file.write(packed[: ends[-1]].data)
        self._places.append(places)
        self._counts = self._counts + counts

    def packed(self, first: int, end: int) -> "_PackedPart":
        file = self._file.fileno()
        blobs = [
            b"".join([os.pread(file, at[end] - at[first], at[first]) for at in places])
            for places in zip(*self._places, strict=True)
        ]
        return _PackedPart(blobs, self._counts[:, first:end].sum(1).tolist(), self._shape)


@dataclass
class _PackedPart:
    """Each stream's blocks and its number of values, and each column's number of streams."""

    blobs: list[bytes]
    counts: list[int]
    shape: dict[str, int]

    def __call__(self) -> Events:
        def stream(packed: bytes, count: int) -> Ints:
            if not blocks.decode_all(np.frombuffer(packed, np.uint8), out := reusable(count)):
                raise OSError("a temporary file was cut short")
            return out

        read = map(stream, self.blobs, self.counts)
        keys = next(read)
        columns = {k: of_streams([next(read) for _ in range(n)]) for k, n in self.shape.items()}
        return Events(keys, columns).sorted()


@dataclass
class _SpilledPart:
    """Sent to another machine, it takes its bytes along."""

    spill: Spill
    first: int
    end: int

    def __call__(self) -> Events:
        return self.spill.packed(self.first, self.end)()

    def __reduce__(self) -> tuple[Any, ...]:
        return _PackedPart, tuple(vars(self.spill.packed(self.first, self.end)).values())
