"""Builds a segment's files, its parts in parallel, and then verifies and ingests them."""

import hashlib
import mmap
import os
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rocksdict import IngestExternalFileOptions, Rdict, SstFileWriter
from xxhash import xxh3_64

from mutoscope.errors import MutoscopeError
from mutoscope.sequences.layout import blocks
from mutoscope.sequences.layout.ids import Ints, Lists, Values, offsets_of, ranges
from mutoscope.sequences.layout.manifest import SegmentFacts, damaged, make_durable
from mutoscope.sequences.layout.segment import CHUNK, DATABASE, DIRECTORY, MARK, rocks_options
from mutoscope.sequences.writing.events import Events
from mutoscope.sequences.writing.words import Dictionaries

Progress = Callable[[str, float | None], None]
Places = dict[str, tuple[int, int]]

THREADS = min(os.cpu_count() or 1, 4)  # each holds a part, which takes about 100 MB


class Part(NamedTuple):
    path: Path
    checksum: str
    events: int
    values: int
    groups: list[int]
    directory: tuple[Ints, Ints, Ints, Ints]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()


def write_part(events: Events, number: int, places: Places, folder: Path) -> Part:
    """One SST file, from sorted events."""
    count = len(events.keys)
    bounds = np.append(np.arange(0, count, CHUNK), count)
    groups: dict[int, list[tuple[blocks.Bytes, Ints]]] = {}
    for name in sorted(events.columns, key=places.__getitem__):
        groups.setdefault(places[name][0], []).extend(_encode(events.columns[name], bounds))
    path, openings = folder / f"{number}.sst", []
    try:
        writer = SstFileWriter(rocks_options())
        writer.open(str(path))
        for group, encoded in groups.items():
            views = [(packed.data, ends.tolist()) for packed, ends in encoded]
            for chunk in range(len(bounds) - 1):
                value = b"".join([data[ends[chunk] : ends[chunk + 1]] for data, ends in views])
                writer[(number << 48 | group << 32 | chunk).to_bytes(8)] = value
                openings.append((value[:64], len(value)))
        writer.finish()
    except Exception as error:  # rocksdict raises nothing more specific
        raise MutoscopeError(f"Cannot write {path}: {error}") from error

    starts = np.append(0, np.flatnonzero(events.keys[1:] != events.keys[:-1]) + 1)
    ends, times = np.append(starts[1:], count), events.times
    spans = np.stack([starts, ends, times[starts], times[ends - 1]], axis=1)
    marks = np.resize(times[::MARK], (len(bounds) - 1) * CHUNK // MARK)
    in_file = _find_values(path, openings).reshape(len(groups), -1).T.copy()
    directory = (events.keys[starts], spans, marks, in_file)
    make_durable(path)  # here, the wait overlaps with other parts' work
    return Part(path, checksum(path), count, events.values, list(groups), directory)


def _find_values(path: Path, openings: list[tuple[bytes, int]]) -> Ints:
    """Where each value begins, given its first bytes and its size. Readers check the answer."""
    starts, end = [], 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        for opening, size_bytes in openings:
            starts.append(mapped.find(opening, end))
            end = starts[-1] + size_bytes
    return np.array(starts, np.int64)


def _encode(values: Values, bounds: Ints) -> list[tuple[blocks.Bytes, Ints]]:
    if not isinstance(values, Lists):
        return [blocks.encode(values, bounds)]
    offsets, counts = values.offsets, np.diff(bounds) + 1
    within = offsets[ranges(bounds[:-1], counts)] - np.repeat(offsets[bounds[:-1]], counts)
    return [
        blocks.encode(values.lengths, bounds),
        blocks.encode(within, offsets_of(counts)),
        blocks.encode(values.values, offsets[bounds]),
    ]


def build_segment(
    table: Path,
    loads: list[int],
    parts: Sequence[Callable[[], Events]],
    places: Places,
    dictionaries: Dictionaries,
    progress: Callable[[float], None],
) -> SegmentFacts | None:
    """None if there are no events. No reader sees the segment until a manifest names it."""
    folder = table / f"segment-{secrets.token_hex(8)}"
    folder.mkdir()

    def build(number: int) -> Part | None:
        events = parts[number]()
        return write_part(events, number, places, folder) if len(events.keys) else None

    facts = SegmentFacts(folder.name, loads, 0, 0, [], [], [], {}, 0)
    built: dict[Path, str] = {}
    inodes: list[int | None] = []  # ingesting renames the files
    with ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("wb")) for name in DIRECTORY]
        pool = ThreadPoolExecutor(THREADS)
        stack.callback(pool.shutdown, cancel_futures=True)
        for part in pool.map(build, range(len(parts))):
            if part:
                part.directory[1][:, :2] += CHUNK * sum(facts.parts)
                for file, array in zip(files, part.directory, strict=True):
                    file.write(array.data)
                built[part.path], facts.groups = part.checksum, part.groups
                facts.events += part.events
                facts.values += part.values
            facts.parts.append(-(-part.events // CHUNK) if part else 0)
            inodes.append(part.path.stat().st_ino if part else None)
            progress(len(facts.parts) / len(parts))
    if not built:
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
    try:
        with Rdict(str(database), rocks_options()) as opened:
            opened.ingest_external_file(list(map(str, files)), moving)
    except Exception as error:
        raise MutoscopeError(f"Cannot write {database}: {error}") from error
    for log in database.glob("LOG*"):
        log.unlink()
