"""The chunks that one call has fetched. None is fetched twice, however many scans want it."""

import numpy as np

from mutoscope.sequences.layout.ids import Ints
from mutoscope.sequences.reading.segment import Segment

DATA_OFFSET = bytes.__basicsize__ - 1  # from a bytes object's address to its first byte


class Chunks:
    """`firsts` has the number of each segment's first chunk, and then the total."""

    def __init__(self, segments: list[Segment], firsts: Ints) -> None:
        self.fetched: list[bytes] = []
        self._segments = segments
        self._firsts = firsts
        self._held: dict[int, tuple[Ints, Ints]] = {}

    def addresses(self, group: int, chunks: Ints) -> Ints:
        """Where each chunk's value lies, for as long as this object lives. 0 if it has none."""
        if not len(chunks):
            return chunks[:0].copy()
        if group not in self._held:
            wanted = distinct(chunks)
            self._held[group] = wanted, self._fetch(group, wanted)
        held, addresses = self._held[group]
        slots = held.searchsorted(chunks)
        lacking = held.take(slots, mode="clip") != chunks
        if lacking.any():
            wanted = distinct(chunks[lacking])
            at = held.searchsorted(wanted)
            addresses = np.insert(addresses, at, self._fetch(group, wanted))
            self._held[group] = (held := np.insert(held, at, wanted)), addresses
            slots = held.searchsorted(chunks)
        return addresses[slots]

    def _fetch(self, group: int, chunks: Ints) -> Ints:
        addresses = np.zeros(len(chunks), np.int64)
        edges = chunks.searchsorted(self._firsts).tolist()
        for i, segment in enumerate(self._segments):
            start, end = edges[i : i + 2]
            if start < end and group in segment.facts.groups:
                values = segment.fetch(group, chunks[start:end] - self._firsts[i])
                self.fetched += values
                addresses[start:end] = np.fromiter(map(id, values), np.int64) + DATA_OFFSET
        return addresses


def distinct(values: Ints) -> Ints:
    """As np.unique, which hashes and is several times slower for integers."""
    ascending = np.sort(values)
    return np.append(ascending[:1], ascending[1:][ascending[1:] != ascending[:-1]])
