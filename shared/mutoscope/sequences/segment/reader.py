"""Reads one segment: finds users in its directory, and fetches and validates its chunks.

RocksDB keeps a file descriptor for each SST file, and a memory map needs none. So a segment that
would take too many is read through its maps alone, and each file is checked whole on its first use.

Checksums find damage. The validation here also holds for bytes that were wrong before they were
summed, so that no kernel can read outside them.

*Bounds* are [scans, segments, 5]. In a segment, a scan's events lie within positions LOW to HIGH,
none of those under SURE is too late, and their times lie from OLDEST to NEWEST. Positions count on
through the segments, oldest segment first.
"""

import errno
import os
import resource
import tempfile
from itertools import chain
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
from numba import carray
from numpy.typing import NDArray
from rocksdict import AccessType, Rdict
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
    rocks_options,
)
from mutoscope.sequences.segment.page_cache import advise, disk_reads, map_file
from mutoscope.sequences.values import MISSING, Ints, distinct, offsets_of

GAP_BYTES = 32 * 1024  # reading so much that is not wanted costs less than another read does
KEY_BYTES = 64  # more than RocksDB puts before a value
KEYS_A_GET = 16
DESCRIPTOR_SHARE = 0.5  # of the process's limit. The rest is for sockets, and for writing.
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
        for name in meta.checksums.keys() - mapped:  # RocksDB reads on past a damaged manifest
            if xxh3_64_hexdigest((self.folder / name).read_bytes()) != meta.checksums[name]:
                raise damaged(self.folder / name)
        self._parts = [self._files[name] if name else pa.py_buffer(b"") for name in meta.files]
        self._bases = np.array([part.address for part in self._parts])
        self._views = [memoryview(part) for part in self._parts]
        self._sizes = np.array([part.size for part in self._parts])
        self._database = self._open_database()
        self._is_checked = np.zeros(len(self._parts), bool)
        self._known: dict[int, Ints] = {}

    def addresses(self, group: int, shape: int, chunks: Ints) -> Ints:
        """Of ascending chunks. Every snapshot of the segment shares what one has fetched."""
        found = (known := self._known_in(group))[chunks]
        if len(lacking := chunks[found == 0]):
            known[lacking] = found[found == 0] = self.fetch(group, shape, lacking)
        return found

    def read_ahead(self, group: int, chunks: Ints, afresh: bool) -> tuple[int, NDArray[np.bool_]]:
        """Starts to read ascending chunks. Returns their bytes, and which need no fetch."""
        known, (starts, ends) = self._known_in(group), self._extents(group, chunks)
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
        if self._database is None:
            sizes = self._check_files(parts, starts)
        else:
            numbers = parts << 48 | group << 32 | chunks - self.part_starts[parts]
            sizes = self._check_values(numbers, parts, starts)
        addresses = self._bases[parts] + starts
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

    def _check_values(self, numbers: Ints, parts: Ints, starts: Ints) -> Ints:
        """Gets the chunks of these keys from RocksDB, and returns their sizes."""
        keys, sizes = numbers.astype(">u8").view("V8").tolist(), []
        # A few at a time, so that the copies stay in the processor's cache and reuse their memory.
        few = (keys[at : at + KEYS_A_GET] for at in range(0, len(keys), KEYS_A_GET))
        values = chain.from_iterable(map(self._multi_get, few))
        for value, part, start in zip(values, parts.tolist(), starts.tolist(), strict=True):
            mapped = self._views[part][start : start + len(value)]
            if start < 0 or len(mapped) < len(value) or not value.startswith(mapped):
                raise damaged(self.folder, "a chunk is not where the directory says")
            sizes.append(len(value))
        return np.array(sizes)

    def _check_files(self, parts: Ints, starts: Ints) -> Ints:
        """Returns the room that each chunk has before its file ends."""
        for part in distinct(parts[~self._is_checked[parts]]).tolist():
            self._checked(self.meta.files[part] or "")
            self._is_checked[part] = True
        room = self._sizes[parts] - starts
        if (starts < 0).any() or (room <= 0).any():
            raise damaged(self.folder, "a chunk is not where the directory says")
        return room

    def _multi_get(self, keys: list[bytes]) -> list[bytes]:
        try:
            values = self._database.get(keys)  # type: ignore[arg-type, union-attr]
        except Exception as error:  # rocksdict raises nothing more specific
            raise _unreadable(self.folder, error) from error
        if values is None or not all(values):
            raise damaged(self.folder, "a chunk is missing")
        return values

    def _known_in(self, group: int) -> Ints:
        if group not in self._known:
            self._known[group] = np.zeros(self.part_starts[-1], np.int64)
        return self._known[group]

    def _extents(self, group: int, chunks: Ints) -> tuple[Ints, Ints]:
        """The addresses between which RocksDB reads each chunk: from its key to the next value."""
        parts = self.part_starts.searchsorted(chunks, "right") - 1
        at, sizes = self.meta.groups.index(group), self._sizes[parts]
        is_last = chunks + 1 == self.part_starts[parts + 1]
        has_next_group = at + 1 < len(self.meta.groups)
        after_last = self._starts[self.part_starts[parts], at + 1] if has_next_group else sizes
        ends = np.where(is_last, after_last, self._starts[chunks + ~is_last, at])
        starts = self._starts[chunks, at] - KEY_BYTES
        return self._bases[parts] + starts.clip(0, sizes), self._bases[parts] + ends.clip(0, sizes)

    def _checked(self, name: str) -> pa.Buffer:
        if xxh3_64_hexdigest(self._files[name]) != self.meta.checksums[name]:
            raise damaged(self.folder / name)
        return self._files[name]

    def _open_database(self) -> Rdict | None:
        try:
            return self._open_links() if _can_spare(len(self._parts)) else None
        except Exception:  # the checksums tell whether the cause was in a file, or in the machine
            return None

    def _open_links(self) -> Rdict:
        # Even a read-only handle writes a file beside the database, and readers would race on it.
        # So each opens links in a folder of its own, and the store can be mounted read-only.
        with tempfile.TemporaryDirectory(prefix="mutoscope-") as links:
            for name in self.meta.checksums:
                if name.startswith(DATABASE):
                    Path(links, Path(name).name).symlink_to((self.folder / name).absolute())
            (options := rocks_options()).set_allow_mmap_reads(True)
            return Rdict(links, options, access_type=AccessType.read_only(False))


def open_segment(table: Path, meta: SegmentMeta) -> Segment:
    try:
        return Segment(table, meta)
    except OSError as error:
        raise _unreadable(table / meta.name, error) from error


def _can_spare(descriptors: int) -> bool:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(os.listdir("/dev/fd"))  # noqa: PTH208
    return limit == resource.RLIM_INFINITY or in_use + descriptors <= limit * DESCRIPTOR_SHARE


def _unreadable(folder: Path, error: Exception) -> MutoscopeError:
    """Only a file that is gone, wrong or on a failing disk is damage, which a copy would mend."""
    is_gone = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    if is_gone or str(error).startswith("Corruption") or os.strerror(errno.EIO) in str(error):
        return damaged(folder, error)
    return shortage_in(error) or MutoscopeError(f"Cannot read {folder}: {error}.")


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
