"""Rewrites segments: to merge them, to drop events or bring them back, or to widen a column."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from mutoscope.errors import Damaged
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.columns import BESIDE_TIME, HIDDEN, REVIVAL, keyed, recast, spelt
from mutoscope.sequences.compaction.filters import Replaced, added_after, outlived, superseded
from mutoscope.sequences.compaction.tallies import Loss, TalliesBuilder, expiring, forgotten_in
from mutoscope.sequences.events import Events
from mutoscope.sequences.files import link_folder, scratch_folder
from mutoscope.sequences.manifest import NO_BASELINE, Change, Manifest, Version, now_us
from mutoscope.sequences.progress import Progress
from mutoscope.sequences.scan import summaries
from mutoscope.sequences.scan.scanner import scan_all
from mutoscope.sequences.scan.snapshot import SegmentSet, Snapshot
from mutoscope.sequences.segment.builder import Dictionaries, build_segment
from mutoscope.sequences.segment.format import USER_WORDS, SegmentMeta, words_name
from mutoscope.sequences.segment.reader import Readable, Segment
from mutoscope.sequences.sources.cells import Flags
from mutoscope.sequences.tombstones import read_tombstones, unnumbered_keys
from mutoscope.sequences.values import NOTHING, Ints, among, of_streams, streams

TIER_RATIO = 2  # each segment has over twice the events of all newer ones, so there are few

Choice = Callable[[Events], Flags]
Words = Iterable[tuple[str, pa.RecordBatch]]
Recasts = list[tuple[Column, Column]]
"""Stored columns, each with the one that is to get its values."""


@dataclass
class Compactor:
    """Edits `manifest` in memory, and the caller commits it. No rewrite keeps a `hidden` key."""

    table: Path
    manifest: Manifest
    hidden: Ints
    progress: Progress

    def apply(self, change: Change, staged: Path, serial: int) -> None:
        """A change that lost the race for its number does nothing, on every shard alike."""
        manifest, version, number = self.manifest, change.version, change.number
        if number != manifest.version + 1:
            return
        manifest.places, version.committed = change.places, serial
        self._drop(Replaced.by(change, manifest), number)
        if version.rollback_to:
            self._roll_back(version.rollback_to, number)
        if version.retention and version.retention.drops_events:
            self._split(manifest.current, partial(outlived, version), number)
        if pairs := recasts(manifest, version):
            self._recast(pairs)
        manifest.versions.append(version)
        if change.segments and (segment := change.segments[manifest.shard[0]]):
            if not (staged / segment.name).is_dir():
                raise Damaged(f"This store lacks the files of version {number}.")
            link_folder(staged / segment.name, self.table / segment.name)
            manifest.segments.append(segment)
            if manifest.is_static:
                self._split(manifest.current, superseded, number)
        manifest.displaced = sum(s.events for s in manifest.segments if s.until == number)

    def compact_by_tiers(self) -> None:
        """Merges the newest segments by tiers, and drops the versions that retention lets go."""
        live = self.manifest.current
        for i, segment in enumerate(live[:-1]):
            if segment.events <= TIER_RATIO * sum(newer.events for newer in live[i + 1 :]):
                self._compact_into_one(live[i:])
                break
        self._expire()

    def compact(self) -> None:
        """Leaves the latest version one segment, and no segment a forgotten user or a column that
        no version has any more."""
        self._expire()
        if len(live := self.manifest.current) > 1:
            self._compact_into_one(live)
        for meta in list(self.manifest.segments):
            if self._has_expired_column(meta) or self._has_forgotten_user(meta):
                self._compact_into_one([meta])

    def write(
        self,
        segments: Sequence[Readable],
        edit: Callable[[Events], Events] = lambda events: events,
        new_words: Words = (),
    ) -> SegmentMeta | None:
        """One new segment, which is read for as long as the first of these is."""
        manifest, snapshot = self.manifest, self._snapshot(segments)
        groups = {group for segment in segments for group in segment.meta.groups}
        hidden = [HIDDEN[k] for k, at in manifest.places.items() if k in HIDDEN and at[0] in groups]
        columns = [column for column in manifest.stored if column.kind != "empty"]
        pages = snapshot.segment_set.pages

        def part(page: int) -> Events:
            scanner = scan_all(snapshot, keys := snapshot.keys(page, pages))
            values = {column.name: scanner.read(column) for column in columns + hidden}
            return edit(Events(np.repeat(keys, np.diff(scanner.offsets)), values))

        dictionaries = Dictionaries(scratch_folder(self.table), strict=False)
        for name in (USER_WORDS, *map(words_name, manifest.places.values())):
            for batch in (batch for segment in segments for batch in segment.words(name)):
                dictionaries.add(name, batch)
        for name, batch in new_words:
            dictionaries.add(name, batch)
        parts, report = [partial(part, p) for p in range(pages)], partial(self.progress, "compact")
        if meta := build_segment(self.table, parts, manifest.places, dictionaries, report):
            meta.until = segments[0].meta.until
        return meta

    def tally_forgotten(self, segments: Sequence[Readable]) -> None:
        """For segments that a rewrite takes the place of."""
        if losses := forgotten_in(self.manifest, segments, self.hidden):
            self._tally(losses)

    def _expire(self) -> None:
        manifest, oldest = self.manifest, self.manifest.oldest_at(now_us())
        if losses := expiring(self.table, manifest, oldest):
            self._tally(losses)
        manifest.oldest = oldest
        manifest.segments = [s for s in manifest.segments if not s.until or s.until > oldest]

    def _tally(self, losses: list[Loss]) -> None:
        builder = TalliesBuilder(self.table, unnumbered_keys(read_tombstones(self.table)))
        builder.carry(self.table, self.manifest.tallies)
        if self.manifest.baseline != NO_BASELINE and self.manifest.shard[1] == 1:
            builder.keep_order([self.table])
        builder.add(losses)
        self.manifest.tallies = builder.finish()

    def _has_expired_column(self, meta: SegmentMeta) -> bool:
        kept = {*HIDDEN, *(column.name for column in self.manifest.stored)}
        return any(
            not meta.is_padded if place == BESIDE_TIME else place[0] in meta.groups
            for key, place in self.manifest.places.items()
            if key not in kept
        )

    def _has_forgotten_user(self, meta: SegmentMeta) -> bool:
        return bool(len(self.hidden) and among(self.hidden, Segment(self.table, meta).keys).any())

    def _compact_into_one(self, old: list[SegmentMeta]) -> None:
        self._replace(old, self.write(self._open(old)))

    def _drop(self, replaced: Replaced, until: int) -> None:
        for meta in self.manifest.current:
            origins = NOTHING
            if len(replaced.origins):
                origins = summaries.origins(self._snapshot(self._open([meta])))
            if replaced.takes_all(meta, origins):
                meta.until = until
            elif replaced.may_touch(meta, origins):
                self._split([meta], replaced.covers, until)

    def _roll_back(self, to: int, number: int) -> None:
        """Drops what later versions added, and brings back what they dropped."""
        manifest = self.manifest
        if to < manifest.oldest:
            raise Damaged(f"This store lacks version {to}, which version {number} goes back to.")
        dropped = [meta for meta in manifest.segments if meta.until and meta.until > to]
        for meta in manifest.current:
            first, last = meta.loads or (0, 0)
            if first > to and not meta.serials:
                meta.until = number
            elif max(last, meta.revived) > to:
                self._split([meta], partial(added_after, to), number)

        def revive(events: Events) -> Events:
            events = events.only(~added_after(to, events))
            events.columns[REVIVAL] = np.full(len(events.keys), number)
            return events

        if dropped and (revived := self.write(self._open(dropped), revive)):
            # Events of one time and arrival keep their order only within a segment, so these join
            # their fellows. Their `until` puts them first, where they were before a trim.
            first, last = revived.arrivals
            fellows = [
                s for s in manifest.current if first <= s.arrivals[1] and s.arrivals[0] <= last
            ]
            if fellows:
                self._replace(fellows, self.write(self._open([*fellows, revived])))
            else:
                revived.until = None
                manifest.segments.append(revived)

    def _split(self, old: list[SegmentMeta], is_dropped: Choice, until: int) -> None:
        segments = self._open(old)
        if dropped := self.write(segments, lambda events: events.only(is_dropped(events))):
            dropped.until = until
            self._replace(old, dropped, self.write(segments, lambda e: e.only(~is_dropped(e))))

    def _recast(self, pairs: Recasts) -> None:
        """In every segment. The manifest must still give the columns their old types."""

        def edit(events: Events) -> Events:
            for old, new in pairs:
                *lengths, items = streams(events.columns[old.name])
                events.columns[new.name] = of_streams([*lengths, recast(items, old.kind, new.kind)])
            return events

        for meta in list(self.manifest.segments):
            segments = self._open([meta])
            self._replace([meta], self.write(segments, edit, self._spellings(segments, pairs)))

    def _spellings(
        self, segments: list[Segment], pairs: Recasts
    ) -> Iterator[tuple[str, pa.RecordBatch]]:
        snapshot = self._snapshot(segments)
        for old, new in pairs:
            for values in summaries.pages_of(snapshot, old) if new.kind == "text" else ():
                yield words_name(self.manifest.places[new.name]), spelt(values, old.kind)

    def _snapshot(self, segments: Sequence[Readable]) -> Snapshot:
        return Snapshot(SegmentSet(self.manifest, segments), self.hidden)

    def _open(self, meta: list[SegmentMeta]) -> list[Segment]:
        return [Segment(self.table, each) for each in meta]

    def _replace(self, old: list[SegmentMeta], *new: SegmentMeta | None) -> None:
        if len(self.hidden):
            self.tally_forgotten(self._open(old))
        kept = [segment for segment in self.manifest.segments if segment not in old]
        self.manifest.segments = kept + [segment for segment in new if segment]


def recasts(manifest: Manifest, version: Version) -> Recasts:
    """The values that the next version needs as another type."""
    stored, pairs = manifest.ever_stored, []
    for new in keyed(version.columns or [], version.keys):
        old = stored.get(version.filled.get(new.name, new.name))
        if old and (old.name != new.name or (old.kind, new.kind) == ("integer", "float")):
            pairs.append((old, new))
    return pairs
