"""Live events in memory, in a segment's own layout, so that the same kernels scan both."""

import secrets
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from mutoscope.sequences.layout.events import Events, joined
from mutoscope.sequences.layout.manifest import Manifest, Places
from mutoscope.sequences.layout.part import chunk_values, directory_of, facts_of
from mutoscope.sequences.layout.tail import Frame
from mutoscope.sequences.values import Ints, offsets_of

Words = list[tuple[str, pa.RecordBatch]]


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
        self.facts = facts_of(events, places, secrets.token_hex(8))
        self.keys, self.spans, self.marks = directory_of(events)
        values = [value for _, _, value in chunk_values(events, places)]
        self._packed = pa.py_buffer(b"".join(values))
        self._words: dict[str, list[pa.RecordBatch]] = {}
        if spilled:
            self._spill()
        starts = offsets_of(np.array(list(map(len, values))))[:-1]
        self._addresses = self._packed.address + starts.reshape(len(self.facts.groups), -1)
        self.facts.size_bytes = self._packed.size

    def addresses(self, group: int, shape: int, chunks: Ints, afresh: bool) -> Ints:
        return self._addresses[self.facts.groups.index(group), chunks]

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
