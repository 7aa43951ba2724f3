"""Writes a looping WebP, a frame at a time.

    file  = RIFF("WEBP" VP8X(flags:4 sides) ANIM(background:4 loops:u16) frame*)
    frame = ANMF(corner:6 sides length_ms:u24 flags:u8 VP8(...))
    sides = width-1:u24 height-1:u24

Pillow's writer holds the whole clip, and both it and FFmpeg's make one frame a still, of no length.
"""

import io
import struct
from collections.abc import Iterable
from fractions import Fraction

from PIL import Image

from mutoscope.media.durations import with_durations

IS_ANIMATED, NO_BLENDING = b"\x02\0\0\0", b"\x02"
WHITE_FOR_EVER = b"\xff\xff\xff\xff\0\0"
STILL_HEADER_BYTES = 12


def write_webp(pictures: Iterable[Image.Image], sides: tuple[int, int], rate: Fraction) -> bytes:
    size = b"".join((side - 1).to_bytes(3, "little") for side in sides)
    parts = [b"WEBP", _chunk(b"VP8X", IS_ANIMATED, size), _chunk(b"ANIM", WHITE_FOR_EVER)]
    for picture, length_ms in with_durations(pictures, rate, 1000):
        picture.save(still := io.BytesIO(), "WEBP", quality=80, method=1)
        header = bytes(6) + size + length_ms.to_bytes(3, "little") + NO_BLENDING
        parts.append(_chunk(b"ANMF", header, still.getvalue()[STILL_HEADER_BYTES:]))
    return _chunk(b"RIFF", *parts)


def _chunk(kind: bytes, *parts: bytes) -> bytes:
    """Every body here has an even length, so none needs padding."""
    return b"".join([kind, struct.pack("<I", sum(map(len, parts))), *parts])
