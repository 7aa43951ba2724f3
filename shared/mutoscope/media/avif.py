"""Finds the colour code points of an AVIF picture, which Pillow does not pass on.

    box  = size:u32 kind:4 [size:u64] body
    file = meta(pitm, iprp(ipco(property*), ipma))
    pitm = version:u8 flags:3 item
    ipma = version:u8 flags:3 count:u32 (item count:u8 index*)*
    colr = "nclx" primaries:u16 transfer:u16 ...

An alpha plane, a thumbnail and a gain map are items too, each with colours of its own.
"""

import struct
from collections.abc import Iterator

MAX_BOXES = 2**15  # the most properties that an index can name


def primaries_and_transfer(data: bytes) -> tuple[int, int] | None:
    """Those of the primary item, in a file that libavif has already accepted."""
    meta = _child(memoryview(data), b"meta")[4:]
    primary, properties = int.from_bytes(_child(meta, b"pitm")[4:]), _child(meta, b"iprp")
    indices = {
        index
        for kind, body in _boxes(properties)
        if kind == b"ipma"
        for index in _indices(body, primary)
    }
    for index, (kind, body) in enumerate(_boxes(_child(properties, b"ipco")), 1):
        if index in indices and kind == b"colr" and bytes(body[:4]) == b"nclx":
            return struct.unpack_from(">HH", body, 4)
    return None


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    for _ in range(MAX_BOXES):
        if len(data) < 8:
            return
        size, kind = struct.unpack_from(">I4s", data)
        start, end = (16, int.from_bytes(data[8:16])) if size == 1 else (8, size or len(data))
        yield kind, data[start:end]
        data = data[max(start, end) :]


def _child(data: memoryview, wanted: bytes) -> memoryview:
    return next((body for kind, body in _boxes(data) if kind == wanted), data[:0])


def _indices(ipma: memoryview, wanted: int) -> list[int]:
    item_bytes, index_bytes = 4 if ipma[0] else 2, 1 + ipma[3] % 2
    essential, at = 1 << (8 * index_bytes - 1), 8
    for _ in range(min(int.from_bytes(ipma[4:8]), MAX_BOXES)):
        item, start = int.from_bytes(ipma[at : at + item_bytes]), at + item_bytes + 1
        at = start + ipma[start - 1] * index_bytes
        if item == wanted:
            places = range(start, at, index_bytes)
            return [int.from_bytes(ipma[n : n + index_bytes]) % essential for n in places]
    return []
