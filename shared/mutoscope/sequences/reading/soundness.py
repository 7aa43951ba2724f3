"""Checks that stored bytes keep to the format, so that no kernel can read outside them.

Checksums find damage. These checks also hold for bytes that were wrong before they were summed.
"""

import numpy as np

from mutoscope.sequences.layout import blocks
from mutoscope.sequences.layout.blocks import HEADER_BYTES, kernel
from mutoscope.sequences.layout.segment import CHUNK, CHUNK_BITS, MARK
from mutoscope.sequences.values import MISSING, Ints, offsets_of

LIST_BLOCKS = 3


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
def are_sound(addresses: Ints, sizes: Ints, counts: Ints, shape: int) -> bool:
    """Whether each value is `shape` blocks for its count of events. A list has three."""
    lengths, offsets = np.empty(CHUNK, np.int64), np.empty(CHUNK + 1, np.int64)
    for i, value in enumerate(addresses):
        block, end, count = value, value + sizes[i], counts[i]
        for n in range(shape):
            if block + HEADER_BYTES > end or not blocks.is_sound(block, end - block):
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
