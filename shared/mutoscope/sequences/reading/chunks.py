"""Where a view's chunks lie in memory.

RocksDB fetches and checks a chunk on its first read. Later reads find it in place, in the mapped
SST file. That does the job of a block cache with no copy, in pages that all readers share.
"""

from resource import RUSAGE_SELF, getrusage

import numpy as np
from numba import carray

from mutoscope.sequences.layout.blocks import kernel, pointer
from mutoscope.sequences.reading.segment import Readable
from mutoscope.sequences.values import Ints, distinct


class Chunks:
    """`firsts` has the number of each segment's first chunk, and then the total.

    `shapes` has the number of blocks in each group's values.
    """

    def __init__(self, segments: list[Readable], firsts: Ints, shapes: dict[int, int]) -> None:
        self._shapes = shapes
        self._segments = segments
        self._firsts = firsts
        self._known: dict[int, Ints] = {}

    def addresses(self, group: int, wanted: Ints) -> Ints:
        """The address of every chunk's value, of which at least the `wanted` are filled in.

        Those of a segment that is older than the group stay 0.
        """
        if (known := self._known.get(group)) is None:
            known = self._known[group] = np.zeros(self._firsts[-1], np.int64)
        faults = getrusage(RUSAGE_SELF).ru_majflt
        lacking, _ = _touch(known, wanted)
        if getrusage(RUSAGE_SELF).ru_majflt == faults:
            return self._fetch(group, lacking, known, afresh=False)
        # Once chunks have left memory, RocksDB reads them in parallel, and checks them again.
        known = self._known[group] = np.zeros(self._firsts[-1], np.int64)
        return self._fetch(group, wanted, known, afresh=True)

    def _fetch(self, group: int, chunks: Ints, known: Ints, afresh: bool) -> Ints:
        if len(chunks):
            chunks, shape = distinct(chunks), self._shapes[group]
            edges = chunks.searchsorted(self._firsts).tolist()
            for i, segment in enumerate(self._segments):
                some = chunks[edges[i] : edges[i + 1]]
                if len(some) and group in segment.facts.groups:
                    known[some] = segment.addresses(group, shape, some - self._firsts[i], afresh)
        return known


@kernel
def _touch(known: Ints, wanted: Ints) -> tuple[Ints, int]:
    """Reads a byte of each known chunk, and returns the others. The sum keeps the reads alive."""
    lacking, count, total = np.empty(len(wanted), np.int64), 0, 0
    for chunk in wanted:
        if known[chunk]:
            total += carray(pointer(known[chunk]), 1, np.uint8)[0]
        else:
            lacking[count] = chunk
            count += 1
    return lacking[:count], total
