"""Rewrites segments: to merge them, to set a replaced load apart, or to widen a column."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mutoscope.errors import MutoscopeError
from mutoscope.sequences.layout.ids import MISSING, Ints, Lists, streams
from mutoscope.sequences.layout.manifest import (
    ARRIVAL,
    Manifest,
    SegmentFacts,
    read_manifest,
    table_folder,
    write_manifest,
)
from mutoscope.sequences.reading.segment import Segment
from mutoscope.sequences.reading.view import ARRIVALS, View
from mutoscope.sequences.writing.build import Progress, build_segment
from mutoscope.sequences.writing.change import changing, scratch_folder
from mutoscope.sequences.writing.events import Events
from mutoscope.sequences.writing.words import Dictionaries

TIER_RATIO = 2  # each segment has over twice the events of all newer ones, so there are few


@dataclass
class Rewriter:
    """Edits `manifest` in memory. The caller commits it."""

    table: Path
    manifest: Manifest
    progress: Progress

    def merge_tiers(self) -> bool:
        live = self.manifest.segments_at(self.manifest.version)
        for i, segment in enumerate(live[:-1]):
            if segment.events <= TIER_RATIO * sum(newer.events for newer in live[i + 1 :]):
                self.merge(live[i:])
                return True
        return False

    def merge(self, old: list[SegmentFacts]) -> None:
        loads = [load for segment in old for load in segment.loads]
        self._replace(old, self._rewrite(old, loads, lambda events: events))

    def set_apart(self, load: int) -> None:
        arrived = self.manifest.arrived

        def only(wanted: bool, events: Events) -> Events:
            (numbers,) = streams(events.columns[ARRIVAL])
            within = (numbers >= arrived(load - 1)) & (numbers < arrived(load))
            return events.take(np.flatnonzero(within == wanted))

        for old in [s for s in self.manifest.segments if load in s.loads and len(s.loads) > 1]:
            others = [number for number in old.loads if number != load]
            self._replace(
                [old],
                self._rewrite([old], [load], partial(only, True)),
                self._rewrite([old], others, partial(only, False)),
            )

    def widen(self, names: list[str]) -> None:
        """Turns columns of integers into floats. The manifest must still call them integers."""

        def as_floats(events: Events) -> Events:
            for name in names:
                values = events.columns[name]
                _to_floats(values.values if isinstance(values, Lists) else values, name)
            return events

        for old in list(self.manifest.segments):
            self._replace([old], self._rewrite([old], old.loads, as_floats))

    def _rewrite(
        self, old: list[SegmentFacts], loads: list[int], edit: Callable[[Events], Events]
    ) -> SegmentFacts | None:
        manifest = self.manifest
        view = View(manifest, [Segment(self.table, facts) for facts in old])
        columns = [c for c in manifest.schema(manifest.version).columns if c.kind != "empty"]

        def part(page: int) -> Events:
            reading = view.whole(keys := view.keys(page, view.pages))
            values = {column.name: reading.read(column) for column in [*columns, ARRIVALS]}
            return edit(Events(np.repeat(keys, np.diff(reading.offsets)), values))

        dictionaries = Dictionaries(scratch_folder(self.table))
        for segment in view.segments:
            for name in segment.facts.checksums:
                for batch in segment.words(name) if name.startswith("words") else []:
                    dictionaries.add(name, batch)
        parts = [partial(part, page) for page in range(view.pages)]
        report = partial(self.progress, "compact")
        return build_segment(self.table, loads, parts, manifest.places, dictionaries, report)

    def _replace(self, old: list[SegmentFacts], *new: SegmentFacts | None) -> None:
        kept = [segment for segment in self.manifest.segments if segment not in old]
        self.manifest.segments = kept + [segment for segment in new if segment]


def _to_floats(values: Ints, name: str) -> None:
    present = values != MISSING
    if np.abs(values[present]).max(initial=0) > 2**53:
        raise MutoscopeError(
            f"The column {name} now has fractions, but it holds integers that a float would round."
        )
    values[present] = values[present].astype(np.float64).view(np.int64)


def compact(
    store: str | os.PathLike[str], table: str, *, progress: Progress = lambda *_: None
) -> tuple[int, int]:
    """Merges the latest version's segments into one. Returns their number before and after."""
    folder = table_folder(Path(store), table)
    if read_manifest(folder) is None:
        raise MutoscopeError(f"There is no table {table!r} in {store}.")
    with changing(folder, progress):
        manifest = read_manifest(folder)
        live = manifest.segments_at(manifest.version) if manifest else []
        if manifest and len(live) > 1:
            Rewriter(folder, manifest, progress).merge(live)
            write_manifest(folder, manifest)
    return len(live), min(len(live), 1)
