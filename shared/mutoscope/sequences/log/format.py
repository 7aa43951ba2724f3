"""A table's log: the stream's records that no segment holds yet, as this shard keeps them.

    TABLE/live-ID/N         frames. Only the file with the highest N grows.
    TABLE/live-ID/seen-W-N  i64: the hashes of window W's event ids, flushed from files before N
    TABLE/live-ID/synced    serial:u64 xxh3(serial):u64. The frames up to it are on the disk.
    TABLE/live-ID/order     the command that made the latest version, for a shard that lost it

    frame = size:u32 xxh32(size):u32 xxh3(body):u64 body, little-endian
    body  = MessagePack of a Frame

A frame that is cut short is the end of its file: its writer is still at it, or was killed. So
is one that fails its checksum and was never synced, as a power cut may leave any bytes there.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, compress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh32_intdigest

from mutoscope.protocol.ids import folded, user_id
from mutoscope.protocol.sequences import Column
from mutoscope.protocol.spellings import NO_TEXT
from mutoscope.protocol.stream import Batch, Command
from mutoscope.sequences.columns import (
    ARRIVAL,
    NUMBERS,
    SERIAL_STEP,
    TYPES,
    WORDS,
    Places,
    folded_name,
    recast,
    spelt,
)
from mutoscope.sequences.events import Events
from mutoscope.sequences.files import damaged
from mutoscope.sequences.manifest import Manifest
from mutoscope.sequences.segment.format import USER_WORDS, words_name
from mutoscope.sequences.sources.cells import all_missing, as_float32
from mutoscope.sequences.values import (
    MISSING,
    Values,
    float_bits,
    ints_of,
    of_streams,
    text_ids,
    user_keys,
)

HEAD = struct.Struct("<IIQ")
MARK = struct.Struct("<QQ")
LOCK, SYNCED, LAST_COMMAND = "lock", "synced", "order"
T = TypeVar("T")


class Frame(msgspec.Struct, omit_defaults=True):
    """The records after serial `after`, up to `serial`. Arrays are int64, and users are keys.

    Each column has its streams. `words` has ids and their texts, and the users' under ARRIVAL.
    """

    after: int
    serial: int
    window: int
    keys: bytes = b""
    arrivals: bytes = b""
    seen: bytes = b""
    columns: list[tuple[Column, list[bytes]]] = []
    words: dict[str, tuple[bytes, list[str]]] = {}
    command: Command | None = msgspec.field(default=None, name="order")
    cursor: bytes = b""  # how the store finds its place in the stream again

    def events(self, stored: list[Column]) -> Events:
        """Under a table's stored columns, which may have changed since the events were checked.

        A value goes into every column of its name that can hold it, as a rollback keeps the event.
        """
        keys = ints_of(self.keys)
        values: dict[str, Values] = {}
        for column, own, arrays in self._paired(stored):
            if own:
                *lengths, items = map(ints_of, arrays)
                words = self._words(own.name) if own.kind != column.kind else None
                items = recast(items, own.kind, column.kind, words)
                values[column.name] = of_streams([*lengths, items])
            else:
                values[column.name] = all_missing(len(keys), column.is_list)
        return Events(keys, values | {ARRIVAL: ints_of(self.arrivals)})

    def dictionaries(
        self, stored: list[Column], places: Places
    ) -> Iterator[tuple[str, pa.RecordBatch]]:
        if users := self._words(ARRIVAL):
            yield USER_WORDS, users
        for column, own, arrays in self._paired([c for c in stored if c.kind == "text"]):
            if own and own.kind in NUMBERS:
                words = spelt(ints_of(arrays[-1]), own.kind)
            else:
                words = self._words(own.name) if own else None
            if words:
                yield words_name(places[column.name]), words

    def _paired(self, stored: list[Column]) -> Iterator[tuple[Column, Column | None, list[bytes]]]:
        """Each stored column, with the frame's own of that name and its streams."""
        own = {(folded(c.name), c.is_list): (c, arrays) for c, arrays in self.columns}
        for column in (column for column in stored if column.kind != "empty"):
            ours, arrays = own.get((folded_name(column.name), column.is_list), (None, []))
            yield column, ours, arrays

    def _words(self, name: str) -> pa.RecordBatch | None:
        if name not in self.words:
            return None
        ids, texts = self.words[name]
        return pa.record_batch([ints_of(ids), texts], WORDS)


def framed(frame: Frame) -> bytes:
    return headed(msgspec.msgpack.encode(frame))


def headed(body: bytes) -> bytes:
    size_check = xxh32_intdigest(len(body).to_bytes(4, "little"))
    return HEAD.pack(len(body), size_check, xxh3_64_intdigest(body)) + body


def frames_in(data: bytes, after: int, path: Path) -> Iterator[tuple[Frame, int]]:
    """Each whole frame of a file's bytes, and where it ends. The first must follow `after`."""
    view, at = memoryview(data), 0
    while at + HEAD.size <= len(data):
        size, size_check, check = HEAD.unpack_from(data, at)
        has_size = xxh32_intdigest(view[at : at + 4]) == size_check
        if (end := at + HEAD.size + size) > len(data) and has_size:
            return
        if not has_size or xxh3_64_intdigest(body := view[at + HEAD.size : end]) != check:
            if (synced := read_synced(path.parent)) is not None and synced <= after:
                return
            raise damaged(path)
        try:
            frame = msgspec.msgpack.decode(body, type=Frame)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise damaged(path, error) from error
        if frame.after != after:
            raise damaged(path, f"the records after {after} are missing")
        yield frame, (at := end)
        after = frame.serial


def read_synced(live: Path) -> int | None:
    """None if it is not known."""
    with suppress(FileNotFoundError, struct.error):
        serial: int = MARK.unpack(mark := (live / SYNCED).read_bytes())[0]
        return serial if mark == _mark(serial) else None
    return None


def write_synced(live: Path, serial: int) -> None:
    """In place, and with no sync of its own, which would double the cost of a commit."""
    with os.fdopen(os.open(live / SYNCED, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(_mark(serial))


def _mark(serial: int) -> bytes:
    return MARK.pack(serial, xxh3_64_intdigest(serial.to_bytes(8, "little")))


def last_file(live: Path) -> int:
    return max((int(name) for name in os.listdir(live) if name.isdigit()), default=0)  # noqa: PTH208


def read_frames(
    live: Path, manifest: Manifest, end: int | None = None
) -> Iterator[tuple[Frame, Path, int]]:
    """Those of the files before number `end`, each with its file and where it ends in that."""
    after = manifest.flushed
    for number in range(manifest.log_number, last_file(live) + 1 if end is None else end):
        path = live / str(number)
        for frame, at in frames_in(path.read_bytes() if path.exists() else b"", after, path):
            yield frame, path, at
            after = frame.serial


class FrameBuilder:
    """Fills a frame from batches that have the same columns. `users` are every event's."""

    def __init__(self, batches: list[Batch], serials: list[int]) -> None:
        self._batches = batches
        self._serials = np.repeat(serials, [len(batch.users) for batch in batches])
        self._names = list(chain.from_iterable(batch.users for batch in batches))
        self._has_names = str in set(map(type, self._names))
        ids = list(map(user_id, self._names)) if self._has_names else self._names
        self.users = np.array(ids, np.int64)

    def ids(self, kept: NDArray[np.bool_]) -> list[str | None]:
        return _only(kept, (batch.ids for batch in self._batches))

    def fill(self, frame: Frame, kept: NDArray[np.bool_]) -> None:
        if not kept.any():
            return
        frame.keys = user_keys(users := self.users[kept]).tobytes()
        frame.arrivals = (self._serials[kept] * SERIAL_STEP).tobytes()
        if self._has_names:
            pairs = zip(users.tolist(), _only(kept, [self._names]), strict=True)
            if spelt := {user: name for user, name in pairs if isinstance(name, str)}:
                ids = np.array(list(spelt), np.int64).tobytes()
                frame.words[ARRIVAL] = ids, list(spelt.values())
        for i, column in enumerate(self._batches[0].columns):
            _add_column(frame, column, _only(kept, (batch.values[i] for batch in self._batches)))


def _only(kept: NDArray[np.bool_], lists: Iterable[list[T]]) -> list[T]:
    values = chain.from_iterable(lists)
    return list(values if kept.all() else compress(values, kept.tolist()))


def _add_column(frame: Frame, column: Column, values: list[Any]) -> None:
    """The gateway has checked the values, so each is of the column's type, or None."""
    kind = pa.int64() if column.kind == "time" else TYPES[column.kind]
    array, arrays = pa.array(values, pa.large_list(kind) if column.is_list else kind), []
    if column.is_list:
        arrays.append(array.value_lengths().fill_null(MISSING).to_numpy())
        array = array.flatten()
    if column.kind == "text":
        encoded = array.dictionary_encode()
        ids = text_ids(texts := encoded.dictionary.to_pylist())
        if NO_TEXT in texts:
            ids[texts.index(NO_TEXT)] = MISSING
            texts.remove(NO_TEXT)
        if texts:
            frame.words[column.name] = ids[ids != MISSING].tobytes(), texts
        arrays.append(np.append(ids, MISSING)[encoded.indices.fill_null(-1).to_numpy()])
    elif column.kind == "float":
        floats = float_bits(array.to_numpy(zero_copy_only=False))
        arrays.append(as_float32(floats, column.is_list) if column.is_float32 else floats)
    else:
        array = array.cast(pa.int64()) if column.kind == "boolean" else array
        arrays.append((array.fill_null(MISSING) if array.null_count else array).to_numpy())
    frame.columns.append((column, [each.tobytes() for each in arrays]))
