"""Runs any batch of scans over a snapshot: with filters, positions, tokens or lists."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Column, Range
from mutoscope.sequences.columns import (
    ARRIVAL,
    ARRIVAL_GROUP,
    HIDDEN,
    NUMBERS,
    REVIVAL,
    SERIAL_STEP,
    TIME_GROUP,
    recast,
)
from mutoscope.sequences.scan import kernels
from mutoscope.sequences.scan.snapshot import PAGE_VALUES, Snapshot, all_times
from mutoscope.sequences.segment.blocks import Bytes
from mutoscope.sequences.segment.format import CHUNK, MARK
from mutoscope.sequences.segment.reader import HIGH, LOW, NEWEST, OLDEST, SURE
from mutoscope.sequences.values import (
    LATEST,
    MISSING,
    Ints,
    Lists,
    Values,
    offsets_of,
    reusable,
)

ARRIVALS, REVIVALS = HIDDEN[ARRIVAL], HIDDEN[REVIVAL]
EVERYTHING = 2**62
Filters = dict[Column, list[int] | Range]


def scan_all(snapshot: Snapshot, keys: Ints) -> "Scanner":
    scanner = Scanner(snapshot, all_times(keys))
    scanner.choose(EVERYTHING, {})
    return scanner


def sequence_lengths(snapshot: Snapshot, keys: Ints) -> Ints:
    if snapshot.limits is not None:
        return np.diff(scan_all(snapshot, keys).offsets)
    bounds = snapshot.locate(all_times(keys))
    return (bounds[..., HIGH] - bounds[..., LOW]).sum(1)


class Scanner:
    """`choose` finds the scans' events, and `read` then gives any column of them, by its key.

    `asked` is [3, scans]: each one's key, and the times after and before which it looks.
    """

    def __init__(self, snapshot: Snapshot, asked: Ints, max_values: int = EVERYTHING) -> None:
        self._snapshot, self._segment_set = snapshot, snapshot.segment_set
        self._asked = asked
        self._bounds = snapshot.locate(asked)
        self._room = max_values

    def stop_at(self, positions: Ints) -> None:
        """Leaves each scan only the first `positions` events of its user's whole sequence."""
        segment_set, asked = self._segment_set, all_times(self._asked[0])
        whole = self._snapshot.locate(asked)
        lengths = whole[..., HIGH] - whole[..., LOW]
        earlier = lengths.cumsum(1) - lengths
        cuts = whole[..., LOW] + (positions[:, None] - earlier).clip(0, lengths)
        # That holds if each segment's events follow those of the one before. Merge the others.
        newest = np.maximum.accumulate(np.where(lengths, whole[..., NEWEST], MISSING), axis=1)
        overlaps = (lengths[:, 1:] > 0) & (whole[:, 1:, OLDEST] < newest[:, :-1])
        merged = np.flatnonzero(
            overlaps.any(1) | segment_set.is_tangled | (self._snapshot.limits is not None)
        )
        cuts[merged] = whole[merged, :, LOW]
        for scans in _slices(merged, lengths[merged].sum(1)):
            runs = self._matching(whole, asked, scans, EVERYTHING, {})
            kernels.cut_after(runs, positions, segment_set.firsts * CHUNK, cuts)
        for edge in (LOW, SURE, HIGH):
            np.minimum(self._bounds[..., edge], cuts, out=self._bounds[..., edge])

    def choose(self, last: int, where: Filters, width: int = 0) -> None:
        """`width` columns will be read, so an answer past the limit is refused before any work."""
        scans = np.arange(len(self._bounds))
        if self._room < EVERYTHING and (where or width):
            # A filter must read all that it might keep, and so it counts as a column.
            sure = (self._bounds[..., SURE] - self._bounds[..., LOW]).clip(min=0).sum(1)
            self._check(np.minimum(sure, last).sum() * (width + len(where)))
        runs = self._matching(self._bounds, self._asked, scans, last, where)
        self.offsets = offsets_of(_lengths(runs, len(scans)))
        self._reserve(self.offsets[-1] // MARK)
        self._pieces = kernels.pieces_of(runs)

    def read_ahead(self, last: int, columns: Sequence[Column]) -> int:
        """Has the disk begin on what `choose` and `read` would need, and returns its size."""
        segment_set, (_, chunks) = self._segment_set, kernels.plan(self._bounds, last, False)
        stored = (column.name for column in columns if column.kind != "empty")
        groups = {TIME_GROUP, *segment_set.tie_groups}
        groups |= {segment_set.manifest.places[name][0] for name in stored}
        groups |= set() if self._snapshot.limits is None else {ARRIVAL_GROUP}
        return sum(segment_set.chunks.read_ahead(group, chunks) for group in sorted(groups))

    def read(self, column: Column) -> Values:
        self._reserve(self.offsets[-1])
        values = self._gather(column, self._pieces)
        if not column.is_list:
            return values
        items = reusable(self._reserve(values.clip(min=0).sum()))
        kernels.gather_items(self._pieces, self._addresses(column, self._pieces), items)
        return Lists(values, self._as_kind(column, items))

    def read_packed(self, column: Column) -> Bytes | Values:
        """For the network: the values as blocks, if that is smaller."""
        if (
            not column.is_list
            and column.kind == self._segment_set.kinds.get(column.name) != "empty"
        ):
            pieces, block = self._pieces, self._segment_set.manifest.places[column.name][1]
            addresses = self._addresses(column, pieces)
            size = kernels.packed_bytes(pieces, addresses, block) if addresses.all() else LATEST
            if size < 8 * self.offsets[-1]:
                self._reserve(self.offsets[-1])
                packed = reusable(size // 8).view(np.uint8)
                kernels.gather_packed(pieces, addresses, block, packed)
                return packed
        return self.read(column)

    def _matching(self, bounds: Ints, asked: Ints, scans: Ints, last: int, where: Filters) -> Ints:
        """The runs of the `last` events that pass the filters, looking ever further back."""
        limits, found = self._snapshot.limits, [np.empty((0, 3), np.int64)]
        if limits is not None:
            limits = np.broadcast_to(limits, (len(bounds), 2))
        if not where:
            runs = self._latest(bounds, asked, scans, last)
            if limits is None or not (doubted := self._doubted(runs, limits)).any():
                return runs
            found, scans = [runs[~doubted[runs[:, 0]]]], np.flatnonzero(doubted)
        reach = last if where else min(last + MARK, EVERYTHING)
        available = (bounds[..., HIGH] - bounds[..., LOW]).sum(1)
        while len(scans):
            unfinished = []
            for some in _slices(scans, np.minimum(available[scans], reach)):
                runs = self._latest(bounds, asked, some, reach)
                pieces = kernels.pieces_of(runs)
                wanted = np.ones(runs[:, 2].sum(), bool)
                for column, allowed in where.items():
                    wanted &= _passing(self._gather(column, pieces), column, allowed)
                if limits is not None:
                    kernels.hide_later(runs, self._gather(ARRIVALS, pieces), limits, wanted)
                if limits is not None and self._segment_set.has_revived:
                    versions = limits[runs[:, 0], 0].repeat(runs[:, 2])
                    wanted &= self._gather(REVIVALS, pieces) <= versions
                kept = kernels.sift(runs, wanted, last)
                is_short = (_lengths(kept, len(bounds)) < last) & (
                    _lengths(runs, len(bounds)) == reach
                )
                found.append(kept[~is_short[kept[:, 0]]])
                unfinished.append(some[is_short[some]])
            scans, reach = np.concatenate(unfinished), min(4 * reach, EVERYTHING)
        return _by_scan(found)

    def _doubted(self, runs: Ints, limits: Ints) -> NDArray[np.bool_]:
        """The scans whose runs may hold an event that arrived too late. Most hold none."""
        sure = np.minimum(
            self._segment_set.version_ends[limits[:, 0]], (limits[:, 1] + 1) * SERIAL_STEP - 1
        )
        pieces = kernels.pieces_of(runs)
        doubted = kernels.any_above(pieces, self._addresses(ARRIVALS, pieces), runs, sure)
        if self._segment_set.has_revived:
            revivals, versions = self._addresses(REVIVALS, pieces), limits[:, 0].copy()
            doubted |= kernels.any_above(pieces, revivals, runs, versions)
        return doubted

    def _latest(self, bounds: Ints, asked: Ints, scans: Ints, last: int) -> Ints:
        segment_set, found, reach, thorough = self._segment_set, [], last, False
        while True:
            some = bounds[scans]
            floors, chunks = kernels.plan(some, reach, thorough)
            times = segment_set.chunks.addresses(TIME_GROUP, chunks)
            ties = segment_set.ties(chunks)
            runs, short = kernels.select(some, floors, asked.take(scans, 1), last, times, *ties)
            runs[:, 0] = scans[runs[:, 0]]
            found.append(runs)
            if not short.any():
                return _by_scan(found)
            scans, reach, thorough = scans[short], min(reach * (1 + thorough) + 1, EVERYTHING), True

    def _addresses(self, column: Column, pieces: Ints) -> Ints:
        if column.kind == "empty":
            return np.zeros(len(pieces), np.int64)
        chunks, (group, _) = pieces[:, 0].copy(), self._segment_set.manifest.places[column.name]
        return self._segment_set.chunks.addresses(group, chunks)[chunks]

    def _gather(self, column: Column, pieces: Ints) -> Ints:
        out, (_, block) = (
            reusable(pieces[:, 2].sum()),
            self._segment_set.manifest.places[column.name],
        )
        kernels.gather(pieces, self._addresses(column, pieces), block, out)
        return out if column.is_list else self._as_kind(column, out)

    def _as_kind(self, column: Column, values: Ints) -> Ints:
        """A version keeps its integers after a later load has widened the column to floats."""
        kind = self._segment_set.kinds.get(column.name, column.kind)
        return recast(values, kind, column.kind) if column.kind in NUMBERS else values

    def _reserve(self, values: int) -> int:
        self._check(values)
        self._room -= int(values)
        return values

    def _check(self, values: int) -> None:
        if values > self._room:
            raise MutoscopeError(
                "The answer would be too large for one call to the service. Scan fewer users or "
                "columns at once, or give `last`."
            )


def _passing(values: Ints, column: Column, allowed: list[int] | Range) -> NDArray[np.bool_]:
    if isinstance(allowed, list):
        wanted = np.array(allowed, np.int64)
        return values == wanted if len(wanted) == 1 else np.isin(values, wanted)
    kind = np.float64 if column.kind == "float" else np.int64
    least, most = np.array([allowed.least, allowed.most], np.int64).view(kind)
    return (values != MISSING) & (least <= values.view(kind)) & (values.view(kind) <= most)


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
