"""Builds a segment's files, its parts in parallel, and then verifies and ingests them."""

import hashlib
import mmap
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rocksdict import IngestExternalFileOptions, Rdict, SstFileWriter
from xxhash import xxh3_64

from mutoscope.errors import MutoscopeError
from mutoscope.sequences.layout.events import Events
from mutoscope.sequences.layout.manifest import Places, SegmentFacts, new_name
from mutoscope.sequences.layout.part import add_part, chunk_values, directory_of, facts_of
from mutoscope.sequences.layout.sealed import damaged, make_durable
from mutoscope.sequences.layout.segment import (
    CHUNK,
    DATABASE,
    DIRECTORY,
    USER_WORDS,
    rocks_options,
    words_name,
)
from mutoscope.sequences.values import Ints, distinct, streams, users_of_keys
from mutoscope.sequences.writing.words import Dictionaries

Progress = Callable[[str, float | None], None]

THREADS = min(os.cpu_count() or 1, 4)  # each holds a part, which takes about 100 MB


class Task(NamedTuple):
    """One part to build. `events` gives them sorted, and `worded` are the dictionaries in use."""

    events: Callable[[], Events]
    number: int
    places: Places
    worded: list[str]


class Part(NamedTuple):
    checksum: str
    facts: SegmentFacts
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
    facts, directory = facts_of(events, places), directory_of(events)
    in_file = _find_values(path, openings).reshape(len(facts.groups), -1).T.copy()
    ids = {words_name(places[name]): streams(each)[-1] for name, each in events.columns.items()}
    ids[USER_WORDS] = users_of_keys(directory[0])
    used = {name: distinct(ids[name]) for name in task.worded if name in ids}
    make_durable(path)  # here, the wait overlaps with other parts' work
    return Part(checksum(path), facts, (*directory, in_file), used)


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
) -> SegmentFacts | None:
    """None if there are no events. No reader sees the segment until a manifest names it."""
    facts = SegmentFacts(name=new_name("segment"))
    (folder := parent / facts.name).mkdir()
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
                spans = spans + np.array([1, 1, 0, 0]) * CHUNK * sum(facts.parts)
                for file, array in zip(files, (keys, spans, *others), strict=True):
                    file.write(array.data)
                built[draft] = part.checksum
                add_part(facts, part.facts)
                dictionaries.use(part.used)
            else:
                facts.parts.append(0)
            inodes.append(draft.stat().st_ino if part else None)
            progress(len(facts.parts) / len(parts))
    if not built:
        shutil.rmtree(folder)
        return None
    dictionaries.write(folder)
    known = {path.stat().st_ino: digest for path, digest in built.items()}
    ingest(built, folder / DATABASE)
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    names = {path.stat().st_ino: str(path.relative_to(folder)) for path in paths}
    facts.checksums = {name: known.get(n) or checksum(folder / name) for n, name in names.items()}
    facts.files = [None if inode is None else names[inode] for inode in inodes]
    facts.size_bytes = sum(path.stat().st_size for path in paths)
    make_durable(*paths, folder / DATABASE, folder)
    return facts


def ingest(files: dict[Path, str], database: Path) -> None:
    """Moves SST files into a new database. RocksDB itself would accept one with a flipped bit."""
    for path, expected in files.items():
        if checksum(path) != expected:
            raise damaged(path)
    moving = IngestExternalFileOptions()
    moving.set_move_files(True)
    (options := rocks_options()).set_max_open_files(20)  # RocksDB's least: nothing is read here
    options.set_table_cache_num_shard_bits(0)
    try:
        with Rdict(str(database), options) as opened:
            opened.ingest_external_file(list(map(str, files)), moving)
    except Exception as error:
        raise MutoscopeError(f"Cannot write {database}: {error}") from error
    # The logs hold no event, and even a read-only handle writes the configuration anew.
    for path in (*database.glob("LOG*"), *database.glob("*.log"), *database.glob("*.json")):
        path.unlink()
