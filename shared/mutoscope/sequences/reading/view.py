"""A list of segments as one table, and what a reader may see of it."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mutoscope.protocol.sequences import Column
from mutoscope.sequences.layout.columns import ARRIVAL_GROUP, ORIGIN
from mutoscope.sequences.layout.manifest import SERIAL_STEP, Manifest
from mutoscope.sequences.layout.segment import CHUNK
from mutoscope.sequences.reading import selection
from mutoscope.sequences.reading.chunks import Chunks
from mutoscope.sequences.reading.segment import Readable
from mutoscope.sequences.reading.soundness import LIST_BLOCKS
from mutoscope.sequences.values import (
    EARLIEST,
    LATEST,
    MISSING,
    NOTHING,
    Ints,
    among,
    distinct,
    offsets_of,
)

PAGE_VALUES = 4_000_000


class View:
    def __init__(self, manifest: Manifest, segments: Sequence[Readable]) -> None:
        ordered = sorted(segments, key=lambda segment: segment.facts.arrivals)
        self.is_tangled = any(
            a.facts.arrivals[1] >= b.facts.arrivals[0] for a, b in pairwise(ordered)
        )
        if self.is_tangled:  # of two events that arrived together, a trim drops the earlier
            ordered.sort(key=lambda segment: segment.facts.until or LATEST)
        self.manifest = manifest
        self.segments = ordered
        self.firsts = offsets_of(np.array([sum(s.facts.parts) for s in ordered], np.int64))
        shapes = {group: block + 1 for group, block in sorted(manifest.places.values())}
        stored = manifest.stored
        shapes |= {manifest.places[c.name][0]: LIST_BLOCKS for c in stored if c.is_list}
        self.chunks = Chunks(ordered, self.firsts, shapes)
        self._directory = np.array(
            [
                [
                    s.keys.ctypes.data,
                    s.spans.ctypes.data,
                    len(s.keys),
                    s.marks.ctypes.data,
                    len(s.marks),
                    first * CHUNK,
                ]
                for s, first in zip(ordered, self.firsts.tolist(), strict=False)
            ],
            np.int64,
        ).reshape(-1, 6)
        self.kinds = {column.name: column.kind for column in stored}
        self.gapless = set(self.kinds).intersection(*(s.facts.gapless for s in ordered))
        self.has_revived = any(segment.facts.revived for segment in ordered)
        # Only a drop parts the events of one load, and it always leaves a segment with an `until`.
        has_dropped = any(segment.facts.until for segment in ordered)
        self._has_parted_loads = self.is_tangled and has_dropped and ORIGIN in manifest.places

    @property
    def pages(self) -> int:
        return sum(segment.facts.values for segment in self.segments) // PAGE_VALUES + 1

    @cached_property
    def untils(self) -> Ints:
        return np.array([segment.facts.until or LATEST for segment in self.segments], np.int64)

    @cached_property
    def version_ends(self) -> Ints:
        """By version: the last arrival before the next version's."""
        starts = [v.serial * SERIAL_STEP + n for n, v in enumerate(self.manifest.versions, 1)]
        return np.array([*starts, LATEST]) - 1

    def plain_places(self, columns: Sequence[Column]) -> list[tuple[int, int]] | None:
        """Where these columns lie, unless one is a list or is stored as another type."""
        if all(not c.is_list and self.kinds.get(c.name) == c.kind != "empty" for c in columns):
            return [self.manifest.places[column.name] for column in columns]
        return None

    def ties(self, chunks: Ints) -> tuple[Ints, Ints]:
        """The addresses of the arrivals and of the origins, if they can decide a tie of times."""
        if not self.is_tangled:
            return NOTHING, NOTHING
        arrivals = self.chunks.addresses(ARRIVAL_GROUP, chunks)
        if not self._has_parted_loads:
            return arrivals, NOTHING
        return arrivals, self.chunks.addresses(self.manifest.places[ORIGIN][0], chunks)

    def locate(self, asked: Ints) -> Ints:
        return selection.locate(self._directory, asked)


class Sight(NamedTuple):
    """`hidden` are ascending keys. `limits` are a version and a serial, or a pair for each scan.

    Without limits, every event of the view is seen.
    """

    view: View
    hidden: Ints = NOTHING
    limits: Ints | None = None

    def keys(self, page: int, pages: int) -> Ints:
        """The keys in one of `pages` equal ranges, ascending."""
        low, high = (MISSING + 2**64 * edge // pages for edge in (page, page + 1))
        found = (
            s.keys[s.keys.searchsorted(low) : s.keys.searchsorted(high - 1, "right")]
            for s in self.view.segments
        )
        keys = distinct(np.concatenate([NOTHING, *found]))
        return keys[~among(keys, self.hidden)]

    def locate(self, asked: Ints) -> Ints:
        bounds = self.view.locate(asked)
        if len(self.hidden):
            bounds[among(asked[0], self.hidden)] = 0
        if self.limits is not None and self.limits.ndim > 1:
            bounds[self.limits[:, :1] >= self.view.untils] = 0
        return bounds


def all_times(keys: Ints) -> Ints:
    return np.stack([keys, np.full_like(keys, EARLIEST), np.full_like(keys, LATEST)])
