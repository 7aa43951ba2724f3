"""Adds event files to a table, as one new version."""

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.files.finding import Paths, open_sources
from mutoscope.sequences.files.reader import Reader
from mutoscope.sequences.files.source import ReadOptions
from mutoscope.sequences.layout import manifest as manifests
from mutoscope.sequences.layout.ids import user_keys
from mutoscope.sequences.layout.manifest import ARRIVAL, ARRIVAL_GROUP, TIME_GROUP, Load, Manifest
from mutoscope.sequences.layout.segment import USER_WORDS, words_name
from mutoscope.sequences.writing.build import Progress, build_segment
from mutoscope.sequences.writing.change import changing, scratch_folder
from mutoscope.sequences.writing.compaction import Rewriter
from mutoscope.sequences.writing.events import Events
from mutoscope.sequences.writing.spill import Spill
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


def load_events(
    events: Paths | pa.Table,
    store: str | os.PathLike[str],
    table: str,
    *,
    user: str | None = None,
    time: str | None = None,
    partition: str | None = None,
    progress: Progress = lambda *_: None,
    **reading: Any,
) -> Loaded:
    """Loads files, or an Arrow table. `reading` takes the other flags of `events load`."""
    folder = manifests.table_folder(Path(store), table)
    if partition is not None and not (partition.strip() and partition.isprintable()):
        raise MutoscopeError(f"{partition!r} is no partition name.")
    with changing(folder, progress):
        manifest = manifests.read_manifest(folder) or Manifest(table, secrets.token_hex(8), "")
        before = manifest.schema(manifest.version).columns
        user, time = user or manifest.user, time or (before[0].name if before else "")
        if not (user and time):
            raise MutoscopeError("A table's first load needs --user and --time.")
        options, scratch = ReadOptions(user=user, time=time, **reading), scratch_folder(folder)
        reader = Reader(open_sources(events, options, scratch), options, before, progress)
        manifest.user = manifest.user or reader.user
        _place(reader.columns, manifest)
        arrived, segment = _build(reader, manifest, folder, progress)

        rewriter, replaced = Rewriter(folder, manifest, progress), 0
        for number, load in enumerate(manifest.loads, 1):
            if partition is not None and load.partition == partition and not load.replaced_in:
                rewriter.set_apart(number)
                load.replaced_in = manifest.version + 1
                replaced = load.arrived - manifest.arrived(number - 1)
        pairs = zip(before, reader.columns, strict=False)
        if widened := [a.name for a, b in pairs if (a.kind, b.kind) == ("integer", "float")]:
            rewriter.widen(widened)

        count = arrived - manifest.arrived(manifest.version)
        columns = reader.columns
        if manifest.segments:  # their events have no value for a new column
            new = (msgspec.structs.replace(c, has_missing=True) for c in columns[len(before) :])
            columns = [*columns[: len(before)], *new]
        manifest.loads.append(
            Load(arrived, partition, columns=None if columns == before else columns)
        )
        manifest.segments += [segment] if segment else []
        rewriter.merge_tiers()
        manifests.write_manifest(folder, manifest)
    types = {column.name: column.type for column in columns}
    skipped = (reader.skipped, reader.first_skipped or None)
    return Loaded(table, manifest.version, count, replaced, *skipped, types, reader.warnings)


def _place(columns: list[Column], manifest: Manifest) -> None:
    """Nearly every scan wants the time and one more column, so the first shares its values."""
    places = manifest.places
    if not places:
        places |= {columns[0].name: (TIME_GROUP, 0), ARRIVAL: (ARRIVAL_GROUP, 0)}
        for column in [c for c in columns[1:] if not c.is_list and c.kind != "empty"][:1]:
            places[column.name] = (TIME_GROUP, 1)
    for column in columns:
        places.setdefault(column.name, (max(places.values())[0] + 1, 0))


def _build(
    reader: Reader, manifest: Manifest, folder: Path, progress: Progress
) -> tuple[int, manifests.SegmentFacts | None]:
    arrived, scratch = manifest.arrived(manifest.version), scratch_folder(folder)
    dictionaries, places = Dictionaries(scratch), manifest.places
    with (scratch / "spill").open("w+b") as file, ThreadPoolExecutor(1) as helper:
        spill = Spill(file, helper)
        for rows in reader.rows():
            numbers = np.arange(arrived, arrived := arrived + len(rows.users))
            spill.add(Events(user_keys(rows.users), {**rows.columns, ARRIVAL: numbers}))
            for name, pairs in rows.words.items():
                dictionaries.add(USER_WORDS if name is None else words_name(places[name]), pairs)
        loads, report = [manifest.version + 1], partial(progress, "build")
        return arrived, build_segment(folder, loads, spill.parts(), places, dictionaries, report)
