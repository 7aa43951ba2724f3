"""Writes a stream's records into one shard's tail. A folder has one such writer at a time."""

import os
from contextlib import suppress
from itertools import chain, compress, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mutoscope.errors import Damaged
from mutoscope.protocol.ids import user_id
from mutoscope.protocol.sequences import Column
from mutoscope.protocol.stream import Batch, Entry, Note, Order
from mutoscope.sequences.files.clock import Clock
from mutoscope.sequences.files.values import Field
from mutoscope.sequences.layout.arrow import arrow_type
from mutoscope.sequences.layout.ids import among, ints_of, shards_of, streams, user_keys
from mutoscope.sequences.layout.manifest import ARRIVAL, SERIAL_STEP, read_manifest
from mutoscope.sequences.layout.notes import add_note, hidden_keys, read_notes
from mutoscope.sequences.layout.sealed import locked, make_durable
from mutoscope.sequences.layout.tail import LOCK, Frame, framed, last_file, read_frames
from mutoscope.sequences.writing.repeats import WINDOW_S, Repeats


class _Kind(NamedTuple):
    """Batches of one kind can share a frame. Any other record is a kind of its own."""

    window: int
    columns: list[Column] | int


class Appender:
    """Once it is not sound, it must be made anew.

    A damaged tail is cut back if the stream, which begins at `replayable`, can fill it again.
    """

    def __init__(self, table: Path, replayable: int = 0) -> None:
        self._table = table
        self.serial = self.ordered = 0
        while not self._open(replayable):
            pass
        self.durable, self.is_sound = 0, True
        self.hidden = hidden_keys(read_notes(table))

    def append(self, entries: list[Entry]) -> None:
        frames, self.is_sound = [], False
        for kind, alike in groupby(entries, self._kind):
            group = list(alike)
            frame = Frame(self.serial, group[-1].serial, kind.window)
            match group[0].record:
                case Batch():
                    self._fill(frame, group)
                case Note() as note:
                    add_note(self._table, note)
                    self.hidden = hidden_keys(read_notes(self._table))
                case Order() as order:
                    frame.order, self.ordered = order, frame.serial
            frames.append(framed(frame))
            self.serial = frame.serial
        with locked(self.live / LOCK), (self.live / str(last_file(self.live))).open("ab") as file:
            file.writelines(frames)
        self.is_sound = True

    def sync(self) -> None:
        if self.durable != (serial := self.serial):
            for path in self.live.glob("[0-9]*"):
                with suppress(FileNotFoundError):  # it was folded, and so is durable
                    make_durable(path)
            make_durable(self.live, self._table)
            self.durable = serial

    def _open(self, replayable: int) -> bool:
        """False if a fold came in between."""
        manifest = read_manifest(self._table)
        assert manifest
        self.live, self._shard = self._table / manifest.live, manifest.shard
        self.serial, self.ordered = manifest.folded, manifest.ordered
        self.live.mkdir(exist_ok=True)
        with locked(self.live / LOCK):
            frames, whole = [], {}
            try:
                for frame, path, end in read_frames(self.live, manifest):
                    whole[path] = end
                    frames.append((frame.window, ints_of(frame.seen)))
                    self.serial = frame.serial
                    self.ordered = frame.serial if frame.order else self.ordered
                damage = None
            except (Damaged, FileNotFoundError) as error:
                damage = error
            if manifest != read_manifest(self._table):
                return False
            if damage and not 0 < replayable <= self.serial + 1:
                raise damage
            for number in range(manifest.tail, last_file(self.live) + 1):
                (path := self.live / str(number)).touch()
                os.truncate(path, whole.get(path, 0))
            self._repeats = Repeats(self.live, manifest.tail)
        for window, hashes in frames:
            self._repeats.add(window, hashes)
        return True

    def _kind(self, entry: Entry) -> _Kind:
        window = max(int(entry.at_s // WINDOW_S), self._repeats.window)
        return _Kind(
            window, entry.record.columns if isinstance(entry.record, Batch) else entry.serial
        )

    def _fill(self, frame: Frame, entries: list[Entry]) -> None:
        batches = [entry.record for entry in entries if isinstance(entry.record, Batch)]
        names = list(chain.from_iterable(batch.users for batch in batches))
        users = np.array([n if isinstance(n, int) else user_id(n) for n in names], np.int64)
        keys, (shard, shards) = user_keys(users), self._shard
        kept = (shards_of(keys, shards) == shard) & ~among(keys, self.hidden)
        ids = list(compress(chain.from_iterable(batch.ids for batch in batches), kept.tolist()))
        is_new, seen = self._repeats.admit(frame.window, users[kept], ids)
        kept[np.flatnonzero(kept)[~is_new]] = False
        if not kept.any():
            return
        serials = np.repeat([entry.serial for entry in entries], [len(b.users) for b in batches])
        frame.keys, frame.seen = keys[kept].tobytes(), seen.tobytes()
        frame.arrivals, mask = (serials[kept] * SERIAL_STEP).tobytes(), kept.tolist()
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
