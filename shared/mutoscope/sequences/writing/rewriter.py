"""Rewrites segments: to merge them, to drop events or bring them back, or to widen a column."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from mutoscope.errors import Damaged
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.layout.casting import recast, spelt
from mutoscope.sequences.layout.columns import BESIDE_TIME, HIDDEN, REVIVAL, keyed
from mutoscope.sequences.layout.events import Events
from mutoscope.sequences.layout.manifest import Change, Manifest, SegmentFacts, Version, now_us
from mutoscope.sequences.layout.segment import USER_WORDS, words_name
from mutoscope.sequences.reading import summaries
from mutoscope.sequences.reading.scanning import whole
from mutoscope.sequences.reading.segment import Readable, Segment
from mutoscope.sequences.reading.view import Sight, View
from mutoscope.sequences.values import NOTHING, Ints, among, of_streams, streams
from mutoscope.sequences.writing.build import Progress, build_segment
from mutoscope.sequences.writing.change import link_folder, scratch_folder
from mutoscope.sequences.writing.dropping import Flags, Replaced, added_after, outlived
from mutoscope.sequences.writing.words import Dictionaries

TIER_RATIO = 2  # each segment has over twice the events of all newer ones, so there are few

Choice = Callable[[Events], Flags]
Words = Iterable[tuple[str, pa.RecordBatch]]
Recasts = list[tuple[Column, Column]]
"""Stored columns, each with the one that is to get its values."""


@dataclass
class Rewriter:
    """Edits `manifest` in memory, and the caller commits it. No rewrite keeps a `hidden` key."""

    table: Path
    manifest: Manifest
    hidden: Ints
    progress: Progress

    def apply(self, change: Change, staged: Path) -> None:
        """A change that lost the race for its number does nothing, on every shard alike."""
        manifest, version, number = self.manifest, change.version, change.number
        if number != manifest.version + 1:
            return
        manifest.places = change.places
        self._drop(Replaced.by(change, manifest), number)
        if version.rollback_to:
            self._roll_back(version.rollback_to, number)
        if version.retention and version.retention.drops_events:
            self._split(manifest.current, partial(outlived, version), number)
        if pairs := recasts(manifest, version):
            self._recast(pairs)
        manifest.versions.append(version)
        manifest.displaced = sum(s.events for s in manifest.segments if s.until == number)
        if change.segments and (segment := change.segments[manifest.shard[0]]):
            if not (staged / segment.name).is_dir():
                raise Damaged(f"This store lacks the files of version {number}.")
            link_folder(staged / segment.name, self.table / segment.name)
            manifest.segments.append(segment)

    def tidy(self) -> None:
        """Merges the newest segments by tiers, and drops the versions that retention lets go."""
        live = self.manifest.current
        for i, segment in enumerate(live[:-1]):
            if segment.events <= TIER_RATIO * sum(newer.events for newer in live[i + 1 :]):
                self._merge(live[i:])
                break
        self._expire()

    def compact(self) -> None:
        """Leaves the latest version one segment, and no segment a forgotten user or a column that
        no version has any more."""
        self._expire()
        if len(live := self.manifest.current) > 1:
            self._merge(live)
        for facts in list(self.manifest.segments):
            if self._has_expired_column(facts) or self._has_forgotten_user(facts):
                self._merge([facts])

    def write(
        self,
        segments: Sequence[Readable],
        edit: Callable[[Events], Events] = lambda events: events,
        new_words: Words = (),
    ) -> SegmentFacts | None:
        """One new segment, which is read for as long as the first of these is."""
        manifest, sight = self.manifest, self._sight(segments)
        groups = {group for segment in segments for group in segment.facts.groups}
        hidden = [HIDDEN[k] for k, at in manifest.places.items() if k in HIDDEN and at[0] in groups]
        columns, pages = [c for c in manifest.stored if c.kind != "empty"], sight.view.pages

        def part(page: int) -> Events:
            reading = whole(sight, keys := sight.keys(page, pages))
            values = {column.name: reading.read(column) for column in columns + hidden}
            return edit(Events(np.repeat(keys, np.diff(reading.offsets)), values))

        dictionaries = Dictionaries(scratch_folder(self.table), strict=False)
        for name in (USER_WORDS, *map(words_name, manifest.places.values())):
            for batch in (batch for segment in segments for batch in segment.words(name)):
                dictionaries.add(name, batch)
        for name, batch in new_words:
            dictionaries.add(name, batch)
        parts, report = [partial(part, p) for p in range(pages)], partial(self.progress, "compact")
        if facts := build_segment(self.table, parts, manifest.places, dictionaries, report):
            facts.until = segments[0].facts.until
        return facts

    def _expire(self) -> None:
        manifest = self.manifest
        manifest.oldest = oldest = manifest.oldest_at(now_us())
        manifest.segments = [s for s in manifest.segments if not s.until or s.until > oldest]

    def _has_expired_column(self, facts: SegmentFacts) -> bool:
        kept = {*HIDDEN, *(column.name for column in self.manifest.stored)}
        return any(
            not facts.is_padded if place == BESIDE_TIME else place[0] in facts.groups
            for key, place in self.manifest.places.items()
            if key not in kept
        )

    def _has_forgotten_user(self, facts: SegmentFacts) -> bool:
        return bool(len(self.hidden) and among(self.hidden, Segment(self.table, facts).keys).any())

    def _merge(self, old: list[SegmentFacts]) -> None:
        self._replace(old, self.write(self._open(old)))

    def _drop(self, replaced: Replaced, until: int) -> None:
        for facts in self.manifest.current:
            origins = NOTHING
            if len(replaced.origins):
                origins = summaries.origins(self._sight(self._open([facts])))
            if replaced.takes_all(facts, origins):
                facts.until = until
            elif replaced.may_touch(facts, origins):
                self._split([facts], replaced.covers, until)

    def _roll_back(self, to: int, number: int) -> None:
        """Drops what later versions added, and brings back what they dropped."""
        manifest = self.manifest
        if to < manifest.oldest:
            raise Damaged(f"This store lacks version {to}, which version {number} goes back to.")
        dropped = [facts for facts in manifest.segments if facts.until and facts.until > to]
        for facts in manifest.current:
            first, last = facts.loads or (0, 0)
            if first > to and not facts.serials:
                facts.until = number
            elif max(last, facts.revived) > to:
                self._split([facts], partial(added_after, to), number)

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

    def _split(self, old: list[SegmentFacts], is_dropped: Choice, until: int) -> None:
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

        for facts in list(self.manifest.segments):
            segments = self._open([facts])
            self._replace([facts], self.write(segments, edit, self._spellings(segments, pairs)))

    def _spellings(
        self, segments: list[Segment], pairs: Recasts
    ) -> Iterator[tuple[str, pa.RecordBatch]]:
        sight = self._sight(segments)
        for old, new in pairs:
            for values in summaries.pages_of(sight, old) if new.kind == "text" else ():
                yield words_name(self.manifest.places[new.name]), spelt(values, old.kind)

    def _sight(self, segments: Sequence[Readable]) -> Sight:
        return Sight(View(self.manifest, segments), self.hidden)

    def _open(self, facts: list[SegmentFacts]) -> list[Segment]:
        return [Segment(self.table, each) for each in facts]

    def _replace(self, old: list[SegmentFacts], *new: SegmentFacts | None) -> None:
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
