"""Checks values where they lie in mapped SST files, against RocksDB's own checksums.

A get would do the same, and then copy the value twice. These are the parts of RocksDB's table
format, version 6, that a file written with `rocks_options` has:

    file     = block* index ... metaindex footer
    block    = entry* restart:u32* restarts:u32 compression:u8 checksum:u32
    entry    = shared:varint own:varint size:varint key value
    index    = a block with a restart at each entry, whose entries are
               shared:varint own:varint key handle
    handle   = offset:varint size:varint, of a block without its last 5 bytes
    footer   = 9 bytes, salt:u32, the metaindex's size:u32, and 36 more

A key is ours and 8 bytes of RocksDB's. It has `shared` bytes of the key before, and then its `own`.
The checksum is the low half of the handle's bytes' XXH3, plus the salt xor their offset. So a wrong
footer or index can only lead to a block that fails its check.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numba import carray, int64
from xxhash import xxh3_64_intdigest

from mutoscope.sequences.jit import kernel, pointer
from mutoscope.sequences.values import Ints

FOOTER_BYTES, TRAILER_BYTES, KEY_BYTES = 53, 5, 8
INDEX_NAME = b"rocksdb.index"
ADDRESS, SIZE, SALT, INDEX, INDEX_END = range(5)
LOW_HALF = 2**32 - 1


class SstFiles:
    """Nothing of a file is read before one of its values is checked."""

    def __init__(self, files: Sequence[pa.Buffer]) -> None:
        self._views = [memoryview(file) for file in files]
        self._files = np.array([(file.address, file.size, 0, -1, 0) for file in files])
        self.addresses, self.sizes = self._files[:, ADDRESS], self._files[:, SIZE]

    def are_unread(self, files: Ints) -> np.ndarray:
        return np.asarray(self._files[files, INDEX] < 0)

    def sizes_of(self, files: Ints, keys: Ints, starts: Ints) -> Ints:
        """Of the keys' values, each in its file. One that is damaged or misplaced has 0."""
        for file in set(files[self.are_unread(files)].tolist()):
            self._read_footer(file)
        firsts, ends, checksums, sizes = _find(self._files, files, keys, starts)
        views = self._views
        blocks = zip(files.tolist(), firsts.tolist(), ends.tolist(), strict=True)
        digests = [xxh3_64_intdigest(views[file][first:end]) for file, first, end in blocks]
        return np.where(np.array(digests, np.uint64).astype(np.uint32) == checksums, sizes, 0)

    def _read_footer(self, file: int) -> None:
        address, size = self._files[file, :2].tolist()
        footer = max(size - FOOTER_BYTES, 0)
        metaindex = max(footer - TRAILER_BYTES - _u32(address, size, footer + 13), 0)
        name = metaindex + bytes(self._views[file][metaindex:footer]).find(INDEX_NAME)
        self._files[file, SALT] = _u32(address, size, footer + 9)
        first, end = _handle(address, size, name + len(INDEX_NAME))
        self._files[file, INDEX_END] = end
        self._files[file, INDEX] = first  # last, as another thread may be looking


@kernel
def _byte(address: int, size: int, at: int) -> int:
    """Every read is one of these, so none leaves the file."""
    return int64(carray(pointer(address + at), 1, np.uint8)[0]) if 0 <= at < size else 0


@kernel
def _u32(address: int, size: int, at: int) -> int:
    value = 0
    for i in range(4):
        value |= _byte(address, size, at + i) << 8 * i
    return value


@kernel
def _varint(address: int, size: int, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for i in range(7):
        byte = _byte(address, size, at + i)
        value |= (byte & 127) << 7 * i
        if byte < 128:
            return value, at + i + 1
    return 0, at + 1


@kernel
def _handle(address: int, size: int, at: int) -> tuple[int, int]:
    """Where its block begins and ends."""
    first, at = _varint(address, size, at)
    return first, min(first + _varint(address, size, at)[0], size)


@kernel
def _block_around(address: int, size: int, index: int, index_end: int, at: int) -> tuple[int, int]:
    low, high = 0, _u32(address, size, index_end - 4)
    restarts = index_end - 4 - 4 * high
    while low < high:
        middle = (low + high) >> 1
        entry = index + _u32(address, size, restarts + 4 * middle)
        own, key = _varint(address, size, _varint(address, size, entry)[1])
        first, end = _handle(address, size, key + own)
        if at < first:
            high = middle
        elif at >= end:
            low = middle + 1
        else:
            return first, end
    return 0, 0


@kernel
def _size_in(address: int, end: int, at: int, wanted: int, start: int) -> int:
    """Of the value at `start`, if the block from `at` to `end` has it under the wanted key."""
    key = 0
    while at < start:
        shared, at = _varint(address, end, at)
        own, at = _varint(address, end, at)
        size, at = _varint(address, end, at)
        for i in range(shared, KEY_BYTES):
            shift = 8 * (KEY_BYTES - 1 - i)
            key = key & ~(255 << shift) | _byte(address, end, at + i - shared) << shift
        if at + own == start:
            return size if key == wanted and start + size <= end else 0
        at += own + size
    return 0


@kernel
def _find(table: Ints, files: Ints, keys: Ints, starts: Ints) -> Ints:
    """[4, values]: where each one's block begins and ends, its checksum, and the value's size."""
    found = np.zeros((4, len(files)), np.int64)
    for i, file in enumerate(files):  # in a loop of their own, the blocks' cache misses overlap
        address, size, _, index, index_end = table[file]
        found[0, i], found[1, i] = _block_around(address, size, index, index_end, starts[i])
    for i, file in enumerate(files):
        address, size, salt = table[file, ADDRESS], table[file, SIZE], table[file, SALT]
        first, end = found[0, i], found[1, i]
        if first < end:
            found[2, i] = _u32(address, size, end + 1) - (salt ^ first + (first >> 32)) & LOW_HALF
            found[3, i] = _size_in(address, end, first, keys[i], starts[i])
    return found
