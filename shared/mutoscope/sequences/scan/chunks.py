"""Where the chunks of several segments lie in memory.

A chunk is read in place, in its mapped SST file. That does the job of a block cache with no copy,
in pages that readers share. It is checked on its first read, and again if it has left memory.
"""

from collections.abc import Iterator

import numpy as np
from numba import carray
from numpy.typing import NDArray

from mutoscope.sequences.jit import kernel, pointer
from mutoscope.sequences.segment.page_cache import disk_reads
from mutoscope.sequences.segment.reader import Readable, Segment
from mutoscope.sequences.values import Ints, distinct

PROBES = 16  # chunks that are tried first, as each that has left memory is a wait for the disk


class Chunks:
    """`firsts` has the number of each segment's first chunk, and then the total.

    `shapes` has the number of blocks in each group's values.
    """

    def __init__(self, segments: list[Readable], firsts: Ints, shapes: dict[int, int]) -> None:
        self._segments, self._firsts, self._shapes = segments, firsts, shapes
        # Another thread's kernel may be using an address, so a chunk loses only its check.
        self._known: dict[int, tuple[Ints, NDArray[np.bool_]]] = {}
        self._columns: dict[tuple[tuple[int, int], ...], Ints] = {}
        self._is_cold = False

    def addresses(self, group: int, wanted: Ints) -> Ints:
        """The address of every chunk's value, of which at least the `wanted` are filled in.

        Those of a segment that is older than the group stay 0.
        """
        known, is_checked = self._of(group)
        before = disk_reads()
        lacking = None if self._is_cold else _unless_evicted(known, is_checked, wanted, before)
        if lacking is None:
            self.read_ahead(group, wanted, afresh=not self._is_cold)
            self._is_cold, lacking = disk_reads() > before, wanted[~is_checked[wanted]]
        elif len(lacking):
            self.read_ahead(group, lacking)
        if len(lacking):
            for segment, first, some in self._by_segment(group, lacking):
                known[some] = segment.addresses(group, self._shapes[group], some - first)
                is_checked[some] = True
        return known

    def read_ahead(self, group: int, wanted: Ints, afresh: bool = False) -> int:
        """Has the disk begin on these chunks, and returns their size in bytes."""
        _, is_checked = self._of(group)
        total_bytes = 0
        for segment, first, some in self._by_segment(group, wanted):
            if isinstance(segment, Segment):
                size_bytes, is_in_place = segment.read_ahead(group, some - first, afresh)
                is_checked[some[~is_in_place]] = False
                total_bytes += size_bytes
        return total_bytes

    def columns(self, places: tuple[tuple[int, int], ...]) -> Ints:
        """[columns, 2]: the address of each one's `addresses`, and its block in their values."""
        if (found := self._columns.get(places)) is None:
            rows = [(self._of(group)[0].ctypes.data, block) for group, block in places]
            found = self._columns[places] = np.array(rows, np.int64).reshape(-1, 2)
        return found

    def _of(self, group: int) -> tuple[Ints, NDArray[np.bool_]]:
        return self._known.get(group) or self._known.setdefault(
            group, (np.zeros(self._firsts[-1], np.int64), np.zeros(self._firsts[-1], bool))
        )

    def _by_segment(self, group: int, chunks: Ints) -> Iterator[tuple[Readable, int, Ints]]:
        chunks = distinct(chunks)
        edges = chunks.searchsorted(self._firsts).tolist()
        for i, segment in enumerate(self._segments):
            if edges[i] < edges[i + 1] and group in segment.meta.groups:
                yield segment, self._firsts[i], chunks[edges[i] : edges[i + 1]]


def _unless_evicted(
    known: Ints, is_checked: NDArray[np.bool_], wanted: Ints, before: int
) -> Ints | None:
    """The wanted chunks that are not checked, or None if another has left memory."""
    if len(wanted) > 4 * PROBES:
        _touch(known, is_checked, wanted[:: len(wanted) // PROBES].copy())
        if disk_reads() > before:
            return None
    lacking, _ = _touch(known, is_checked, wanted)
    return None if disk_reads() > before else lacking


@kernel
def _touch(known: Ints, is_checked: NDArray[np.bool_], wanted: Ints) -> tuple[Ints, int]:
    """Reads a byte of each checked chunk, and returns the others. The sum keeps the reads alive."""
    lacking, count, total = np.empty(len(wanted), np.int64), 0, 0
    for chunk in wanted:
        if is_checked[chunk]:
            total += carray(pointer(known[chunk]), 1, np.uint8)[0]
        else:
            lacking[count] = chunk
            count += 1
    return lacking[:count], total
