"""Follows a table's tail files, and keeps their events as a few segments in memory."""

from pathlib import Path

from mutoscope.errors import MutoscopeError
from mutoscope.sequences.layout.manifest import Manifest
from mutoscope.sequences.layout.sealed import damaged
from mutoscope.sequences.layout.tail import Frame, frames_in
from mutoscope.sequences.reading.memory import MemorySegment, contents_of

TIER_RATIO, MERGED_EVENTS = 4, 100_000  # a segment of so many is merged with no more
HELD_FILES = 3  # more pile up only while a compaction holds the fold back, and those are spilled


class Tail:
    """`damage` is why it stops at `serial`, if its files go on."""

    def __init__(self, table: Path, manifest: Manifest) -> None:
        self.damage: MutoscopeError | None = None
        self._live, self._manifest = table / manifest.live, manifest
        self._rewind()

    def _rewind(self) -> None:
        self.serial, self._number, self._offset = self._manifest.folded, self._manifest.tail, 0
        self._files: dict[int, list[MemorySegment]] = {}

    @property
    def segments(self) -> list[MemorySegment]:
        return [segment for segments in self._files.values() for segment in segments]

    @property
    def watched(self) -> tuple[str, str]:
        """The files whose change means that there is more to read."""
        return f"{self._live}/{self._number}", f"{self._live}/{self._number + 1}"

    def carry_over(self, manifest: Manifest) -> bool:
        """Lets go of what has been folded. False if the rest must be read again."""
        old, self._manifest = self._manifest, manifest
        self._files = {n: segments for n, segments in self._files.items() if n >= manifest.tail}
        is_alike = (old.live, old.stored) == (manifest.live, manifest.stored)
        return is_alike and manifest.tail <= self._number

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
        while segments and segments[-1].facts.events <= min(TIER_RATIO * count, MERGED_EVENTS):
            older = segments.pop()
            batches, words = older.batches + batches, older.pairs + words
            count += older.facts.events
        segments.append(MemorySegment(batches, words, manifest.places))
