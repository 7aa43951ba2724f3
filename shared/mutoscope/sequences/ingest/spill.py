"""Holds a load on disk, packed and in buckets by user, so that each part can be sorted alone."""

import os
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np

from mutoscope.sequences.events import Events, group_by, joined
from mutoscope.sequences.jit import kernel
from mutoscope.sequences.scan.snapshot import PAGE_VALUES
from mutoscope.sequences.segment import blocks
from mutoscope.sequences.values import Ints, Lists, of_streams, reusable, streams

BUCKET_BITS = 10
BUCKETS = 1 << BUCKET_BITS
BUFFER_VALUES = 500_000  # shuffling within the processor's cache is several times faster
PART_VALUES = PAGE_VALUES
RUN_BYTES = 32_000_000  # each part reads from every run, so a long load needs them few


class Spill:
    """`helper` packs one buffer while the caller fills the next. It writes several as one run."""

    def __init__(self, file: BinaryIO, helper: Executor, run_bytes: int) -> None:
        self._run: list[list[tuple[Ints, Ints]]] = []  # each buffer's streams: words and offsets
        self._run_bytes = run_bytes
        self._file, self._helper = file, helper
        self._writing: Future[None] | None = None
        self._waiting: list[Events] = []
        self._waiting_values = 0
        self._shape: dict[str, int] = {}
        self._places: list[list[Ints]] = []  # for each run and stream, each bucket's offset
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
        self._write_run()
        self._file.flush()
        values = self._counts.sum(0)
        edges = np.flatnonzero(np.diff(values.cumsum() // PART_VALUES)) + 1
        buckets = pairwise([0, *edges.tolist(), BUCKETS])
        return [_SpilledPart(self, a, b) for a, b in buckets if values[a:b].any()]

    def _hand_over(self) -> None:
        if self._writing:
            self._writing.result()
        self._writing = self._helper.submit(self._pack, self._waiting) if self._waiting else None
        self._waiting, self._waiting_values = [], 0

    def _pack(self, batches: list[Events]) -> None:
        events = joined(batches)
        order, offsets = group_by((events.keys >> 64 - BUCKET_BITS) + BUCKETS // 2, BUCKETS)
        events, buffer, counts = events.take(order), [], []
        self._shape = {name: len(streams(values)) for name, values in events.columns.items()}
        for values in (events.keys, *events.columns.values()):
            bounds = [offsets, values.offsets[offsets]] if isinstance(values, Lists) else [offsets]
            for stream, at in zip(streams(values), bounds, strict=True):
                packed, ends = blocks.encode(stream, at)
                buffer.append((packed[: ends[-1]].view(np.int64).copy(), ends // 8))
                counts.append(np.diff(at))
        self._run.append(buffer)
        self._counts = self._counts + counts
        if sum(words.nbytes for each in self._run for words, _ in each) >= self._run_bytes:
            self._write_run()

    def _write_run(self) -> None:
        """A stream at a time, with all the buffers' blocks for one bucket together."""
        places = []
        for buffers in zip(*self._run, strict=True):
            offsets = np.stack([at for _, at in buffers])
            bucket_starts = offsets.sum(0)
            merged, filled = reusable(bucket_starts[-1]), bucket_starts[:-1].copy()
            for words, at in buffers:
                _spread(words, at, filled, merged)
            places.append(self._file.tell() + 8 * bucket_starts)
            self._file.write(merged.data)
        self._places += [places] if places else []
        self._run = []

    def packed(self, first: int, end: int) -> "_PackedPart":
        file = self._file.fileno()
        blobs = [
            b"".join([os.pread(file, at[end] - at[first], at[first]) for at in places])
            for places in zip(*self._places, strict=True)
        ]
        return _PackedPart(blobs, self._counts[:, first:end].sum(1).tolist(), self._shape)


@kernel
def _spread(words: Ints, offsets: Ints, filled: Ints, out: Ints) -> None:
    """Appends each bucket's words to that bucket's in `out`."""
    for bucket in range(len(filled)):
        some = words[offsets[bucket] : offsets[bucket + 1]]
        target = out[filled[bucket] : filled[bucket] + len(some)]
        for i in range(len(some)):
            target[i] = some[i]
        filled[bucket] += len(some)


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
