"""Rewrites segments: to merge them, to set dropped events apart, or to widen a column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mutoscope.errors import Damaged
from mutoscope.protocol.sequences import Column, Retention
from mutoscope.sequences.layout.events import Events
from mutoscope.sequences.layout.ids import Ints, among, streams
from mutoscope.sequences.layout.manifest import (
    ARRIVAL,
    SERIAL_STEP,
    Change,
    Manifest,
    SegmentFacts,
    Version,
    now_us,
)
from mutoscope.sequences.layout.segment import USER_WORDS, words_name
from mutoscope.sequences.layout.tail import recast
from mutoscope.sequences.reading.scanning import ARRIVALS, whole
from mutoscope.sequences.reading.segment import Readable, Segment
from mutoscope.sequences.reading.view import Sight, View
from mutoscope.sequences.writing.build import Progress, build_segment
from mutoscope.sequences.writing.change import link_folder, scratch_folder
from mutoscope.sequences.writing.words import Dictionaries

TIER_RATIO = 2  # each segment has over twice the events of all newer ones, so there are few

Choice = Callable[[Events], NDArray[np.bool_]]


@dataclass
class Rewriter:
    """Edits `manifest` in memory, and the caller commits it. No rewrite keeps a `hidden` key."""

    table: Path
    manifest: Manifest
    hidden: Ints
    progress: Progress

    def apply(self, change: Change, staged: Path) -> None:
        """A change that lost the race for its number does nothing, on every shard alike."""
        manifest, version = self.manifest, change.version
        if change.number != manifest.version + 1:
            return
        for number, earlier in enumerate(manifest.versions, 1):
            if (
                version.partition
                and earlier.partition == version.partition
                and not earlier.replaced_in
            ):
                self._drop_load(number, change.number)
                earlier.replaced_in = change.number
        if names := widened(manifest.columns, version.columns or []):
            self._widen(names)
        if version.retention and version.retention.drops_events:
            self._split(manifest.current, partial(_outlived, version), change.number)
        manifest.places = change.places
        manifest.versions.append(version)
        if change.segments and (segment := change.segments[manifest.shard[0]]):
            if not (staged / segment.name).is_dir():
                raise Damaged(f"This store lacks the files of version {change.number}.")
            link_folder(staged / segment.name, self.table / segment.name)
            manifest.segments.append(segment)

    def tidy(self) -> None:
        """Merges the newest segments by tiers, and drops the versions that retention lets go."""
        manifest, live = self.manifest, self.manifest.current
        for i, segment in enumerate(live[:-1]):
            if segment.events <= TIER_RATIO * sum(newer.events for newer in live[i + 1 :]):
                self._merge(live[i:])
                break
        retention, kept_from = manifest.retention, [manifest.oldest]
        if retention.versions is not None:
            kept_from.append(manifest.version - retention.versions + 1)
        if retention.tokens_s is not None:
            since_us = now_us() - retention.tokens_s * 1e6
            kept_from += [n for n, v in enumerate(manifest.versions, 1) if v.made_us <= since_us]
        manifest.oldest = oldest = max(kept_from)
        manifest.segments = [s for s in manifest.segments if not s.until or s.until > oldest]

    def compact(self) -> None:
        """Leaves the latest version one segment, and no segment a forgotten user."""
        if len(live := self.manifest.current) > 1:
            self._merge(live)
        for facts in list(self.manifest.segments) if len(self.hidden) else ():
            if among(self.hidden, Segment(self.table, facts).keys).any():
                self._merge([facts])

    def write(
        self, segments: Sequence[Readable], edit: Callable[[Events], Events] = lambda events: events
    ) -> SegmentFacts | None:
        """One new segment, which is read for as long as the first of these is."""
        manifest = self.manifest
        sight = Sight(View(manifest, segments), self.hidden)
        columns, pages = [c for c in manifest.columns if c.kind != "empty"], sight.view.pages

        def part(page: int) -> Events:
            reading = whole(sight, keys := sight.keys(page, pages))
            values = {column.name: reading.read(column) for column in [*columns, ARRIVALS]}
            return edit(Events(np.repeat(keys, np.diff(reading.offsets)), values))

        dictionaries = Dictionaries(scratch_folder(self.table), strict=False)
        for name in (USER_WORDS, *map(words_name, manifest.places.values())):
            for batch in (batch for segment in segments for batch in segment.words(name)):
                dictionaries.add(name, batch)
        parts, report = [partial(part, p) for p in range(pages)], partial(self.progress, "compact")
        if facts := build_segment(self.table, parts, manifest.places, dictionaries, report):
            facts.until = segments[0].facts.until
        return facts

    def _merge(self, old: list[SegmentFacts]) -> None:
        self._replace(old, self.write(self._open(old)))

    def _drop_load(self, number: int, until: int) -> None:
        for facts in self.manifest.current:
            if facts.loads == (number, number) and not facts.serials:
                facts.until = until
            elif facts.loads and facts.loads[0] <= number <= facts.loads[1]:
                self._split(
                    [facts], lambda events: _arrivals(events) % SERIAL_STEP == number, until
                )

    def _split(self, old: list[SegmentFacts], is_dropped: Choice, until: int) -> None:
        segments = self._open(old)
        if dropped := self.write(segments, lambda events: events.only(is_dropped(events))):
            dropped.until = until
            self._replace(old, dropped, self.write(segments, lambda e: e.only(~is_dropped(e))))

    def _widen(self, names: list[str]) -> None:
        """Turns columns of integers into floats. The manifest must still call them integers."""

        def as_floats(events: Events) -> Events:
            for values in (streams(events.columns[name])[-1] for name in names):
                values[:] = recast(values, "integer", "float")
            return events

        for old in list(self.manifest.segments):
            self._replace([old], self.write(self._open([old]), as_floats))

    def _open(self, facts: list[SegmentFacts]) -> list[Segment]:
        return [Segment(self.table, each) for each in facts]

    def _replace(self, old: list[SegmentFacts], *new: SegmentFacts | None) -> None:
        kept = [segment for segment in self.manifest.segments if segment not in old]
        self.manifest.segments = kept + [segment for segment in new if segment]


def widened(before: list[Column], after: list[Column]) -> list[str]:
    pairs = zip(before, after, strict=False)
    return [a.name for a, b in pairs if (a.kind, b.kind) == ("integer", "float")]


def _arrivals(events: Events) -> Ints:
    return streams(events.columns[ARRIVAL])[0]


def _outlived(trim: Version, events: Events) -> NDArray[np.bool_]:
    """It judges only what came before it, so every replica drops the same events."""
    retention = trim.retention or Retention()
    came = _arrivals(events) < (trim.serial + 1) * SERIAL_STEP
    outlived = np.zeros(len(came), bool)
    if retention.age_s is not None:
        outlived |= events.times < trim.made_us - round(retention.age_s * 1e6)
    if retention.length is not None:
        counted = came.cumsum()
        users_last = events.keys.searchsorted(events.keys, "right") - 1
        outlived |= counted[users_last] - counted >= retention.length
    return outlived & came
