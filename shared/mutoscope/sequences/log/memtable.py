"""The log's events in memory, as a few segments, so that the same kernels scan memory and disk."""

import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.columns import Places
from mutoscope.sequences.events import Events, joined
from mutoscope.sequences.files import damaged
from mutoscope.sequences.log.format import Frame, frames_in
from mutoscope.sequences.manifest import Manifest
from mutoscope.sequences.segment.format import chunk_values, directory_of, meta_of
from mutoscope.sequences.values import LATEST, Ints, offsets_of

Words = list[tuple[str, pa.RecordBatch]]
TIER_RATIO, MERGED_EVENTS = 4, 100_000  # a segment of so many is merged with no more
HELD_FILES = 3  # more pile up only while a compaction holds the flush back, and those are spilled


def contents_of(frames: Iterable[Frame], manifest: Manifest) -> tuple[list[Events], Words]:
    filled = [frame for frame in frames if frame.keys]
    stored = manifest.stored
    words = [pair for frame in filled for pair in frame.dictionaries(stored, manifest.places)]
    return [frame.events(stored) for frame in filled], words


class MemorySegment:
    """`batches` are in order of arrival. `words` may have repeats, in any order.

    One that is `spilled` lies in a temporary file, and keeps no `batches` to be merged with others.
    """

    def __init__(
        self, batches: list[Events], words: Words, places: Places, spilled: bool = False
    ) -> None:
        events = joined(batches).sorted()
        self.batches, self.pairs = [events], words
        self.meta = meta_of(events, places, secrets.token_hex(8))
        self.keys, self.spans, self.marks = directory_of(events)
        values = [value for _, _, value in chunk_values(events, places)]
        self._packed = pa.py_buffer(b"".join(values))
        self._words: dict[str, list[pa.RecordBatch]] = {}
        if spilled:
            self._spill()
        starts = offsets_of(np.array(list(map(len, values))))[:-1]
        self._addresses = self._packed.address + starts.reshape(len(self.meta.groups), -1)
        self.meta.size_bytes = self._packed.size

    def addresses(self, group: int, shape: int, chunks: Ints) -> Ints:
        return self._addresses[self.meta.groups.index(group), chunks]

    def words(self, name: str) -> list[pa.RecordBatch]:
        if name not in self._words:
            own = [pairs for file, pairs in self.pairs if file == name]
            self._words[name] = [pa.concat_batches(own).sort_by("id")] if own else []
        return self._words[name]

    def _spill(self) -> None:
        worded = {name: self.words(name)[0] for name, _ in self.pairs}
        directory = self.keys, self.spans, self.marks
        serialised = [batch.serialize() for batch in worded.values()]
        self._packed, *buffers = _mapped([self._packed, *directory, *serialised])
        self.keys, self.spans, self.marks = (
            np.frombuffer(buffer, np.int64).reshape(array.shape)
            for array, buffer in zip(directory, buffers, strict=False)
        )
        for (name, batch), buffer in zip(worded.items(), buffers[len(directory) :], strict=True):
            self._words[name] = [pa.ipc.read_record_batch(buffer, batch.schema)]
        self.batches, self.pairs = [], []


def _mapped(contents: list[Any]) -> list[pa.Buffer]:
    """The same bytes, in pages that the kernel may evict. Each has a multiple of 8."""
    with tempfile.NamedTemporaryFile(prefix="mutoscope-") as file:
        sizes = [file.write(content) for content in contents]
        file.flush()
        with pa.memory_map(file.name) as mapped:
            return [mapped.read_buffer(size) for size in sizes]


class Memtable:
    """`damage` is why it stops at `serial`, if its files go on."""

    def __init__(self, table: Path, manifest: Manifest) -> None:
        self.damage: MutoscopeError | None = None
        self._live, self._manifest = table / manifest.live, manifest
        self._rewind()

    def _rewind(self) -> None:
        self.serial, self._number, self._offset = (
            self._manifest.flushed,
            self._manifest.log_number,
            0,
        )
        self._files: dict[int, list[MemorySegment]] = {}
        self._changes: list[int] = []
        self._last_of_format_2 = 0

    @property
    def pending(self) -> int:
        """The serial of the first command that has yet to make its version."""
        return next((serial for serial in self._changes if serial > self._manifest.flushed), LATEST)

    @property
    def baseline(self) -> Token:
        serial = max(self._manifest.flushed, self._last_of_format_2)
        return self._manifest.baseline or Token(self._manifest.version, serial)

    @property
    def segments(self) -> list[MemorySegment]:
        return [segment for segments in self._files.values() for segment in segments]

    @property
    def watched(self) -> tuple[str, str]:
        """The files whose change means that there is more to read."""
        return f"{self._live}/{self._number}", f"{self._live}/{self._number + 1}"

    def carry_over(self, manifest: Manifest) -> bool:
        """Lets go of what has been flushed. False if the rest must be read again."""
        old, self._manifest = self._manifest, manifest
        self._files = {
            n: segments for n, segments in self._files.items() if n >= manifest.log_number
        }
        is_alike = (old.live, old.stored) == (manifest.live, manifest.stored)
        return is_alike and manifest.log_number <= self._number

    def read_on(self) -> None:
        if self.damage:  # its writer may have cut it back, and filled it again
            self._rewind()
        while True:
            path, following = map(Path, self.watched)
            is_closed = following.exists()  # asked first, so that nothing can follow what is read
            self._add(self._frames(path))
            if self.damage or not is_closed:
                return
            if len(self._files) > HELD_FILES and (held := self._files.get(self._number)):
                batches = [batch for segment in held for batch in segment.batches]
                words = [pair for segment in held for pair in segment.pairs]
                places = self._manifest.places
                self._files[self._number] = [MemorySegment(batches, words, places, spilled=True)]
            self._number, self._offset = self._number + 1, 0

    def _frames(self, path: Path) -> list[Frame]:
        frames, start, self.damage = [], self._offset, None
        try:
            with path.open("rb") as file:
                file.seek(start)
                for frame, end in frames_in(file.read(), self.serial, path):
                    frames.append(frame)
                    self.serial, self._offset = frame.serial, start + end
                    if frame.command and frame.command.change:
                        self._changes.append(frame.serial)
                    if not frame.cursor:
                        self._last_of_format_2 = frame.serial
        except FileNotFoundError:
            self.damage = damaged(path, "it is missing") if self._number else None
        except MutoscopeError as error:
            self.damage = error
        return frames

    def _add(self, frames: list[Frame]) -> None:
        batches, words = contents_of(frames, manifest := self._manifest)
        if not batches:
            return
        segments = self._files.setdefault(self._number, [])
        count = sum(len(batch.keys) for batch in batches)
        while segments and segments[-1].meta.events <= min(TIER_RATIO * count, MERGED_EVENTS):
            older = segments.pop()
            batches, words = older.batches + batches, older.pairs + words
            count += older.meta.events
        segments.append(MemorySegment(batches, words, manifest.places))
