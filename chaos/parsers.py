"""Each parser that we wrote, as a function of any bytes. It may refuse them, and do nothing worse.

Where a checksum would turn nearly every input away, the bytes are edits to a sound original, made
before it is summed.
"""

import ctypes
import json
import mmap
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from rocksdict import Rdict

from mutoscope import MutoscopeError
from mutoscope.live.validation import check_events, parse_events
from mutoscope.protocol.tokens import Token, read_token
from mutoscope.sequences import Store, load_events
from mutoscope.sequences.files import damaged, decode_envelope, encode_envelope
from mutoscope.sequences.log.format import HEAD, Frame, framed, frames_in, headed
from mutoscope.sequences.manifest import MANIFEST, Manifest, read_manifest
from mutoscope.sequences.scan.scanner import Scanner
from mutoscope.sequences.scan.snapshot import SegmentSet, Snapshot
from mutoscope.sequences.segment import blocks
from mutoscope.sequences.segment.format import DATABASE, rocks_options
from mutoscope.sequences.segment.reader import Segment, are_valid, chunk_counts
from mutoscope.sequences.segment.sst import SstFiles
from mutoscope.traffic.config import parse_config

EVENTS, USERS = 1500, 5
ODD_VALUES = [None, -1, 0, 1, 2, 3, 7, 2**40, 2**63, "", "../x", "n", "empty", True, [], [0, 5], {}]


@cache
def original() -> tuple[tempfile.TemporaryDirectory, Manifest]:
    numbers, folder = np.arange(EVENTS), tempfile.TemporaryDirectory()
    events = {
        "user": numbers % USERS,
        "time": numbers * 1000,
        "word": [f"word {n % 9}" for n in numbers],
        "n": numbers**3,
        "list": [None if n % 7 == 0 else [n] * (n % 3) for n in numbers],
    }
    load_events(pa.table(events), folder.name, "t", user="user", time="time")
    return folder, read_manifest(Path(folder.name, "t"))


def fenced(content: bytes) -> np.ndarray:
    """A copy that ends where its memory does, so that a read past it is a crash."""
    size = -(-len(content) // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    whole[size - len(content) : size] = np.frombuffer(content, np.uint8)
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + size), mmap.PAGESIZE, 0):
        raise OSError("mprotect failed")
    return whole[size - len(content) : size]


def edited(parts: list[bytes], edits: bytes) -> list[np.ndarray]:
    """Each four bytes choose a part, a place in it and its new byte. Headers get half of them."""
    copies = list(map(bytearray, parts))
    for at in range(0, len(edits) - 3, 4):
        part, place = copies[edits[at] % len(parts)], int.from_bytes(edits[at + 1 : at + 3])
        part[place % len(part) if edits[at] & 128 else place % min(24, len(part))] = edits[at + 3]
    return [fenced(bytes(part)) for part in copies]


@cache
def _valid_segment() -> tuple[Segment, dict[tuple[int, int], bytes]]:
    folder, sound = original()
    segment = Segment(Path(folder.name, "t"), sound.segments[0])
    with (
        tempfile.TemporaryDirectory() as copy,
        Rdict(shutil.copytree(segment.folder / DATABASE, f"{copy}/db"), rocks_options()) as rocks,
    ):
        values = {divmod(int.from_bytes(key), 2**32): value for key, value in rocks.items()}
    return segment, values


class _Fenced:
    """A segment whose every array and value is fenced, under a real segment's own checks."""

    def __init__(self, directory_edits: bytes, chunk_edits: bytes) -> None:
        real, values = _valid_segment()
        arrays = edited(
            [each.tobytes() for each in (real.keys, real.spans, real.marks)], directory_edits
        )
        self.keys, spans, self.marks = (each.view(np.int64) for each in arrays)
        self.meta, self.spans = real.meta, spans.reshape(-1, 4)
        self._values = dict(zip(values, edited(list(values.values()), chunk_edits), strict=True))
        self._counts = chunk_counts(self.spans, self.marks, len(self.keys), real.meta.parts)
        if self._counts is None:
            raise damaged("The directory")

    def addresses(self, group: int, shape: int, chunks: np.ndarray) -> np.ndarray:
        values = [self._values[group, chunk] for chunk in chunks.tolist()]
        addresses, sizes = np.array([[v.ctypes.data for v in values], list(map(len, values))])
        if not are_valid(addresses, sizes, self._counts[chunks], shape):
            raise damaged("A chunk")
        return addresses


def _scan(segment: _Fenced) -> None:
    sound, keys = original()[1], _valid_segment()[0].keys
    for limits in (None, np.array([1, 0])):
        for after, before, last in ((-(2**62), 2**62, 2**62), (10**11, 9 * 10**11, 70)):
            asked = np.stack([keys, np.full(USERS, after), np.full(USERS, before)])
            scanner = Scanner(Snapshot(SegmentSet(sound, [segment]), limits=limits), asked)
            scanner.choose(last, {})
            for column in sound.columns:
                scanner.read(column), scanner.read_packed(column)


def chunks(data: bytes) -> None:
    blocks.decode_all(fenced(data[: len(data) // 8 * 8] + bytes(8)), np.empty(100, np.int64))
    _scan(_Fenced(b"", data[:40]))


def keys(data: bytes) -> None:
    _scan(_Fenced(data[:40], b""))


def ssts(data: bytes) -> None:
    """The edits fall on the file's end, which has its index, and which no checksum guards."""
    segment, values = _valid_segment()
    whole = (segment.folder / segment.meta.files[0]).read_bytes()
    (end,) = edited([whole[-1500:][::-1]], data[:40])
    files = SstFiles([pa.py_buffer(fenced(whole[:-1500] + end[::-1].tobytes()))])
    keys = np.array([group << 32 | chunk for group, chunk in values])
    sizes = files.sizes_of(np.zeros_like(keys), keys, segment._starts.T.ravel())
    assert all(size in (0, len(value)) for size, value in zip(sizes, values.values(), strict=True))
    if not sizes.all():
        raise damaged("The file")


def manifests(data: bytes) -> None:
    """Each three bytes choose a value in the manifest, and another for it."""
    folder, sound = original()
    content = json.loads(encode_envelope(sound))["content"]
    for at in range(0, min(len(data), 9) - 2, 3):
        slots, pending = [], [content]
        while pending:
            holder = pending.pop()
            for key in holder if isinstance(holder, dict) else range(len(holder)):
                slots.append((holder, key))
                pending += [holder[key]] if isinstance(holder[key], dict | list) else []
        holder, key = slots[int.from_bytes(data[at : at + 2]) % len(slots)]
        holder[key] = json.loads(json.dumps(ODD_VALUES[data[at + 2] % len(ODD_VALUES)]))
    with suppress(MutoscopeError):
        decode_envelope(data, Manifest, "")
    with tempfile.TemporaryDirectory() as store:
        (table := Path(store, "t")).mkdir()
        (table / (name := sound.segments[0].name)).symlink_to(Path(folder.name, "t", name))
        (table / MANIFEST).write_bytes(encode_envelope(content))
        opened = Store.open(store).table("t")
        opened.stats(), opened.scan(range(USERS), last=3).events()


def frames(data: bytes) -> None:
    """As it is, and then with its body under sound checksums."""
    with suppress(MutoscopeError):
        list(frames_in(data, 0, Path("the log")))
    list(frames_in(headed(data[HEAD.size :]), 0, Path("the log")))


def _schema() -> object:
    return original()[1].schema(Token(1, 0))


def tokens(data: bytes) -> None:
    read_token(data.decode(errors="surrogateescape"), _schema())


def configuration(data: bytes) -> None:
    parse_config(data.decode(errors="replace"), "The file")


def batches(data: bytes) -> None:
    check_events(parse_events(data), _schema())


PARSERS: dict[str, tuple[Callable[[bytes], None], bytes]] = {
    "chunks": (chunks, b""),
    "keys": (keys, b""),
    "ssts": (ssts, b""),
    "manifests": (manifests, b""),
    "frames": (frames, framed(Frame(0, 1, 0))),
    "tokens": (tokens, b"mt1" + b"0" * 30),
    "configuration": (configuration, b"threshold = 0.9\n[round_trip_ms]\neu = { us = 1 }\n"),
    "batches": (batches, b'{"events":[{"user":1,"time":"3/14/25 9:00","n":"2","list":[1e3]}]}'),
}
"""Each with an input to begin from."""
