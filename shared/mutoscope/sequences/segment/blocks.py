"""Packs 64-bit values to the width that they need.

    block   = base:i64 scale:i64 width:u8 gaps:u8 colours:u16 count:u32 palette codes padding
    palette = colours * i64
    codes   = count * (width bytes), with width one of 0, 1, 2, 4, 8
    padding = to a multiple of 8 bytes

All are little-endian. With a palette, a value is palette[code]. Otherwise it is base + scale *
code, but if `gaps` is set the largest code stands for MISSING. With a width of 4 and a scale of 0,
each code is a float32, the value is the bits of the same number as a float64, and NaN is MISSING.

The kernels take blocks by address, so that mapped files need not be copied into one array.
Whoever passes an address keeps its bytes alive.
"""

import numpy as np
from numba import carray, int64
from numpy.typing import NDArray

from mutoscope.sequences.jit import kernel, pointer, prefetch
from mutoscope.sequences.values import LATEST, MISSING, Ints, reusable

Bytes = NDArray[np.uint8]
HEADER_BYTES = 24
MAX_COLOURS = 256
LINE_BYTES, PREFETCH_BYTES = 64, 1024  # after so much, the processor sees the stream by itself


@kernel
def header(block: int) -> tuple[int, int, int, int, int, int]:
    """base, scale, width, gaps, colours, count"""
    words = carray(pointer(block), 3, np.int64)
    rest = words[2]
    return words[0], words[1], rest & 255, rest >> 8 & 255, rest >> 16 & 65535, rest >> 32


@kernel
def size_bytes(width: int, colours: int, count: int) -> int:
    return HEADER_BYTES + 8 * colours + (count * width + 7) // 8 * 8


@kernel
def is_valid(block: int, room_bytes: int) -> bool:
    """Whether decoding the block would stay within so many bytes. Its header must."""
    _, _, width, _, colours, count = header(block)
    is_known = width == 1 if colours else width in (0, 1, 2, 4, 8)
    if not is_known or count < 0 or size_bytes(width, colours, count) > room_bytes:
        return False
    codes, most = carray(pointer(block + HEADER_BYTES + 8 * colours), count, np.uint8), np.uint8(0)
    for i in range(count if colours else 0):
        most = max(most, codes[i])
    return not colours or bool(most < colours)


@kernel
def nth_block(block: int, n: int) -> int:
    for _ in range(n):
        _, _, width, _, colours, count = header(block)
        block += size_bytes(width, colours, count)
    return block


@kernel
def prefetch_values(block: int, start: int, count: int) -> None:
    _, _, width, _, colours, _ = header(block)
    codes = block + HEADER_BYTES + 8 * colours + start * width
    for address in range(codes, codes + min(count * width, PREFETCH_BYTES), LINE_BYTES):
        prefetch(address)


@kernel
def value_at(block: int, index: int) -> int:
    """One value of a block that has no gaps."""
    base, scale, width, _, colours, _ = header(block)
    code = pointer(block + HEADER_BYTES + 8 * colours + index * width)
    if colours:
        return carray(pointer(block + HEADER_BYTES), colours, np.int64)[
            carray(code, 1, np.uint8)[0]
        ]
    if width == 4 and not scale:
        return int64(np.float64(carray(code, 1, np.float32)[0]).view(np.int64))
    if width == 4:
        return base + scale * int64(carray(code, 1, np.uint32)[0])
    if width == 2:
        return base + scale * int64(carray(code, 1, np.uint16)[0])
    if width == 1:
        return base + scale * int64(carray(code, 1, np.uint8)[0])
    return carray(code, 1, np.int64)[0] if width else base


@kernel
def ceiling(block: int) -> int:
    """A number that no value of the block exceeds, from its header alone."""
    base, scale, width, _, colours, _ = header(block)
    return LATEST if colours or width > 2 else base + scale * ((1 << 8 * width) - 1)


@kernel
def _widen(codes: NDArray[np.integer], base: int, scale: int, gap: int, out: Ints) -> None:
    if gap:
        for i in range(len(codes)):
            out[i] = MISSING if codes[i] == gap else base + scale * np.int64(codes[i])
    else:
        for i in range(len(codes)):
            out[i] = base + scale * np.int64(codes[i])


@kernel
def _widen_floats(codes: NDArray[np.float32], out: Ints) -> None:
    for i in range(len(codes)):
        out[i] = np.float64(codes[i]).view(np.int64) if codes[i] == codes[i] else MISSING


@kernel
def decode(block: int, start: int, out: Ints) -> None:
    """Fills `out` with the values from `start` on."""
    base, scale, width, gaps, colours, _ = header(block)
    codes, count = pointer(block + HEADER_BYTES + 8 * colours + start * width), len(out)
    if colours:
        palette = carray(pointer(block + HEADER_BYTES), colours, np.int64)
        indices = carray(codes, count, np.uint8)
        for i in range(count):
            out[i] = palette[indices[i]]
    elif width == 0:
        out[:] = base
    elif width == 1:
        _widen(carray(codes, count, np.uint8), base, scale, gaps * 0xFF, out)
    elif width == 2:
        _widen(carray(codes, count, np.uint16), base, scale, gaps * 0xFFFF, out)
    elif width == 4 and not scale:
        _widen_floats(carray(codes, count, np.float32), out)
    elif width == 4:
        _widen(carray(codes, count, np.uint32), base, scale, gaps * 0xFFFFFFFF, out)
    else:
        _widen(carray(codes, count, np.int64), 0, 1, 0, out)


@kernel
def _write_header(
    block: int, base: int, scale: int, width: int, gaps: int, colours: int, count: int
) -> int:
    size = size_bytes(width, colours, count)
    words = carray(pointer(block), size // 8, np.int64)
    words[-1] = 0
    words[0], words[1], words[2] = base, scale, width | gaps << 8 | colours << 16 | count << 32
    return size


@kernel
def _copy(source: int, target: int, count: int) -> None:
    here, there = carray(pointer(source), count, np.uint8), carray(pointer(target), count, np.uint8)
    for i in range(count):
        there[i] = here[i]


@kernel
def excerpt(block: int, start: int, count: int, target: int) -> int:
    """Writes some of a block's values, still packed, as a block at `target`. Returns its size."""
    base, scale, width, gaps, colours, _ = header(block)
    size = _write_header(target, base, scale, width, gaps, colours, count)
    codes = HEADER_BYTES + 8 * colours
    _copy(block + HEADER_BYTES, target + HEADER_BYTES, 8 * colours)
    _copy(block + codes + start * width, target + codes, count * width)
    return size


@kernel
def decode_all(packed: Bytes, out: Ints) -> bool:
    """Decodes blocks that came over the network. False if they do not fill `out` exactly."""
    at = filled = 0
    while at + HEADER_BYTES <= len(packed):
        block = int64(packed.ctypes.data) + at
        _, _, width, _, colours, count = header(block)
        if not is_valid(block, len(packed) - at) or count > len(out) - filled:
            return False
        at += size_bytes(width, colours, count)
        decode(block, 0, out[filled : filled + count])
        filled += count
    return filled == len(out)


@kernel
def _narrow(values: Ints, base: int, scale: int, codes: NDArray[np.integer]) -> None:
    for i in range(len(values)):
        step = values[i] - base
        # Dividing by a constant is several times faster than dividing by a variable.
        code = step if scale == 1 else step // 1000 if scale == 1000 else step // 1_000_000
        codes[i] = -1 if values[i] == MISSING else code


@kernel
def _encode_as_float32(values: Ints, block: int) -> int:
    """Returns 0 if that would change a value."""
    for value in values:
        narrow = np.float32(np.int64(value).view(np.float64))
        if narrow != narrow or np.float64(narrow).view(np.int64) != value:
            return 0
    size = _write_header(block, 0, 0, 4, 0, 0, len(values))
    codes = carray(pointer(block + HEADER_BYTES), len(values), np.float32)
    for i, value in enumerate(values):
        codes[i] = np.nan if value == MISSING else np.int64(value).view(np.float64)
    return size


@kernel
def _encode_with_palette(values: Ints, block: int, most: int) -> int:
    """Returns 0 if there are more than `most` distinct values."""
    slots = np.full(4 * MAX_COLOURS, -1, np.int16)
    palette, codes = np.empty(MAX_COLOURS, np.int64), np.empty(len(values), np.uint8)
    colours = 0
    for i, value in enumerate(values):
        slot = (value ^ value >> 32) * 0x2545F4914F6CDD1D >> 54 & 1023
        while slots[slot] >= 0 and palette[slots[slot]] != value:
            slot = (slot + 1) & 1023
        if slots[slot] < 0:
            if colours == most:
                return 0
            slots[slot], palette[colours] = colours, value
            colours += 1
        codes[i] = slots[slot]
    size = _write_header(block, 0, 1, 1, 0, colours, len(values))
    stored_palette = carray(pointer(block + HEADER_BYTES), colours, np.int64)
    _widen(palette[:colours], 0, 1, 0, stored_palette)
    stored_codes = carray(pointer(block + HEADER_BYTES + 8 * colours), len(codes), np.uint8)
    for i in range(len(codes)):
        stored_codes[i] = codes[i]
    return size


@kernel
def _encode(values: Ints, block: int) -> int:
    least, most, gaps, count = LATEST, MISSING, 0, len(values)
    for value in values:
        gaps |= value == MISSING
        least, most = min(least, LATEST if value == MISSING else value), max(most, value)
    if most == MISSING or (least == most and not gaps):
        return _write_header(block, most, 1, 0, 0, 0, count)
    scale, width = 1_000_000, 8  # most clocks tick in seconds or milliseconds
    if most - least >= 0:  # it did not overflow
        for value in values:
            if value != MISSING and (value - least) % 1_000_000:
                scale = 1 if (value - least) % 1000 else 1000
                if scale == 1:
                    break
        top = (most - least) // scale
        for narrower in (4, 2, 1):
            width = narrower if top < (1 << 8 * narrower) - gaps else width
    if width >= 4 and count >= 16:
        size = _encode_with_palette(values, block, min(count // 4, MAX_COLOURS))
        if size:
            return size
    codes = pointer(block + HEADER_BYTES)
    if width == 8:
        size = _encode_as_float32(values, block)
        if size:
            return size
        size = _write_header(block, 0, 1, 8, 0, 0, count)
        _widen(values, 0, 1, 0, carray(codes, count, np.int64))
        return size
    size = _write_header(block, least, scale, width, gaps, 0, count)
    if width == 4:
        _narrow(values, least, scale, carray(codes, count, np.uint32))
    elif width == 2:
        _narrow(values, least, scale, carray(codes, count, np.uint16))
    else:
        _narrow(values, least, scale, carray(codes, count, np.uint8))
    return size


def encode(values: Ints, bounds: Ints) -> tuple[Bytes, Ints]:
    """A block for each values[bounds[i] : bounds[i + 1]], and where each begins and ends."""
    packed = reusable(len(values) + (HEADER_BYTES // 8 + 1) * len(bounds)).view(np.uint8)
    return packed, _encode_all(values, bounds, packed)


@kernel
def _encode_all(values: Ints, bounds: Ints, packed: Bytes) -> Ints:
    ends = np.zeros(len(bounds), np.int64)
    for i in range(len(bounds) - 1):
        block = int64(packed.ctypes.data) + ends[i]
        ends[i + 1] = ends[i] + _encode(values[bounds[i] : bounds[i + 1]], block)
    return ends
