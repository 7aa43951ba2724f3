"""What a reader sees of a table.

A TableCache follows the table's folder, and gives its TableState: the manifest, the memtable and
the tombstones at one moment. A state gives a Snapshot for any token: a SegmentSet, less the events
that came later and the forgotten users.
"""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mutoscope.errors import Behind, MutoscopeError
from mutoscope.protocol.sequences import Column
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.columns import ARRIVAL_GROUP, ORIGIN, SERIAL_STEP
from mutoscope.sequences.files import Stamp, stamp_of
from mutoscope.sequences.log.memtable import MemorySegment, Memtable
from mutoscope.sequences.manifest import MANIFEST, Manifest, VersionColumns, read_manifest
from mutoscope.sequences.scan.chunks import Chunks
from mutoscope.sequences.segment.format import CHUNK, LIST_BLOCKS, SegmentMeta
from mutoscope.sequences.segment.reader import Readable, Segment, locate, open_segment
from mutoscope.sequences.tombstones import TOMBSTONES, hidden_keys, read_tombstones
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
PINNED_SNAPSHOTS, PINNED_IDLE_S = 16, 60.0
AUDIT_SHARE = 0.01  # of the time, at most, goes on looking at segments' files


class SegmentSet:
    """Several segments, on disk or in memory, read as one table."""

    def __init__(self, manifest: Manifest, segments: Sequence[Readable]) -> None:
        ordered = sorted(segments, key=lambda segment: segment.meta.arrivals)
        self.is_tangled = any(
            a.meta.arrivals[1] >= b.meta.arrivals[0] for a, b in pairwise(ordered)
        )
        if self.is_tangled:  # of two events that arrived together, a trim drops the earlier
            ordered.sort(key=lambda segment: segment.meta.until or LATEST)
        self.manifest = manifest
        self.segments = ordered
        self.firsts = offsets_of(np.array([sum(s.meta.parts) for s in ordered], np.int64))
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
        self.gapless = set(self.kinds).intersection(*(s.meta.gapless for s in ordered))
        self.has_revived = any(segment.meta.revived for segment in ordered)
        # Only a drop parts the events of one load, and it always leaves a segment with an `until`.
        has_dropped = any(segment.meta.until for segment in ordered)
        self.tie_groups = [ARRIVAL_GROUP] if self.is_tangled else []
        if self.is_tangled and has_dropped and ORIGIN in manifest.places:
            self.tie_groups.append(manifest.places[ORIGIN][0])

    @property
    def pages(self) -> int:
        return sum(segment.meta.values for segment in self.segments) // PAGE_VALUES + 1

    @cached_property
    def untils(self) -> Ints:
        return np.array([segment.meta.until or LATEST for segment in self.segments], np.int64)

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
        found = [self.chunks.addresses(group, chunks) for group in self.tie_groups]
        arrivals, origins, *_ = *found, NOTHING, NOTHING
        return arrivals, origins

    def locate(self, asked: Ints) -> Ints:
        return locate(self._directory, asked)


class Snapshot(NamedTuple):
    """What a read sees: these segments' events, within the `limits` and less the `hidden` users.

    `hidden` are ascending keys. `limits` are a version and a serial, or a pair for each scan.
    Without limits, every event is seen.
    """

    segment_set: SegmentSet
    hidden: Ints = NOTHING
    limits: Ints | None = None

    def keys(self, page: int, pages: int) -> Ints:
        """The keys in one of `pages` equal ranges, ascending."""
        low, high = (MISSING + 2**64 * edge // pages for edge in (page, page + 1))
        found = (
            s.keys[s.keys.searchsorted(low) : s.keys.searchsorted(high - 1, "right")]
            for s in self.segment_set.segments
        )
        keys = distinct(np.concatenate([NOTHING, *found]))
        return keys[~among(keys, self.hidden)]

    def locate(self, asked: Ints) -> Ints:
        bounds = self.segment_set.locate(asked)
        if len(self.hidden):
            bounds[among(asked[0], self.hidden)] = 0
        if self.limits is not None and self.limits.ndim > 1:
            bounds[self.limits[:, :1] >= self.segment_set.untils] = 0
        return bounds


def all_times(keys: Ints) -> Ints:
    return np.stack([keys, np.full_like(keys, EARLIEST), np.full_like(keys, LATEST)])


@dataclass
class TableState:
    """Segments are opened when a read needs them, so a damaged one spoils no other version."""

    folder: Path
    manifest: Manifest
    hidden: Ints
    serial: int
    memtable: list[MemorySegment]
    damage: MutoscopeError | None
    opened: dict[str, Segment]
    pending: int
    baseline: Token
    _snapshots: dict[int | None, Snapshot] = field(default_factory=dict)
    _columns: dict[int, VersionColumns] = field(default_factory=dict)

    def columns(self, version: int) -> VersionColumns:
        if version not in self._columns:
            self._columns[version] = VersionColumns(self.manifest, version)
        return self._columns[version]

    def reach(self, serial: int | None) -> int:
        """The serial, or for None the latest, if the log goes so far."""
        if serial is not None and serial <= self.serial:
            return serial
        if self.damage:
            raise self.damage
        if serial is not None:
            raise Behind(
                f"{self.manifest.table} has its stream's records up to {self.serial}, and this "
                f"read needs those up to {serial}."
            )
        return self.serial

    def meta(self, token: Token) -> list[SegmentMeta]:
        both = [*self.manifest.segments, *(segment.meta for segment in self.memtable)]
        return [meta for meta in both if meta.shows_any(token)]

    def snapshot(self, token: Token) -> Snapshot:
        is_latest = token.serial == self.serial
        if not is_latest or (snapshot := self._snapshots.get(token.version)) is None:
            wanted = self.meta(token)
            limits = None if all(meta.shows_all(token) for meta in wanted) else np.array(token)
            snapshot = Snapshot(self._segment_set(wanted), self.hidden, limits)
        return self._snapshots.setdefault(token.version, snapshot) if is_latest else snapshot

    def everything(self) -> Snapshot:
        """What any version sees, for scans that each bring their own limits."""
        if (snapshot := self._snapshots.get(None)) is None:
            both = [*self.manifest.segments, *(segment.meta for segment in self.memtable)]
            snapshot = self._snapshots[None] = Snapshot(self._segment_set(both), self.hidden)
        return snapshot

    def _segment_set(self, wanted: list[SegmentMeta]) -> SegmentSet:
        in_memory = {segment.meta.name: segment for segment in self.memtable}
        return SegmentSet(self.manifest, [in_memory.get(f.name) or self._open(f) for f in wanted])

    def _open(self, meta: SegmentMeta) -> Readable:
        if meta.name not in self.opened:
            self.opened[meta.name] = open_segment(self.folder, meta)
        return self.opened[meta.name]


class TableCache:
    """Threads share one. A look at four files' times tells whether the table has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = [str(folder / MANIFEST), str(folder / TOMBSTONES)]
        self._latest: tuple[list[str], list[Stamp], TableState] | None = None
        self._memtable: Memtable | None = None
        self._pinned: OrderedDict[tuple[str, Token], tuple[Snapshot, float]] = OrderedDict()
        self._reading, self._pinning = threading.Lock(), threading.Lock()
        self._audit_s = 0.0

    def state(self, hurried: bool = False) -> TableState | None:
        """None if there is no table. A hurried caller does not wait while the log is read."""
        if time.monotonic() >= self._audit_s:
            self._audit()
        if latest := self._latest:
            files, stamps, state = latest
            # Half of the files are seldom there, which `access` tells with no exception.
            pairs = zip(files, stamps, strict=True)
            now = [stamp_of(f) if was or os.access(f, os.F_OK) else None for f, was in pairs]
            if now == stamps or (hurried and self._reading.locked() and now[:2] == stamps[:2]):
                return state
        with self._reading:
            while True:
                # If the manifest changed meanwhile, a flush may have removed some of the log.
                self._latest = latest = self._read()
                if latest is None or stamp_of(self._files[0]) == latest[1][0]:
                    return latest[2] if latest else None

    def pinned(self, state: TableState, token: Token) -> Snapshot:
        """A training run keeps its snapshot, as later ones mix its events with newer."""
        key, now_s = (state.manifest.identity, token), time.monotonic()
        with self._pinning:
            snapshot, _ = self._pinned.pop(key, (None, 0))
            if snapshot is None or token == (state.manifest.version, state.serial):
                snapshot = state.snapshot(token)
            self._pinned[key] = snapshot, now_s
            if len(self._pinned) > PINNED_SNAPSHOTS:
                self._pinned.popitem(last=False)
        return snapshot._replace(hidden=state.hidden)

    def tidy(self) -> None:
        """Lets go of idle snapshots, whose segments may be deleted files that take up space."""
        with self._pinning:
            for key, (_, used_s) in list(self._pinned.items()):
                if time.monotonic() - used_s > PINNED_IDLE_S:
                    del self._pinned[key]

    def _audit(self) -> None:
        """A segment that was written to is opened afresh, and so checked again."""
        start_s, latest = time.monotonic(), self._latest
        if latest and any(segment.was_touched() for segment in list(latest[2].opened.values())):
            with self._reading, self._pinning:
                self._latest = None
                self._pinned.clear()
        self._audit_s = start_s + min((time.monotonic() - start_s) / AUDIT_SHARE, 1.0)

    def _read(self) -> tuple[list[str], list[Stamp], TableState] | None:
        stamps = list(map(stamp_of, self._files))
        if self._latest and self._memtable and stamps == self._latest[1][:2]:
            old, memtable = self._latest[2], self._memtable
            manifest, hidden, opened = old.manifest, old.hidden, old.opened
        elif found := read_manifest(self._folder):
            manifest, hidden = found, hidden_keys(read_tombstones(self._folder))
            was_open = list(self._latest[2].opened.values()) if self._latest else []
            opened = {s.meta.name: s for s in was_open if s.meta in manifest.segments}
            is_kept = self._memtable and self._memtable.carry_over(manifest)
            memtable = self._memtable = (
                self._memtable if self._memtable and is_kept else Memtable(self._folder, manifest)
            )
            self.tidy()
        else:
            return None
        watched = None
        while watched != (watched := memtable.watched):
            log_stamps = list(map(stamp_of, watched))
            memtable.read_on()
        state = TableState(
            self._folder,
            manifest,
            hidden,
            memtable.serial,
            memtable.segments,
            memtable.damage,
            opened,
            memtable.pending,
            memtable.baseline,
        )
        return [*self._files, *watched], stamps + log_stamps, state
