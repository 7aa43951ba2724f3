"""Scans a list of segments as one table."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.layout.blocks import Bytes
from mutoscope.sequences.layout.ids import (
    EARLIEST,
    LATEST,
    MISSING,
    Ints,
    Lists,
    Values,
    offsets_of,
    reusable,
)
from mutoscope.sequences.layout.manifest import ARRIVAL, ARRIVAL_GROUP, TIME_GROUP, Manifest
from mutoscope.sequences.layout.segment import CHUNK
from mutoscope.sequences.reading import gathering, selection
from mutoscope.sequences.reading.chunks import Chunks, distinct
from mutoscope.sequences.reading.segment import Segment
from mutoscope.sequences.reading.selection import HIGH, LOW, NEWEST, OLDEST, SURE

ARRIVALS = Column(ARRIVAL, "integer")
EVERYTHING = 2**62
NOTHING = np.empty(0, np.int64)
PAGE_VALUES = 4_000_000


class View:
    """`arrivals` is the range of arrival numbers to show, or None for all."""

    def __init__(
        self, manifest: Manifest, segments: list[Segment], arrivals: range | None = None
    ) -> None:
        self.manifest = manifest
        self.segments = segments
        self.arrivals = arrivals
        self.firsts = offsets_of(np.array([sum(s.facts.parts) for s in segments], np.int64))
        self.chunks = Chunks(segments, self.firsts)
        self.kinds = {c.name: c.kind for c in manifest.schema(manifest.version).columns}
        # A replaced load can lie in the midst of another segment's arrivals.
        self.is_tangled = any(a.facts.loads[-1] > b.facts.loads[0] for a, b in pairwise(segments))

    @property
    def pages(self) -> int:
        return sum(segment.facts.values for segment in self.segments) // PAGE_VALUES + 1

    def keys(self, page: int, pages: int) -> Ints:
        """The keys in one of `pages` equal ranges, ascending."""
        low, high = (MISSING + 2**64 * edge // pages for edge in (page, page + 1))
        found = (
            s.keys[s.keys.searchsorted(low) : s.keys.searchsorted(high - 1, "right")]
            for s in self.segments
        )
        return distinct(np.concatenate([NOTHING, *found]))

    def whole(self, keys: Ints) -> "Reading":
        reading = Reading(self, keys, np.full_like(keys, EARLIEST), np.full_like(keys, LATEST))
        reading.choose(EVERYTHING, {})
        return reading

    def lengths(self, keys: Ints) -> Ints:
        if self.arrivals is not None:
            return np.diff(self.whole(keys).offsets)
        bounds = self.locate(
            np.stack([keys, np.full_like(keys, EARLIEST), np.full_like(keys, LATEST)])
        )
        return (bounds[..., HIGH] - bounds[..., LOW]).sum(1)

    def locate(self, asked: Ints) -> Ints:
        bounds = np.zeros((asked.shape[1], len(self.segments), 5), np.int64)
        for i, s in enumerate(self.segments):
            selection.locate(s.keys, s.spans, s.marks, self.firsts[i] * CHUNK, asked, i, bounds)
        return bounds


class Reading:
    """One batch of scans. `choose` finds their events, and `read` then gives any column of them."""

    def __init__(
        self, view: View, keys: Ints, after: Ints, before: Ints, max_values: int = EVERYTHING
    ) -> None:
        self._view = view
        self._asked = np.stack([keys, after, before])
        self._bounds = view.locate(self._asked)
        self._room = max_values

    def stop_at(self, positions: Ints) -> None:
        """Leaves each scan only the first `positions` events of its user's whole sequence."""
        view, asked = self._view, self._asked.copy()
        asked[1:] = [[EARLIEST], [LATEST]]
        whole = view.locate(asked)
        lengths = whole[..., HIGH] - whole[..., LOW]
        earlier = lengths.cumsum(1) - lengths
        cuts = whole[..., LOW] + (positions[:, None] - earlier).clip(0, lengths)
        # That holds if each segment's events follow those of the one before. Merge the others.
        newest = np.maximum.accumulate(np.where(lengths, whole[..., NEWEST], MISSING), axis=1)
        overlaps = (lengths[:, 1:] > 0) & (whole[:, 1:, OLDEST] < newest[:, :-1])
        merged = np.flatnonzero(overlaps.any(1) | view.is_tangled | (view.arrivals is not None))
        cuts[merged] = whole[merged, :, LOW]
        for scans in _slices(merged, lengths[merged].sum(1)):
            runs = self._matching(whole, asked, scans, EVERYTHING, {})
            selection.cut_after(runs, positions, view.firsts * CHUNK, cuts)
        for edge in (LOW, SURE, HIGH):
            np.minimum(self._bounds[..., edge], cuts, out=self._bounds[..., edge])

    def choose(self, last: int, where: dict[Column, Ints]) -> None:
        scans = np.arange(len(self._bounds))
        runs = self._matching(self._bounds, self._asked, scans, last, where)
        self.offsets = offsets_of(_lengths(runs, len(scans)))
        self._reserve(self.offsets[-1])
        self._pieces = gathering.pieces_of(runs)

    def read(self, column: Column) -> Values:
        self._reserve(self.offsets[-1])
        values = self._gather(column, self._pieces)
        if not column.is_list:
            return values
        items = reusable(self._reserve(values.clip(min=0).sum()))
        gathering.gather_items(self._pieces, self._addresses(column, self._pieces), items)
        return Lists(values, self._as_kind(column, items))

    def read_packed(self, column: Column) -> Bytes | Values:
        """For the network: the values as blocks, if that is smaller."""
        if not column.is_list and column.kind == self._view.kinds[column.name] != "empty":
            pieces, block = self._pieces, self._view.manifest.places[column.name][1]
            addresses = self._addresses(column, pieces)
            size = gathering.packed_bytes(pieces, addresses, block) if addresses.all() else LATEST
            if size < 8 * self.offsets[-1]:
                self._reserve(self.offsets[-1])
                packed = reusable(size // 8).view(np.uint8)
                gathering.gather_packed(pieces, addresses, block, packed)
                return packed
        return self.read(column)

    def _matching(
        self, bounds: Ints, asked: Ints, scans: Ints, last: int, where: dict[Column, Ints]
    ) -> Ints:
        """The runs of the `last` events that pass the filters, looking ever further back."""
        arrivals = self._view.arrivals
        if not where and arrivals is None:
            return self._latest(bounds, asked, scans, last)
        found, reach = [np.empty((0, 3), np.int64)], last
        available = (bounds[..., HIGH] - bounds[..., LOW]).sum(1)
        while len(scans):
            unfinished = []
            for some in _slices(scans, np.minimum(available[scans], reach)):
                runs = self._latest(bounds, asked, some, reach)
                pieces = gathering.pieces_of(runs)
                wanted = np.ones(runs[:, 2].sum(), bool)
                for column, allowed in where.items():
                    values = self._gather(column, pieces)
                    wanted &= values == allowed if len(allowed) == 1 else np.isin(values, allowed)
                if arrivals is not None:
                    numbers = self._gather(ARRIVALS, pieces)
                    wanted &= (numbers >= arrivals.start) & (numbers < arrivals.stop)
                kept = selection.sift(runs, wanted, last)
                is_short = (_lengths(kept, len(bounds)) < last) & (
                    _lengths(runs, len(bounds)) == reach
                )
                found.append(kept[~is_short[kept[:, 0]]])
                unfinished.append(some[is_short[some]])
            scans, reach = np.concatenate(unfinished), min(4 * reach, EVERYTHING)
        return _by_scan(found)

    def _latest(self, bounds: Ints, asked: Ints, scans: Ints, last: int) -> Ints:
        view, found, reach, thorough = self._view, [], last, False
        while True:
            some = bounds[scans]
            floors, chunks = selection.plan(some, reach, thorough)
            times = view.chunks.addresses(TIME_GROUP, chunks)
            ties = view.chunks.addresses(ARRIVAL_GROUP, chunks) if view.is_tangled else NOTHING
            runs, short = selection.select(some, floors, asked.take(scans, 1), last, times, ties)
            runs[:, 0] = scans[runs[:, 0]]
            found.append(runs)
            if not short.any():
                return _by_scan(found)
            scans, reach, thorough = scans[short], min(reach * (1 + thorough) + 1, EVERYTHING), True

    def _addresses(self, column: Column, pieces: Ints) -> Ints:
        if column.kind == "empty":
            return np.zeros(len(pieces), np.int64)
        chunks, (group, _) = pieces[:, 0].copy(), self._view.manifest.places[column.name]
        return self._view.chunks.addresses(group, chunks)[chunks]

    def _gather(self, column: Column, pieces: Ints) -> Ints:
        out, (_, block) = reusable(pieces[:, 2].sum()), self._view.manifest.places[column.name]
        gathering.gather(pieces, self._addresses(column, pieces), block, out)
        return out if column.is_list else self._as_kind(column, out)

    def _as_kind(self, column: Column, values: Ints) -> Ints:
        """A version keeps its integers after a later load has widened the column to floats."""
        if column.kind == "integer" and self._view.kinds.get(column.name) == "float":
            return np.where(values == MISSING, MISSING, values.view(np.float64).astype(np.int64))
        return values

    def _reserve(self, values: int) -> int:
        self._room -= int(values)
        if self._room < 0:
            raise MutoscopeError(
                "The answer would be too large for one call to the service. Scan fewer users or "
                "columns at once, or give `last`."
            )
        return values


def _lengths(runs: Ints, scans: int) -> Ints:
    return np.bincount(runs[:, 0], runs[:, 2], scans).astype(np.int64)


def _by_scan(found: list[Ints]) -> Ints:
    if len(found) == 1:
        return found[0]
    runs = np.concatenate(found)
    return runs[runs[:, 0].argsort(kind="stable")]


def _slices(scans: Ints, events: Ints) -> Iterator[Ints]:
    """Cuts scans into groups of about a page of events, which bounds the memory for sifting."""
    if len(scans):
        yield from np.split(scans, np.flatnonzero(np.diff(events.cumsum() // PAGE_VALUES)) + 1)
