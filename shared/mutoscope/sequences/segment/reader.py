"""Reads one segment: finds users in its directory, and fetches and validates its chunks.

Checksums find damage. The validation here also holds for bytes that were wrong before they were
summed, so that no kernel can read outside them.

*Bounds* are [scans, segments, 5]. In a segment, a scan's events lie within positions LOW to HIGH,
none of those under SURE is too late, and their times lie from OLDEST to NEWEST. Positions count on
through the segments, oldest segment first.
"""

import errno
import os
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
from numba import carray
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from mutoscope.errors import MutoscopeError, shortage_in
from mutoscope.sequences.files import damaged, stamp_of
from mutoscope.sequences.jit import either, kernel, pointer
from mutoscope.sequences.segment import blocks
from mutoscope.sequences.segment.blocks import HEADER_BYTES
from mutoscope.sequences.segment.format import (
    CHUNK,
    CHUNK_BITS,
    DATABASE,
    DIRECTORY,
    LIST_BLOCKS,
    MARK,
    SegmentMeta,
)
from mutoscope.sequences.segment.page_cache import (
    advise,
    disk_reads,
    map_file,
    read_only_as_advised,
)
from mutoscope.sequences.segment.sst import SstFiles
from mutoscope.sequences.values import MISSING, Ints, distinct, offsets_of

GAP_BYTES = 32 * 1024  # reading so much that is not wanted costs less than another read does
LEAD_BYTES = 64  # more than RocksDB puts before a value
LOW, SURE, HIGH, OLDEST, NEWEST = range(5)


class Readable(Protocol):
    """A segment on disk, or some of a log in memory."""

    meta: SegmentMeta
    keys: Ints
    spans: Ints
    marks: Ints

    def addresses(self, group: int, shape: int, chunks: Ints) -> Ints: ...

    def words(self, name: str) -> list[pa.RecordBatch]: ...


class Segment:
    def __init__(self, table: Path, meta: SegmentMeta) -> None:
        self.meta = meta
        self.folder = table / meta.name
        self.part_starts = offsets_of(np.array(meta.parts))
        mapped = [n for n in meta.checksums if not n.startswith(DATABASE) or n in meta.files]
        self._stamps = {path: stamp_of(path) for path in (f"{self.folder}/{n}" for n in mapped)}
        self._files = {n: map_file(self.folder / n) for n in mapped}
        self._words: dict[str, list[pa.RecordBatch]] = {}
        try:
            self.keys, spans, self.marks, starts = (
                np.frombuffer(self._checked(n), np.int64) for n in DIRECTORY
            )
            self.spans = spans.reshape(-1, 4)
            self._starts = starts.reshape(self.part_starts[-1], len(meta.groups))
        except ValueError as error:
            raise damaged(self.folder, error) from error
        if (counts := chunk_counts(self.spans, self.marks, len(self.keys), meta.parts)) is None:
            raise damaged(self.folder, "its directory points outside it")
        self._counts = counts
        for name in meta.checksums.keys() - mapped:  # without these, RocksDB could not open it
            if xxh3_64_hexdigest((self.folder / name).read_bytes()) != meta.checksums[name]:
                raise damaged(self.folder / name)
        for name in filter(None, meta.files):
            read_only_as_advised(self._files[name].address, self._files[name].size)
        self._ssts = SstFiles([self._files[n] if n else pa.py_buffer(b"") for n in meta.files])
        self._known: dict[int, Ints] = {}

    def addresses(self, group: int, shape: int, chunks: Ints) -> Ints:
        """Of ascending chunks. Every snapshot of the segment shares what one has fetched."""
        found = (known := self._known_in(group))[chunks]
        if len(lacking := chunks[found == 0]):
            known[lacking] = found[found == 0] = self.fetch(group, shape, lacking)
        return found

    def read_ahead(self, group: int, chunks: Ints, afresh: bool) -> tuple[int, NDArray[np.bool_]]:
        """Starts to read ascending chunks. Returns their bytes, and which need no fetch."""
        parts = self.part_starts.searchsorted(chunks, "right") - 1
        if len(unread := distinct(parts[self._ssts.are_unread(parts)])):
            last_values = self._starts[self.part_starts[unread + 1] - 1, -1]  # an index follows
            advise(*self._within(unread, last_values, self._ssts.sizes[unread]), 0)
        known, (starts, ends) = self._known_in(group), self._extents(group, chunks, parts)
        is_known = known[chunks] != 0
        advise(starts[~is_known], ends[~is_known], GAP_BYTES)
        before = disk_reads()
        advise(starts[is_known], ends[is_known], 0)
        if afresh or disk_reads() > before:  # what comes from the disk again is checked again
            known[chunks] = is_known[:] = 0
        return int((ends - starts).sum()), is_known

    def fetch(self, group: int, shape: int, chunks: Ints) -> Ints:
        """Checks ascending chunks, and gives the addresses of their mapped bytes."""
        parts = self.part_starts.searchsorted(chunks, "right") - 1
        starts = self._starts[chunks, self.meta.groups.index(group)]
        keys = parts << 48 | group << 32 | chunks - self.part_starts[parts]
        sizes = self._ssts.sizes_of(parts, keys, starts)
        for part in parts[sizes == 0][:1]:
            raise damaged(self.folder / (self.meta.files[part] or ""))
        addresses = self._ssts.addresses[parts] + starts
        if not are_valid(addresses, sizes, self._counts[chunks], shape):
            raise damaged(self.folder, "a chunk breaks the format")
        return addresses

    def was_touched(self) -> bool:
        """Whether a file has been written to, which would show through its map unchecked."""
        return any(stamp_of(path) not in (None, known) for path, known in self._stamps.items())

    def words(self, name: str) -> list[pa.RecordBatch]:
        if name in self._files and name not in self._words:
            self._words[name] = pa.ipc.open_file(self._checked(name)).read_all().to_batches()
        return self._words.get(name, [])

    def _known_in(self, group: int) -> Ints:
        if group not in self._known:
            self._known[group] = np.zeros(self.part_starts[-1], np.int64)
        return self._known[group]

    def _extents(self, group: int, chunks: Ints, parts: Ints) -> tuple[Ints, Ints]:
        """The addresses between which each chunk is read: from its key to the next value."""
        at, sizes = self.meta.groups.index(group), self._ssts.sizes[parts]
        is_last = chunks + 1 == self.part_starts[parts + 1]
        has_next_group = at + 1 < len(self.meta.groups)
        after_last = self._starts[self.part_starts[parts], at + 1] if has_next_group else sizes
        ends = np.where(is_last, after_last, self._starts[chunks + ~is_last, at])
        return self._within(parts, self._starts[chunks, at] - LEAD_BYTES, ends)

    def _within(self, parts: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        addresses, sizes = self._ssts.addresses[parts], self._ssts.sizes[parts]
        return addresses + starts.clip(0, sizes), addresses + ends.clip(0, sizes)

    def _checked(self, name: str) -> pa.Buffer:
        if xxh3_64_hexdigest(self._files[name]) != self.meta.checksums[name]:
            raise damaged(self.folder / name)
        return self._files[name]


def open_segment(table: Path, meta: SegmentMeta) -> Segment:
    """Only a file that is gone, wrong or on a failing disk is damage, which a copy would mend."""
    try:
        return Segment(table, meta)
    except OSError as error:
        folder = table / meta.name
        is_gone = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
        if is_gone or os.strerror(errno.EIO) in str(error):
            raise damaged(folder, error) from error
        raise shortage_in(error) or MutoscopeError(f"Cannot read {folder}: {error}.") from error


def chunk_counts(spans: Ints, marks: Ints, users: int, parts: list[int]) -> Ints | None:
    """The events in each chunk, or None if the directory points outside the segment."""
    starts, ends, edges = spans[:, 0], spans[:, 1], offsets_of(np.array(parts, np.int64)) * CHUNK
    if len(spans) != users or not users or len(marks) * MARK != edges[-1] or min(parts) < 0:
        return None
    is_ordered = starts[0] >= 0 and (starts < ends).all() and (starts[1:] >= ends[:-1]).all()
    if not is_ordered or ends[-1] > edges[-1]:
        return None
    is_break = starts[1:] != ends[:-1]
    if starts[0] % CHUNK or (starts[1:][is_break] % CHUNK).any():
        return None
    counts = np.full(edges[-1] // CHUNK, CHUNK)
    lasts = ends[np.append(is_break, True)] - 1  # of each unbroken stretch
    counts[lasts >> CHUNK_BITS] = (lasts & CHUNK - 1) + 1
    return counts


@kernel
def are_valid(addresses: Ints, sizes: Ints, counts: Ints, shape: int) -> bool:
    """Whether each value is `shape` blocks for its count of events. A list has three."""
    lengths, offsets = np.empty(CHUNK, np.int64), np.empty(CHUNK + 1, np.int64)
    for i, value in enumerate(addresses):
        block, end, count = value, value + sizes[i], counts[i]
        for n in range(shape):
            if block + HEADER_BYTES > end or not blocks.is_valid(block, end - block):
                return False
            _, _, width, _, colours, found = blocks.header(block)
            if found != (
                count if shape < LIST_BLOCKS or n == 0 else count + 1 if n == 1 else offsets[count]
            ):
                return False
            if shape == LIST_BLOCKS and n == 1:
                blocks.decode(value, 0, lengths[:count])
                offsets[0] = blocks.value_at(block, 0)
                for j in range(count):
                    offsets[j + 1] = blocks.value_at(block, j + 1)
                    length = 0 if lengths[j] == MISSING else lengths[j]
                    if (
                        offsets[0]
                        or not 0 <= length < 2**31
                        or offsets[j + 1] != offsets[j] + length
                    ):
                        return False
            block += blocks.size_bytes(width, colours, found)
    return True


@kernel
def find(ascending: Ints, low: int, high: int, value: int) -> int:
    """The first index from `low` to `high` whose entry is at least `value`."""
    while low < high:
        middle = (low + high) >> 1
        if ascending[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def find_each(ascending: Ints, lows: Ints, highs: Ints, values: Ints) -> Ints:
    """`find` for many at once. They step together, so that their cache misses overlap."""
    found, longest = lows.copy(), 0
    for i in range(len(lows)):
        longest = max(longest, highs[i] - lows[i])
    step = 1
    while 2 * step <= longest:
        step *= 2
    while step and longest:
        for i in range(len(found)):
            further = min(found[i] + step, highs[i])
            entry = ascending[np.uint64(max(further, 1) - 1)]
            found[i] = either(entry < values[i], further, found[i])
        step >>= 1
    return found


@kernel
def _locate_in(
    keys: Ints, spans: Ints, marks: Ints, base: int, asked: Ints, segment: int, bounds: Ints
) -> None:
    """Fills one segment's bounds from its directory alone. `asked` is [3, scans]."""
    users = find_each(keys, np.zeros_like(asked[0]), np.full_like(asked[0], len(keys)), asked[0])
    first_marks, end_marks = np.zeros((2, len(users)), np.int64)
    for scan, user in enumerate(users):
        if user < len(keys):
            first_marks[scan], end_marks[scan] = (
                -(-spans[user, 0] // MARK),
                -(-spans[user, 1] // MARK),
            )
    marks_before = find_each(marks, first_marks, end_marks, asked[2])
    for scan, user in enumerate(users):
        key, after, before = asked[0, scan], asked[1, scan], asked[2, scan]
        if user == len(keys) or keys[user] != key or after >= before:
            continue
        start, end, oldest, newest = spans[user, 0], spans[user, 1], spans[user, 2], spans[user, 3]
        if oldest >= before or newest < after:
            continue
        low, sure, high = start, end, end
        first_mark, mark, end_mark = first_marks[scan], marks_before[scan], end_marks[scan]
        if newest >= before:
            sure, high = max(start, (mark - 1) * MARK), min(end, mark * MARK)
        if oldest < after:
            low = max(start, (find(marks, first_mark, end_mark, after) - 1) * MARK)
        bounds[scan, segment, LOW], bounds[scan, segment, SURE] = base + low, base + sure
        bounds[scan, segment, HIGH], bounds[scan, segment, OLDEST] = base + high, oldest
        bounds[scan, segment, NEWEST] = min(newest, before - 1)


@kernel
def locate(directory: Ints, asked: Ints) -> Ints:
    """The bounds, given each segment's keys, spans, users, marks, their number and first position.

    Arrays are given by address, so that one call serves any number of segments.
    """
    bounds = np.zeros((asked.shape[1], len(directory), 5), np.int64)
    for segment in range(len(directory)):
        keys, spans, users, marks, count, base = directory[segment]
        _locate_in(
            carray(pointer(keys), users, np.int64), carray(pointer(spans), (users, 4), np.int64),
            carray(pointer(marks), count, np.int64), base, asked, segment, bounds,
        )  # fmt: skip
    return bounds
