"""Parts a PNG's pixels from its metadata.

    file  = signature chunk*
    chunk = length:u32 kind:4 body:length crc:u32

Pillow would unpack every text, fail on any above 1 MB, and overlook cICP. So it is handed the
pixels alone, and the few chunks that say how to show them are read here.
"""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mutoscope.errors import JobError

SIGNATURE = b"\x89PNG\r\n\x1a\n"
MAX_CHUNKS = 500_000
MAX_UNPACKED_BYTES = 32_000_000  # of one chunk. A printer's colour profile has a few million.
PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
COLOURS = {  # the key in a picture's `info`, and the body's layout
    b"cICP": ("cicp", ">4B"),
    b"sRGB": ("srgb", ">B"),
    b"gAMA": ("gamma", ">I"),
    b"cHRM": ("chromaticity", ">8I"),
}
TEXTS = (b"tEXt", b"zTXt", b"iTXt")
XMP, EXIF, HEX_EXIF = b"XML:com.adobe.xmp", b"exif", b"Raw profile type exif"


def split_png(data: bytes) -> tuple[bytes, dict[str, Any]]:
    """A PNG with no metadata, and the metadata that matters, as a Pillow picture's `info`."""
    kept: list[bytes | memoryview] = [SIGNATURE]
    firsts: dict[bytes, memoryview] = {}
    for kind, chunk in _chunks(data):
        if kind in PIXELS:
            kept.append(chunk)
        elif kind in (*COLOURS, b"iCCP", b"eXIf"):
            firsts.setdefault(kind, chunk)
        elif kind in TEXTS and (key := bytes(chunk[8:88]).split(b"\0")[0]) in (XMP, EXIF, HEX_EXIF):
            firsts.setdefault(key, chunk)
    info: dict[str, Any] = {}
    for name, chunk in firsts.items():
        if zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            with suppress(ValueError, struct.error, zlib.error):  # browsers skip it too
                info |= _read(name, bytes(chunk[4:8]), bytes(chunk[8:-4]))
    return b"".join(kept), info


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    view, at = memoryview(data), len(SIGNATURE)
    for _ in range(MAX_CHUNKS):
        kind, end = data[at + 4 : at + 8], at + 12 + int.from_bytes(data[at : at + 4])
        yield kind, view[at:end]
        if kind == b"IEND" or end >= len(data):
            return
        at = end
    raise JobError(
        "too_large",
        f"The picture's metadata and pixels come in over {MAX_CHUNKS:,} chunks. Save it again "
        "without metadata.",
    )


def _read(name: bytes, kind: bytes, body: bytes) -> dict[str, Any]:
    if kind in COLOURS:
        key, layout = COLOURS[kind]
        values = struct.unpack(layout, body)
        if kind in (b"gAMA", b"cHRM"):
            values = tuple(value / 100_000 for value in values)
        return {key: values if len(values) > 1 else values[0]}
    if kind == b"eXIf":
        return {"exif": body}
    content = _content(kind, body)
    if kind == b"iCCP":
        if len(content) > MAX_UNPACKED_BYTES:
            raise JobError(
                "too_large",
                f"The picture's metadata has a colour profile of over {MAX_UNPACKED_BYTES:,} "
                "bytes. Convert the picture to sRGB.",
            )
        return {"icc_profile": content}
    if name == HEX_EXIF:  # as ImageMagick writes it: an empty line, a name, a length, the digits
        _, _, _, digits = content.split(b"\n", 3)
        digits = digits.translate(None, b" \r\n")
        return {"exif": bytes.fromhex(digits[: len(digits) // 2 * 2].decode())}
    return {"xmp" if name == XMP else "exif": content}


def _content(kind: bytes, body: bytes) -> bytes:
    """What follows a keyword. Unpacking stops one byte past the limit."""
    _, rest = body.split(b"\0", 1)
    if kind == b"tEXt":
        return rest
    if kind == b"iTXt":
        _language, _translation, packed = rest[2:].split(b"\0", 2)
        if rest[0] == 0:
            return packed
    else:
        packed = rest[1:]
    return zlib.decompressobj().decompress(packed, MAX_UNPACKED_BYTES + 1)
