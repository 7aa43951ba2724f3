"""Keeps the tallies of events that leave the segments, in the files that scan/tallies.py reads."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from mutoscope.durability import make_durable
from mutoscope.protocol.limits import MAX_MIN_COUNT
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.columns import folded_name
from mutoscope.sequences.files import damaged, new_name, scratch_folder
from mutoscope.sequences.manifest import Manifest, TalliesMeta
from mutoscope.sequences.scan.snapshot import TableCache
from mutoscope.sequences.scan.tallies import (
    DROPPED,
    TALLY,
    USERS,
    file_name,
    tally,
    write_order,
)
from mutoscope.sequences.segment.builder import checksum
from mutoscope.sequences.segment.reader import Readable, Segment
from mutoscope.sequences.sources.sql import Database, literal
from mutoscope.sequences.values import Ints, among


class Loss(NamedTuple):
    """These stored columns of these users' events are about to go, or else the whole events."""

    manifest: Manifest
    segment: Readable
    keys: Ints
    columns: list[Column]
    is_whole: bool = True


def forgotten_in(manifest: Manifest, segments: Sequence[Readable], hidden: Ints) -> list[Loss]:
    found = ((segment, hidden[among(hidden, segment.keys)]) for segment in segments)
    return [Loss(manifest, each, keys, manifest.stored) for each, keys in found if len(keys)]


def expiring(table: Path, manifest: Manifest, oldest: int) -> list[Loss]:
    """What goes with the versions before `oldest`."""
    stored, kept = manifest.stored, replace(manifest, oldest=oldest).stored
    columns, losses = [c for c in stored if c not in kept and is_tallied(c)], []
    for meta in manifest.segments:
        if (is_whole := (meta.until or oldest + 1) <= oldest) or columns:
            segment = Segment(table, meta)
            losses.append(
                Loss(manifest, segment, segment.keys, stored if is_whole else columns, is_whole)
            )
    return losses


def is_tallied(column: Column) -> bool:
    """Times and embeddings hardly repeat, so their tallies would be as large as the events."""
    return column.kind not in ("time", "empty") and not (column.is_list and column.kind == "float")


class TalliesBuilder:
    """Makes a table's next folder of tallies. The `unnumbered` users' events do not count."""

    def __init__(self, table: Path, unnumbered: Ints) -> None:
        self._table, self._unnumbered = table, unnumbered
        self._scratch = scratch_folder(table)
        self._database = Database(self._scratch)
        self._sources: dict[str, list[Path]] = {}
        self._is_new: set[str] = set()
        self._has_order = False

    def carry(self, table: Path, meta: TalliesMeta | None) -> None:
        """Takes in the files that a table, or one of its old shards, has."""
        if meta is None:
            return
        for file, expected in meta.checksums.items():
            if checksum(path := table / meta.name / file) != expected:
                raise damaged(path)
            if file.startswith("counts") or file not in self._sources:
                self._sources.setdefault(file, []).append(path)
        self._has_order |= meta.has_order

    def keep_order(self, folders: list[Path]) -> None:
        """Sorts the baseline, which takes every shard's folder before any has lost an event."""
        if self._has_order:
            return
        shards = [state for folder in folders if (state := TableCache(folder).state())]
        if not shards or not shards[0].baseline.version:
            return
        columns = filter(is_tallied, shards[0].manifest.columns_at(shards[0].baseline.version))
        for name in (USERS, *(folded_name(column.name) for column in columns)):
            path = self._scratch / (file := file_name("order", name))
            write_order(shards, self._unnumbered, name, path)
            self._sources[file] = [path]
        self._has_order = True

    def add(self, losses: list[Loss]) -> None:
        for manifest, segment, keys, columns, is_whole in losses:
            assert manifest.baseline
            keys, columns = keys[~among(keys, self._unnumbered)], list(filter(is_tallied, columns))
            for name in {folded_name(column.name) for column in columns}.union([USERS] * is_whole):
                for page in tally(manifest, manifest.baseline, segment, keys, name, columns):
                    sources = self._sources.setdefault(file := file_name("counts", name), [])
                    sources.append(self._scratch / f"{file}.{len(sources)}")
                    pq.write_table(pa.table(list(page), TALLY), sources[-1])
                    self._is_new.add(file)

    def finish(self) -> TalliesMeta | None:
        """None if there are no tallies. No reader sees the folder until a manifest names it."""
        if not self._sources:
            self._scratch.rmdir()
            return None
        meta = TalliesMeta(new_name("tallies"), {}, self._has_order)
        (folder := self._table / meta.name).mkdir()
        for file, sources in self._sources.items():
            if file in self._is_new or len(sources) > 1:
                self._merge(sources, folder / file)
            else:
                shutil.copyfile(sources[0], folder / file)
            meta.checksums[file] = checksum(folder / file)
        make_durable(*folder.iterdir(), folder)
        shutil.rmtree(self._scratch)
        return meta

    def _merge(self, sources: list[Path], path: Path) -> None:
        # A user's later moments would tell which values were theirs.
        most = 1 if path.name == file_name("counts", USERS) else MAX_MIN_COUNT
        query = f"""
            SELECT * FROM (
                SELECT hash, moment, sum(count)::BIGINT AS count
                FROM read_parquet([{", ".join(map(literal, sources))}]) GROUP BY ALL
            )
            WINDOW so_far AS (PARTITION BY hash, moment = {DROPPED} ORDER BY moment)
            QUALIFY sum(count) OVER so_far - count < {most}
            ORDER BY hash, moment
        """
        with self._database.cursor() as duck:
            duck.sql(query).write_parquet(str(path.absolute()), compression="zstd")
