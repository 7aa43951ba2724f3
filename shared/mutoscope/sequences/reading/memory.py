"""Live events in memory, in a segment's own layout, so that the same kernels scan both."""

import secrets

import numpy as np
import pyarrow as pa

from mutoscope.sequences.layout.events import Events, joined
from mutoscope.sequences.layout.ids import Ints, offsets_of
from mutoscope.sequences.layout.manifest import Places
from mutoscope.sequences.layout.part import chunk_values, directory_of, facts_of

Words = list[tuple[str, pa.RecordBatch]]


class MemorySegment:
    """`batches` are in order of arrival. `words` may have repeats, in any order."""

    def __init__(self, batches: list[Events], words: Words, places: Places) -> None:
        self.events = events = joined(batches).sorted()
        self.pairs = words
        self.facts = facts_of(events, places, secrets.token_hex(8))
        self.keys, self.spans, self.marks = directory_of(events)
        values = [value for _, _, value in chunk_values(events, places)]
        self._packed = pa.py_buffer(b"".join(values))
        starts = offsets_of(np.array(list(map(len, values))))[:-1]
        self._addresses = self._packed.address + starts.reshape(len(self.facts.groups), -1)
        self._words: dict[str, list[pa.RecordBatch]] = {}
        self.facts.size_bytes = self._packed.size

    def addresses(self, group: int, shape: int, chunks: Ints, afresh: bool) -> Ints:
        return self._addresses[self.facts.groups.index(group), chunks]

    def words(self, name: str) -> list[pa.RecordBatch]:
        if name not in self._words:
            own = [pairs for file, pairs in self.pairs if file == name]
            self._words[name] = [pa.concat_batches(own).sort_by("id")] if own else []
        return self._words[name]
