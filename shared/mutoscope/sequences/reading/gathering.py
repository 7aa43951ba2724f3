"""The kernels that copy runs of events out of fetched chunks.

*Pieces* are [n, 3]: a chunk, an index in it and a number of events. `values` has the address of
each piece's chunk, or 0 where the segment is older than the column.
"""

import numpy as np
from numba import carray, int64
from numpy.typing import NDArray

from mutoscope.sequences.layout import blocks
from mutoscope.sequences.layout.blocks import LINE_BYTES, Bytes, kernel
from mutoscope.sequences.layout.segment import CHUNK, CHUNK_BITS
from mutoscope.sequences.values import MISSING, Ints

PIECES_AHEAD, OUT_AHEAD_BYTES = 2, 2048  # how early what is read, and written, is prefetched


@kernel
def pieces_of(runs: Ints) -> Ints:
    total = 0
    for _, start, length in runs:
        total += (start + length - 1 >> CHUNK_BITS) - (start >> CHUNK_BITS) + 1
    pieces, at = np.empty((total, 3), np.int64), 0
    for _, start, length in runs:
        while length:
            index = start & CHUNK - 1
            count = min(length, CHUNK - index)
            pieces[at, 0], pieces[at, 1], pieces[at, 2] = start >> CHUNK_BITS, index, count
            at, start, length = at + 1, start + count, length - count
    return pieces


@kernel
def gather(pieces: Ints, values: Ints, block: int, out: Ints) -> None:
    """It takes no view of an array: counting the reference would wait for each write under way."""
    target, found = int64(out.ctypes.data), values.copy()
    for piece in range(len(pieces)):  # in a loop of their own, the headers' cache misses overlap
        if values[piece]:
            found[piece] = blocks.nth_block(values[piece], block)
            blocks.prefetch(found[piece])
    for ahead in range(len(pieces) + PIECES_AHEAD):
        piece = ahead - PIECES_AHEAD
        if ahead < len(pieces) and found[ahead]:
            blocks.prefetch_values(found[ahead], pieces[ahead, 1], pieces[ahead, 2])
        if piece >= 0:
            part = carray(blocks.pointer(target), pieces[piece, 2], np.int64)
            for address in range(target, target + min(8 * len(part), OUT_AHEAD_BYTES), LINE_BYTES):
                blocks.prefetch(address + OUT_AHEAD_BYTES)
            if found[piece]:
                blocks.decode(found[piece], pieces[piece, 1], part)
            else:
                part[:] = MISSING
            target += 8 * len(part)


@kernel
def gather_items(pieces: Ints, values: Ints, out: Ints) -> None:
    """The items of a list column."""
    at = 0
    for piece in range(len(pieces)):
        _, index, count = pieces[piece]
        if values[piece]:
            offsets = blocks.nth_block(values[piece], 1)
            first, end = blocks.value_at(offsets, index), blocks.value_at(offsets, index + count)
            blocks.decode(blocks.nth_block(offsets, 1), first, out[at : at + end - first])
            at += end - first


@kernel
def any_above(pieces: Ints, values: Ints, runs: Ints, limits: Ints) -> NDArray[np.bool_]:
    """For each scan, whether any value of its runs, in a group's one block, is above its limit."""
    found, some = np.zeros(len(limits), np.bool_), np.empty(CHUNK, np.int64)
    run, left = -1, 0
    for piece in range(len(pieces)):
        _, index, count = pieces[piece]
        if not left:
            run += 1
            left = runs[run, 2]
        left, scan = left - count, runs[run, 0]
        if not found[scan] and values[piece] and blocks.ceiling(values[piece]) > limits[scan]:
            blocks.decode(values[piece], index, some[:count])
            most = MISSING
            for i in range(count):
                most = max(most, some[i])
            found[scan] = most > limits[scan]
    return found


@kernel
def packed_bytes(pieces: Ints, values: Ints, block: int) -> int:
    total = 0
    for piece in range(len(pieces)):
        _, _, width, _, colours, _ = blocks.header(blocks.nth_block(values[piece], block))
        total += blocks.size_bytes(width, colours, pieces[piece, 2])
    return total


@kernel
def gather_packed(pieces: Ints, values: Ints, block: int, out: Bytes) -> None:
    target = int64(out.ctypes.data)
    for piece in range(len(pieces)):
        _, index, count = pieces[piece]
        target += blocks.excerpt(blocks.nth_block(values[piece], block), index, count, target)
