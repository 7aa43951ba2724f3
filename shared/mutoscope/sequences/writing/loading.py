"""Adds event files to a table, as one new version."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import new_identity
from mutoscope.protocol.sequences import Key
from mutoscope.sequences.files.reader import Reader
from mutoscope.sequences.layout import manifest as manifests
from mutoscope.sequences.layout.events import Events
from mutoscope.sequences.layout.ids import among, shards_of, user_keys
from mutoscope.sequences.layout.manifest import ARRIVAL, SERIAL_STEP, Change, Manifest, Version
from mutoscope.sequences.layout.notes import add_note, hidden_keys
from mutoscope.sequences.layout.segment import USER_WORDS, words_name
from mutoscope.sequences.writing.build import Builders, Progress, build_segment
from mutoscope.sequences.writing.change import scratch_folder
from mutoscope.sequences.writing.rewriter import widened
from mutoscope.sequences.writing.spill import Spill
from mutoscope.sequences.writing.target import Turn
from mutoscope.sequences.writing.words import Dictionaries


@dataclass(frozen=True)
class Loaded:
    """`replaced` counts the events of the earlier load under the same partition's name."""

    table: str
    version: int
    events: int
    replaced: int
    skipped: int
    first_skipped: str | None
    columns: dict[str, str]
    warnings: list[str]


def load(
    turn: Turn,
    table: str,
    reader: Reader,
    partition: str | None,
    keyed_by: Key | None,
    builders: Builders,
    progress: Progress,
) -> Loaded:
    manifest = turn.manifests[0] if turn.manifests else Manifest(table=table, identity="")
    if manifest.version + 1 >= SERIAL_STEP:
        raise MutoscopeError(f"A table has at most {SERIAL_STEP - 1:,} versions. Export this one.")
    columns = [msgspec.structs.replace(column, has_missing=False) for column in reader.columns]
    if names := widened(manifest.columns, columns):
        _check_exact(turn, names)
    version = Version(
        0, turn.serial, 0, partition, None, None if columns == manifest.columns else columns
    )
    version.keyed_by = keyed_by
    change = Change(manifest.version + 1, version, manifests.place(columns, manifest.places))
    if forgotten := _build(reader, change, turn, builders, progress):
        reader.warnings.append(f"{forgotten:,} events were left out, as their users are forgotten.")
    earlier = (v for v in manifest.versions if partition and v.partition == partition)
    replaced = sum(each.events for each in earlier if not each.replaced_in)
    version.made_us = manifests.now_us()
    if turn.manifests:
        turn.commit(change)
    else:
        turn.replace(_first_version(table, reader.user, change, turn))
    types = {column.name: column.type for column in columns}
    skipped = (reader.skipped, reader.first_skipped or None)
    return Loaded(table, change.number, version.events, replaced, *skipped, types, reader.warnings)


def _check_exact(turn: Turn, names: list[str]) -> None:
    turn.commit(None)  # only segments know their values' range
    inexact = {
        n for manifest in turn.manifests for facts in manifest.segments for n in facts.inexact
    }
    for name in inexact.intersection(names):
        raise MutoscopeError(
            f"The column {name} now has fractions, but it holds integers that a float would round."
        )


def _build(
    reader: Reader, change: Change, turn: Turn, builders: Builders, progress: Progress
) -> int:
    """Gives the change its segments. Returns how many events were of forgotten users."""
    scratch, places, hidden = scratch_folder(turn.scratch), change.places, hidden_keys(turn.notes)
    arrival, forgotten = turn.serial * SERIAL_STEP + change.number, 0
    dictionaries = Dictionaries(scratch, strict=True)
    with ExitStack() as stack:
        files = [stack.enter_context((scratch / str(n)).open("w+b")) for n in range(turn.shards)]
        helper = stack.enter_context(ThreadPoolExecutor(1))
        spills = [Spill(file, helper) for file in files]
        for rows in reader.rows():
            keys = user_keys(rows.users)
            events = Events(keys, {**rows.columns, ARRIVAL: np.full(len(keys), arrival)})
            events = events.only(~among(keys, hidden))
            forgotten += len(keys) - len(events.keys)
            change.version.events += len(events.keys)
            owners = shards_of(events.keys, turn.shards) if turn.shards > 1 else None
            for shard, spill in enumerate(spills):
                spill.add(events if owners is None else events.only(owners == shard))
            for name, pairs in rows.words.items():
                dictionaries.add(USER_WORDS if name is None else words_name(places[name]), pairs)
        report = partial(progress, "build")
        change.segments = [
            build_segment(turn.scratch, spill.parts(), places, dictionaries, report, builders)
            for spill in spills
        ]
    return forgotten


def _first_version(table: str, user: str, change: Change, turn: Turn) -> list[Path]:
    identity, folders = new_identity(turn.identity), []
    for shard, facts in enumerate(change.segments):
        folders.append(folder := scratch_folder(turn.scratch))
        manifest = Manifest(table=table, identity=identity, user=user, shard=(shard, turn.shards))
        manifest.versions, manifest.places = [change.version], change.places
        if facts:
            manifest.segments.append(facts)
            (turn.scratch / facts.name).rename(folder / facts.name)
        add_note(folder, turn.notes)
        manifests.write_manifest(folder, manifest)
    return folders
