"""Writes a stream's records into one shard's tail. A folder has one such writer at a time."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, compress, groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mutoscope.errors import Damaged
from mutoscope.protocol.ids import user_id
from mutoscope.protocol.sequences import Column
from mutoscope.protocol.stream import Batch, Entry, Note, Order, Salvaged
from mutoscope.replication.cursor import Cursor
from mutoscope.sequences.files.clock import Clock
from mutoscope.sequences.files.values import Field
from mutoscope.sequences.layout.arrow import arrow_type
from mutoscope.sequences.layout.ids import Ints, among, ints_of, shards_of, streams, user_keys
from mutoscope.sequences.layout.manifest import (
    ARRIVAL,
    SERIAL_STEP,
    Change,
    Manifest,
    read_manifest,
)
from mutoscope.sequences.layout.notes import add_note, hidden_keys, read_notes
from mutoscope.sequences.layout.sealed import locked, make_durable
from mutoscope.sequences.layout.tail import (
    LOCK,
    SYNCED,
    Frame,
    framed,
    last_file,
    read_frames,
    read_synced,
    write_synced,
)
from mutoscope.sequences.reading.state import Watch
from mutoscope.sequences.writing.repeats import WINDOW_S, Repeats
from mutoscope.sequences.writing.salvage import are_surplus

FILE_BYTES = 32_000_000  # a reader holds a file in memory whole
VALUES_AN_EVENT = 8  # a wider event counts as several


class _Kind(NamedTuple):
    """Batches of one kind can share a frame. Any other record is a kind of its own."""

    window: int
    columns: list[Column] | int


class Appender:
    """Up to its `cursor`, the tail is synced. After an error, it must be made anew.

    If the tail has `damage`, the cursor stops before that, and nothing may be appended.
    """

    def __init__(self, table: Path) -> None:
        self._table, self._watch = table, Watch(table)
        self.damage: Exception | None = None
        self._has_cut = False
        while not self._open():
            pass
        self._hidden = hidden_keys(read_notes(table))

    @property
    def damaged_to(self) -> int | None:
        """The serial up to which a stream must reach to mend the damage."""
        return max(read_synced(self.live) or 0, self.cursor.serial + 1) if self.damage else None

    def size(self, manifest: Manifest) -> tuple[int, int]:
        """The events and the bytes that wait to be folded."""
        for number in [number for number in self._ends if number < manifest.tail]:
            del self._ends[number], self._events[number]
        return self._events.total(), sum(self._ends.values())

    def seen(self) -> list[Ints]:
        """The hashes of recent event ids."""
        return self._repeats.hashes()

    def append(self, entries: list[Entry], cursor: Cursor | None = None) -> None:
        """Returns once they are on the disk. `cursor` is ours, after it has joined their stream."""
        assert not self.damage
        if not self._has_cut:
            self.cut()
        with locked(self.live / LOCK):
            number = self._open_file()
            with (self.live / str(number)).open("ab") as file:
                self._write(file, number, entries, cursor or self.cursor)

    def cut(self) -> None:
        """Removes whatever follows the last whole frame."""
        self.live.mkdir(exist_ok=True)
        with locked(self.live / LOCK):
            for number in range(self._first_file, last_file(self.live) + 1):
                with suppress(FileNotFoundError):  # it was folded
                    os.truncate(path := self.live / str(number), self._ends.get(number, 0))
                    make_durable(path)
            (self.live / str(last_file(self.live))).touch()
        write_synced(self.live, self.cursor.serial)
        make_durable(self.live / SYNCED, self.live, self._table)
        self.damage, self._has_cut = None, True

    def _open(self) -> bool:
        """False if a fold came in between."""
        manifest = read_manifest(self._table)
        assert manifest
        self.live, self._shard = self._table / manifest.live, manifest.shard
        self.ordered, self._first_file = manifest.ordered, manifest.tail
        self.damage = None
        self.unstaged: list[int] = []
        self._ends: dict[int, int] = {}
        self._events: Counter[int] = Counter()
        self._repeats = Repeats(self.live, manifest.tail)
        serial, stored = manifest.folded, manifest.cursor
        try:
            for frame, path, end in read_frames(self.live, manifest) if self.live.exists() else ():
                self._count(frame, int(path.name), end)
                self._repeats.add(frame.window, ints_of(frame.seen))
                serial, stored = frame.serial, frame.cursor
            # A writer that was killed may have left frames that it had yet to sync.
            make_durable(*(self.live / str(number) for number in self._ends))
        except (Damaged, FileNotFoundError) as error:
            self.damage = error
        self.cursor = read_cursor(stored, manifest.identity, serial)
        return manifest == read_manifest(self._table)

    def _open_file(self) -> int:
        number = last_file(self.live)
        if self._ends.get(number, 0) >= FILE_BYTES:
            (self.live / str(number := number + 1)).touch()
            make_durable(self.live)
        return number

    def _write(self, file: BinaryIO, number: int, entries: list[Entry], cursor: Cursor) -> None:
        start = file.tell()
        for frame in self._frames(entries, cursor):
            file.write(framed(frame))
            file.flush()  # the next frame may have to read this one
            self._count(frame, number, file.tell())
        try:
            os.fsync(file.fileno())
        except OSError:
            # Linux then takes the pages for written, and a second sync would succeed.
            file.truncate(start)
            raise
        write_synced(self.live, self.cursor.serial)

    def _count(self, frame: Frame, number: int, end: int) -> None:
        values = sum(len(stream) for _, streams in frame.columns for stream in streams) // 8
        self._events[number] += max(len(frame.keys) // 8, values // VALUES_AN_EVENT)
        self._ends[number] = end
        if frame.order:
            self.ordered = frame.serial
            self.unstaged += [] if self._has_files(frame.order) else [frame.serial]

    def _has_files(self, order: Order) -> bool:
        change = msgspec.msgpack.decode(order.change, type=Change) if order.change else None
        if not (change and change.segments and (segment := change.segments[self._shard[0]])):
            return True
        return (self._table / change.staged / segment.name).is_dir()

    def _frames(self, entries: list[Entry], cursor: Cursor) -> Iterator[Frame]:
        for kind, alike in groupby(entries, self._kind):
            group = list(alike)
            frame = Frame(cursor.serial, group[-1].serial, kind.window)
            match group[0].record:
                case Batch():
                    self._add_batches(frame, group)
                case Salvaged() as salvaged:
                    self._add_salvaged(frame, salvaged)
                case Note() as note:
                    add_note(self._table, note)
                    self._hidden = hidden_keys(read_notes(self._table))
                case Order() as order:
                    frame.order = msgspec.structs.replace(order, receipt=None)
            for entry in group:
                self.cursor = cursor = cursor.past(entry)
            frame.cursor = msgspec.msgpack.encode(cursor)
            yield frame

    def _kind(self, entry: Entry) -> _Kind:
        window = max(entry.at_ns // (WINDOW_S * 10**9), self._repeats.window)
        return _Kind(
            window, entry.record.columns if isinstance(entry.record, Batch) else entry.serial
        )

    def _add_batches(self, frame: Frame, entries: list[Entry]) -> None:
        batches = [entry.record for entry in entries if isinstance(entry.record, Batch)]
        users, kept = self._own(batches)
        ids = list(compress(chain.from_iterable(batch.ids for batch in batches), kept.tolist()))
        is_new, seen = self._repeats.admit(frame.window, users[kept], ids)
        kept[np.flatnonzero(kept)[~is_new]] = False
        serials = np.repeat([entry.serial for entry in entries], [len(b.users) for b in batches])
        frame.seen = seen.tobytes()
        _fill(frame, batches, users, serials, kept)

    def _add_salvaged(self, frame: Frame, salvaged: Salvaged) -> None:
        frame.seen = salvaged.seen
        self._repeats.add(frame.window, ints_of(salvaged.seen))
        if batch := salvaged.events:
            users, kept = self._own([batch])
            serials, draft = np.full(len(users), frame.serial), Frame(0, 0, 0)
            _fill(draft, [batch], users, serials, kept)
            if kept.any() and (state := self._watch.state()):
                kept[kept] = are_surplus(draft, state)
                _fill(frame, [batch], users, serials, kept)

    def _own(self, batches: list[Batch]) -> tuple[Ints, NDArray[np.bool_]]:
        """Each event's user, and whether that user is of this shard and not forgotten."""
        names = chain.from_iterable(batch.users for batch in batches)
        users = np.array([n if isinstance(n, int) else user_id(n) for n in names], np.int64)
        keys, (shard, shards) = user_keys(users), self._shard
        return users, (shards_of(keys, shards) == shard) & ~among(keys, self._hidden)


def read_cursor(stored: bytes, identity: str, serial: int) -> Cursor:
    """A table that was restored, or written in format 2, knows only its serial."""
    cursor = msgspec.msgpack.decode(stored, type=Cursor) if stored else None
    if cursor and (cursor.identity, cursor.serial) == (identity, serial):
        return cursor
    return Cursor(identity, serial, serial, serial)


def _fill(
    frame: Frame, batches: list[Batch], users: Ints, serials: Ints, kept: NDArray[np.bool_]
) -> None:
    if not kept.any():
        return
    frame.keys, mask = user_keys(users[kept]).tobytes(), kept.tolist()
    frame.arrivals = (serials[kept] * SERIAL_STEP).tobytes()
    names = chain.from_iterable(batch.users for batch in batches)
    pairs = compress(zip(users.tolist(), names, strict=True), mask)
    if spelt := {user: name for user, name in pairs if isinstance(name, str)}:
        frame.words[ARRIVAL] = np.array(list(spelt), np.int64).tobytes(), list(spelt.values())
    for i, column in enumerate(batches[0].columns):
        values = compress(chain.from_iterable(batch.values[i] for batch in batches), mask)
        _add_column(frame, column, list(values))


def _add_column(frame: Frame, column: Column, values: list[Any]) -> None:
    stored, _, words = Field(Clock(None), set()).convert(
        pa.array(values, arrow_type(column)), column
    )
    frame.columns.append((column, [stream.tobytes() for stream in streams(stored)]))
    if words:
        frame.words[column.name] = words["id"].to_numpy().tobytes(), words["text"].to_pylist()
