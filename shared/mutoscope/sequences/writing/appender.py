"""Writes a stream's records into one shard's tail. A folder has one such writer at a time."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from mutoscope.errors import Damaged
from mutoscope.protocol.sequences import Column
from mutoscope.protocol.stream import Batch, Entry, Note, Order, Salvaged
from mutoscope.replication.cursor import Cursor
from mutoscope.sequences.layout.manifest import (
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
from mutoscope.sequences.values import Ints, among, ints_of, shards_of, user_keys
from mutoscope.sequences.writing.batches import Arrived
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
        events = Arrived(batches, [entry.serial for entry in entries])
        kept = self._are_own(events.users)
        is_new, seen = self._repeats.admit(frame.window, events.users[kept], events.ids(kept))
        kept[kept], frame.seen = is_new, seen.tobytes()
        events.fill(frame, kept)

    def _add_salvaged(self, frame: Frame, salvaged: Salvaged) -> None:
        hashes = ints_of(salvaged.seen)
        frame.seen = hashes[self._repeats.add_new(frame.window, hashes)].tobytes()
        if batch := salvaged.events:
            events, draft = Arrived([batch], [frame.serial]), Frame(0, 0, 0)
            events.fill(draft, kept := self._are_own(events.users))
            if kept.any() and (state := self._watch.state()):
                kept[kept] = are_surplus(draft, state)
                events.fill(frame, kept)

    def _are_own(self, users: Ints) -> NDArray[np.bool_]:
        """Whether each is of this shard, and not forgotten."""
        keys, (shard, shards) = user_keys(users), self._shard
        return (shards_of(keys, shards) == shard) & ~among(keys, self._hidden)


def read_cursor(stored: bytes, identity: str, serial: int) -> Cursor:
    """A table that was restored, or written in format 2, knows only its serial."""
    cursor = msgspec.msgpack.decode(stored, type=Cursor) if stored else None
    if cursor and (cursor.identity, cursor.serial) == (identity, serial):
        return cursor
    return Cursor(identity, serial, serial, serial)
