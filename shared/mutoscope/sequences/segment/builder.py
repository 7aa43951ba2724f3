"""Builds a segment: its SST files in parallel and its dictionaries, then verifies and ingests."""

import hashlib
import mmap
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from rocksdict import IngestExternalFileOptions, Rdict, SstFileWriter
from xxhash import xxh3_64

from mutoscope.durability import make_durable
from mutoscope.errors import MutoscopeError
from mutoscope.sequences.columns import WORDS, Places
from mutoscope.sequences.events import Events
from mutoscope.sequences.files import damaged, new_name
from mutoscope.sequences.segment.format import (
    CHUNK,
    DATABASE,
    DIRECTORY,
    USER_WORDS,
    SegmentMeta,
    add_part,
    chunk_values,
    directory_of,
    meta_of,
    rocks_options,
    words_name,
)
from mutoscope.sequences.sources.sql import connect_duckdb, literal
from mutoscope.sequences.values import Ints, distinct, streams, users_of_keys

BATCH_ROWS = 250_000
HELD_BYTES = 1_000_000  # sorting so little takes less than starting DuckDB does
THREADS = min(os.cpu_count() or 1, 4)  # each holds a part, which takes about 100 MB


class _Pile:
    """Rows in memory, or in a Parquet file once they are many."""

    def __init__(self, path: Path) -> None:
        self.held: list[pa.RecordBatch] = []
        self.is_spilled = False
        self._path, self._held_bytes = path, 0

    def add(self, rows: pa.RecordBatch) -> None:
        self.held.append(rows)
        self._held_bytes += rows.nbytes
        if self._held_bytes > HELD_BYTES:
            self._spill()

    def as_sql(self) -> str:
        self._spill()
        self._file.close()
        return f"read_parquet({literal(self._path)})"

    def _spill(self) -> None:
        if not self.is_spilled:
            self._file = pq.ParquetWriter(self._path, self.held[0].schema, use_dictionary=False)
        if self.held:
            self._file.write_table(pa.Table.from_batches(self.held))
        self.held, self._held_bytes, self.is_spilled = [], 0, True


class Dictionaries:
    """Takes pairs of id and text in any order, with repeats, under each dictionary's file name.

    A segment gets only the words that it uses, so none outlives its events. Of two texts with one
    hash, a `strict` one refuses both, and with another the first in order counts.
    """

    def __init__(self, scratch: Path, strict: bool) -> None:
        self._scratch, self._strict = scratch, strict
        self._pairs: dict[str, _Pile] = {}
        self._used: dict[str, _Pile] = {}

    @property
    def names(self) -> list[str]:
        return list(self._pairs)

    def add(self, name: str, pairs: pa.RecordBatch) -> None:
        if len(pairs):
            self._pairs.setdefault(name, _Pile(self._scratch / name)).add(pairs.cast(WORDS))

    def use(self, ids: dict[str, Ints]) -> None:
        for name, some in ids.items():
            pile = self._used.setdefault(name, _Pile(self._scratch / f"{name}.used"))
            pile.add(pa.record_batch({"id": some}))

    def write(self, folder: Path) -> None:
        """Writes what was used since the last call."""
        for name, used in self._used.items():
            previous = pa.RecordBatch.from_pylist([], WORDS)
            with pa.ipc.new_file(str(folder / name), WORDS) as file:
                for batch in filter(len, self._sorted(self._pairs[name], used)):
                    if self._strict:
                        _check_distinct(pa.concat_batches([previous[-1:], batch.cast(WORDS)]))
                    file.write_batch(previous := batch.cast(WORDS))
        self._used = {}

    def _sorted(self, pairs: _Pile, used: _Pile) -> Iterator[pa.RecordBatch]:
        if not (pairs.is_spilled or used.is_spilled):
            table, ids = pa.Table.from_batches(pairs.held), pa.concat_batches(used.held)["id"]
            table = table.filter(pc.is_in(table["id"], ids)).sort_by(
                [(n, "ascending") for n in WORDS.names]
            )
            for batch in filter(len, table.combine_chunks().to_batches()):
                is_repeat = pc.and_(*(pc.equal(each[1:], each[:-1]) for each in batch.columns))
                yield batch.filter(np.append(True, ~is_repeat.to_numpy(False)))
            return
        wanted = f"id IN (SELECT id FROM {used.as_sql()})"
        query = f"SELECT DISTINCT * FROM {pairs.as_sql()} WHERE {wanted} ORDER BY 1, 2"
        with connect_duckdb(self._scratch) as duck:
            yield from duck.sql(query).to_arrow_reader(BATCH_ROWS)


def _check_distinct(pairs: pa.RecordBatch) -> None:
    for at in np.flatnonzero(np.diff(pairs["id"].to_numpy()) == 0):
        first, second = pairs["text"][at : at + 2].to_pylist()
        raise MutoscopeError(
            f"{first!r} and {second!r} have the same 64-bit hash, so the store could not tell them "
            "apart. Rename one."
        )


class Task(NamedTuple):
    """One part to build. `events` gives them sorted, and `worded` are the dictionaries in use."""

    events: Callable[[], Events]
    number: int
    places: Places
    worded: list[str]


class Part(NamedTuple):
    checksum: str
    meta: SegmentMeta
    directory: tuple[Ints, ...]
    used: dict[str, Ints]  # for each dictionary, the ids that the part holds


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()


def build_part(task: Task, path: Path) -> Part | None:
    """Writes one SST file, unless there are no events."""
    events, places, openings = task.events(), task.places, []
    if not len(events.keys):
        return None
    try:
        writer = SstFileWriter(rocks_options())
        writer.open(str(path))
        for group, chunk, value in chunk_values(events, places):
            writer[(task.number << 48 | group << 32 | chunk).to_bytes(8)] = value
            openings.append((value[:64], len(value)))
        writer.finish()
    except Exception as error:  # rocksdict raises nothing more specific
        raise MutoscopeError(f"Cannot write {path}: {error}") from error
    meta, directory = meta_of(events, places), directory_of(events)
    in_file = _find_values(path, openings).reshape(len(meta.groups), -1).T.copy()
    ids = {words_name(places[name]): streams(each)[-1] for name, each in events.columns.items()}
    ids[USER_WORDS] = users_of_keys(directory[0])
    used = {name: distinct(ids[name]) for name in task.worded if name in ids}
    make_durable(path)  # here, the wait overlaps with other parts' work
    return Part(checksum(path), meta, (*directory, in_file), used)


class Builders(NamedTuple):
    """Where parts are built, and how many at once."""

    build: Callable[[Task, Path], Part | None] = build_part
    at_once: int = THREADS


HERE = Builders()


def _find_values(path: Path, openings: list[tuple[bytes, int]]) -> Ints:
    """Where each value begins, given its first bytes and its size. Readers check the answer."""
    starts, end = [], 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        for opening, size_bytes in openings:
            starts.append(mapped.find(opening, end))
            end = starts[-1] + size_bytes
    return np.array(starts, np.int64)


def build_segment(
    parent: Path,
    parts: Sequence[Callable[[], Events]],
    places: Places,
    dictionaries: Dictionaries,
    progress: Callable[[float], None],
    builders: Builders = HERE,
) -> SegmentMeta | None:
    """None if there are no events. No reader sees the segment until a manifest names it."""
    meta = SegmentMeta(name=new_name("segment"))
    (folder := parent / meta.name).mkdir()
    tasks = [Task(part, n, places, dictionaries.names) for n, part in enumerate(parts)]
    drafts = [folder / f"{task.number}.sst" for task in tasks]
    built: dict[Path, str] = {}
    inodes: list[int | None] = []  # ingesting renames the files
    with ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("wb")) for name in DIRECTORY]
        pool = ThreadPoolExecutor(builders.at_once)
        stack.callback(pool.shutdown, cancel_futures=True)
        for draft, part in zip(drafts, pool.map(builders.build, tasks, drafts), strict=True):
            if part:
                keys, spans, *others = part.directory
                spans = spans + np.array([1, 1, 0, 0]) * CHUNK * sum(meta.parts)
                for file, array in zip(files, (keys, spans, *others), strict=True):
                    file.write(array.data)
                built[draft] = part.checksum
                add_part(meta, part.meta)
                dictionaries.use(part.used)
            else:
                meta.parts.append(0)
            inodes.append(draft.stat().st_ino if part else None)
            progress(len(meta.parts) / len(parts))
    if not built:
        shutil.rmtree(folder)
        return None
    dictionaries.write(folder)
    known = {path.stat().st_ino: digest for path, digest in built.items()}
    ingest(built, folder / DATABASE)
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    names = {path.stat().st_ino: str(path.relative_to(folder)) for path in paths}
    meta.checksums = {name: known.get(n) or checksum(folder / name) for n, name in names.items()}
    meta.files = [None if inode is None else names[inode] for inode in inodes]
    meta.size_bytes = sum(path.stat().st_size for path in paths)
    make_durable(*paths, folder / DATABASE, folder)
    return meta


def ingest(files: dict[Path, str], database: Path) -> None:
    """Moves SST files into a new database. RocksDB itself would accept one with a flipped bit."""
    for path, expected in files.items():
        if checksum(path) != expected:
            raise damaged(path)
    moving = IngestExternalFileOptions()
    moving.set_move_files(True)
    try:
        with Rdict(str(database), rocks_options()) as opened:
            opened.ingest_external_file(list(map(str, files)), moving)
    except Exception as error:
        raise MutoscopeError(f"Cannot write {database}: {error}") from error
    # The logs hold no event, and any handle writes the configuration anew.
    for path in (*database.glob("LOG*"), *database.glob("*.log"), *database.glob("*.json")):
        path.unlink()
