"""Adds event files to a table, as one new version."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import NO_TIME, Column, Key, shown
from mutoscope.sequences.columns import ALWAYS, ARRIVAL, ORIGIN, SERIAL_STEP, WORDS, name_of
from mutoscope.sequences.compaction.compactor import recasts
from mutoscope.sequences.compaction.filters import Replaced, superseded, within
from mutoscope.sequences.events import Events
from mutoscope.sequences.files import scratch_folder
from mutoscope.sequences.ingest import partitions
from mutoscope.sequences.ingest.duplicates import Sample, is_same_again, refuse_duplicates
from mutoscope.sequences.ingest.spill import RUN_BYTES, Spill
from mutoscope.sequences.manifest import Manifest, Version, now_us
from mutoscope.sequences.origins import Origin, write_origin
from mutoscope.sequences.progress import Progress
from mutoscope.sequences.segment.builder import Builders, Dictionaries, build_segment
from mutoscope.sequences.segment.format import USER_WORDS, words_name
from mutoscope.sequences.sources.paths import File
from mutoscope.sequences.sources.reader import Reader
from mutoscope.sequences.sources.source import Source
from mutoscope.sequences.tombstones import hidden_keys
from mutoscope.sequences.transaction import Lookup, Transaction, begin_table
from mutoscope.sequences.values import NOTHING, among, shards_of, user_keys


@dataclass(frozen=True)
class Loaded:
    """`replaced` counts the stored events that these took the place of."""

    table: str
    version: int
    events: int
    replaced: int
    skipped: int
    first_skipped: str | None
    columns: dict[str, str]
    warnings: list[str]


@dataclass(frozen=True)
class Intent:
    """What the user has said of a load. `span` is the time that it replaces."""

    partition: str | None = None
    span: tuple[int, int] | None = None
    allows_repeats: bool = False
    keyed_by: Key | None = None
    is_static: bool = False


class Load:
    """`files` has the file of each source that `reader` reads, in their order."""

    def __init__(
        self,
        transaction: Transaction,
        table: str,
        reader: Reader,
        files: dict[Source, File],
        intent: Intent,
    ) -> None:
        self._transaction, self._table = transaction, table
        self._reader, self._intent = reader, intent
        self._files, self._times = list(files.values()), partitions.Times()
        self._numbers = {source: number for number, source in enumerate(files)}
        manifest = next(iter(transaction.manifests), Manifest(table=table, identity=""))
        self._columns = [msgspec.structs.replace(c, has_missing=False) for c in reader.columns]
        if intent.is_static:
            self._columns.insert(0, NO_TIME)
        origins = len(files) if any(file.partition for file in self._files) else 0
        version = Version(0, 0, 0, intent.partition, origins=origins, keyed_by=intent.keyed_by)
        self._manifest, self._change = manifest, manifest.change(version, self._columns)
        self._first_origin = sum(each.origins for each in manifest.versions)
        version.span = intent.span
        _check_exact(transaction, recasts(manifest, version))
        version.serial = transaction.serial
        pairs = zip(manifest.columns, self._columns, strict=False)
        shared = [(old, new) for old, new in pairs if old.kind != "empty"]
        is_checked = shared and not intent.allows_repeats
        self._sample = Sample(list(files), shared, intent.span) if is_checked else None

    def run(self, lookup: Lookup, builders: Builders, progress: Progress) -> Loaded:
        transaction, reader, change = self._transaction, self._reader, self._change
        scratch = scratch_folder(transaction.scratch)
        dictionaries = Dictionaries(scratch, strict=True)
        with ExitStack() as stack:
            paths = [scratch / str(shard) for shard in range(transaction.shards)]
            files = [stack.enter_context(path.open("w+b")) for path in paths]
            helper = stack.enter_context(ThreadPoolExecutor(1))
            spills = [Spill(file, helper, RUN_BYTES // len(files)) for file in files]
            self._read(spills, dictionaries)
            if change.version.origins:
                self._take_partitions(lookup, dictionaries)
            if self._sample and not self._intent.is_static:
                refuse_duplicates(self._sample, lookup, change, self._manifest)
            places, report = change.places, partial(progress, "build")
            change.segments = [
                build_segment(
                    transaction.scratch, self._parts(spill), places, dictionaries, report, builders
                )
                for spill in spills
            ]
        if repeats := change.version.events - sum(meta.events for meta in change.segments if meta):
            change.version.events -= repeats
            self._warn(
                f"{repeats:,} rows were left out, as a later row has the same {reader.user}."
            )
        change.version.made_us = now_us()
        if transaction.manifests:
            transaction.commit(change)
        else:
            begin_table(transaction, self._table, reader.user, change)
        return Loaded(
            self._table, change.number, change.version.events,
            sum(manifest.displaced for manifest in transaction.manifests), reader.skipped,
            reader.first_skipped or None, shown(self._columns), reader.warnings,
        )  # fmt: skip

    def _parts(self, spill: Spill) -> list[Callable[[], Events]]:
        parts = spill.parts()
        return [partial(_newest_rows, part) for part in parts] if self._intent.is_static else parts

    def _read(self, spills: list[Spill], dictionaries: Dictionaries) -> None:
        change, version, span = self._change, self._change.version, self._intent.span
        keys = version.keys if version.columns else self._manifest.shape_at(change.number).keys
        arrival = version.serial * SERIAL_STEP + change.number
        hidden = hidden_keys(self._transaction.tombstones)
        forgotten = outside = 0
        for rows in self._reader.rows():
            file, events = self._numbers[rows.source], Events(user_keys(rows.users), rows.columns)
            if self._intent.is_static:
                events.columns = {NO_TIME.name: np.full(len(rows.users), ALWAYS), **rows.columns}
            events = events.only(~among(events.keys, hidden))
            version.events += (count := len(events.keys))
            forgotten += len(rows.users) - count
            outside += count - within(events.times, span).sum() if span else 0
            if self._sample:
                self._sample.add(file, events)
            events.columns = {keys.get(name, name): each for name, each in events.columns.items()}
            events.columns[ARRIVAL] = np.full(count, arrival)
            if version.origins:
                events.columns[ORIGIN] = np.full(count, self._first_origin + file)
                self._times.add(file, events.times)
            owners = shards_of(events.keys, len(spills)) if len(spills) > 1 else None
            for shard, spill in enumerate(spills):
                spill.add(events if owners is None else events.only(owners == shard))
            for name, pairs in rows.words.items():
                place = None if name is None else change.places[keys.get(name, name)]
                dictionaries.add(words_name(place) if place else USER_WORDS, pairs)
        if forgotten:
            self._warn(f"{forgotten:,} events were left out, as their users are forgotten.")
        if outside and not (version.origins or version.partition):  # a rerun would replace those
            self._warn(f"{outside:,} events lie outside the replaced span, and were added.")

    def _take_partitions(self, lookup: Lookup, dictionaries: Dictionaries) -> None:
        """Records this load's files, and has the change drop those that they replace."""
        change, files, name = self._change, self._files, self._intent.partition
        new = partitions.origins_of(files, self._times)
        words = [self._first_origin + np.arange(len(new)), list(map(write_origin, new))]
        dictionaries.add(words_name(change.places[ORIGIN]), pa.record_batch(words, WORDS))
        gone = partitions.superseded(files, new, stored := lookup.origins, bool(name))
        sources = {"", *(file.source for file in files)}
        foreign = {n: stored[n] for n in sorted(gone) if stored[n].source not in sources}
        if foreign and not (name or self._intent.span):
            if self._intent.allows_repeats:
                gone -= foreign.keys()
            else:
                self._check_same_source(lookup, foreign)
        change.origins = sorted(gone)
        loads = self._manifest.named_loads(self._manifest.version)
        unfiled = (k for k, n in loads.items() if not self._manifest.versions[n - 1].origins)
        change.version.dropped_loads = partitions.superseded_loads(files, unfiled)
        kept = (origin for number, origin in stored.items() if number not in gone)
        if name not in loads and (others := partitions.kept_namesakes(files, kept, bool(name))):
            self._warn(
                f"A stored partition {others[-1]} covers other times, or came from another folder, "
                "so it was kept."
            )

    def _check_same_source(self, lookup: Lookup, foreign: dict[int, Origin]) -> None:
        """`cleaned/day=X` takes the place of `raw/day=X`, but `app/day=X` not of `web/day=X`."""
        spreads = [origin.folder_times for origin in foreign.values()]
        span = min(each.early for each in spreads), max(each.late for each in spreads) + 1
        old = Replaced(NOTHING, np.array(list(foreign)), None, 0)
        if not (self._sample and is_same_again(self._sample, lookup, old, span)):
            first = next(iter(foreign.values()))
            raise MutoscopeError(
                f"Nothing was loaded, as the partition {first.partition} of {self._table} came "
                f"from a folder called {first.source}, and has other events. If this is another "
                "source, pass --allow-repeats this once to keep both. To replace it, pass "
                f"--partition {first.partition}, or --replace-from and --replace-until."
            )

    def _warn(self, warning: str) -> None:
        self._reader.warnings.append(warning)


def _newest_rows(part: Callable[[], Events]) -> Events:
    events = part()
    return events.only(~superseded(events))


def _check_exact(transaction: Transaction, pairs: list[tuple[Column, Column]]) -> None:
    if not (keys := [old.name for old, new in pairs if new.kind == "float"]):
        return
    transaction.commit(None)  # only segments know their values' range
    inexact = {
        n for manifest in transaction.manifests for meta in manifest.segments for n in meta.inexact
    }
    for key in inexact.intersection(keys):
        raise MutoscopeError(
            f"The column {name_of(key)} now has fractions, but it holds integers that a float "
            "would round."
        )
