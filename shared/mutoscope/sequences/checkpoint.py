"""A table's files at one moment, their checked copy to anywhere, and adopting such a copy."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
from xxhash import xxh3_64, xxh3_64_hexdigest

from mutoscope.durability import make_durable
from mutoscope.errors import Damaged
from mutoscope.sequences.files import FILE_NAME, damaged, encode_envelope, link_folder, new_name
from mutoscope.sequences.log.format import LAST_COMMAND, read_frames
from mutoscope.sequences.manifest import (
    MANIFEST,
    Manifest,
    NoTable,
    TalliesMeta,
    read_manifest,
    write_manifest,
)
from mutoscope.sequences.segment.format import SegmentMeta
from mutoscope.sequences.tombstones import TOMBSTONES, add_tombstones, read_tombstones

PIECE_BYTES = 900_000
Opener = Callable[[str], AbstractContextManager[Any]]


class Files(Protocol):
    """`files` has each one's size and checksum, by its path within a table's folder."""

    files: dict[str, tuple[int, str]]

    def pieces(self, name: str) -> Iterator[bytes]: ...


class Checkpoint:
    """Holds files as memory maps, so that they outlast a compaction. It takes no lock."""

    def __init__(self) -> None:
        self.files: dict[str, tuple[int, str]] = {}
        self._contents: dict[str, Any] = {}

    @classmethod
    def of(cls, table: Path, whole: bool = True) -> "Checkpoint":
        """Unless `whole`, only its manifest and its tombstones."""
        while manifest := read_manifest(table):
            checkpoint, fault = cls(), None
            try:
                if whole:
                    checkpoint._add_events(table, manifest)
            except (FileNotFoundError, Damaged) as error:
                fault = error
            if manifest == read_manifest(table):
                if fault:
                    raise fault if isinstance(fault, Damaged) else damaged(table, fault)
                checkpoint.add(TOMBSTONES, encode_envelope(read_tombstones(table)))
                checkpoint.add(MANIFEST, encode_envelope(manifest))
                return checkpoint
        raise NoTable(table.parent, table.name)

    def add(self, name: str, content: Any, checksum: str | None = None) -> None:
        self._contents[name] = content
        self.files[name] = len(content), checksum or xxh3_64_hexdigest(content)

    def add_segment(self, parent: Path, meta: SegmentMeta | TalliesMeta) -> None:
        for name, checksum in meta.checksums.items():
            content = pa.memory_map(str(parent / meta.name / name)).read_buffer()
            self.add(f"{meta.name}/{name}", content, checksum)

    def piece(self, name: str, offset: int) -> bytes:
        return bytes(memoryview(self._contents[name])[offset : offset + PIECE_BYTES])

    def pieces(self, name: str) -> Iterator[bytes]:
        return (self.piece(name, at) for at in range(0, self.files[name][0], PIECE_BYTES))

    def _add_events(self, table: Path, manifest: Manifest) -> None:
        for meta in manifest.folders:
            self.add_segment(table, meta)
        if (live := table / manifest.live).exists():
            ends = {live / str(manifest.log_number): 0}
            ends |= {path: end for _, path, end in read_frames(live, manifest)}
            for number in range(manifest.log_number, max(int(path.name) for path in ends) + 1):
                end = ends.get(path := live / str(number), 0)
                frames = pa.memory_map(str(path)).read_buffer(end) if end else b""
                self.add(f"{live.name}/{number}", frames)
            for path in (p for p in live.iterdir() if p.match("seen-*") or p.name == LAST_COMMAND):
                with suppress(FileNotFoundError):
                    self.add(f"{live.name}/{path.name}", path.read_bytes())


def copy_files(source: Files, opener: Opener, on_bytes: Callable[[int], object] = bool) -> None:
    for name, (_, checksum) in source.files.items():
        if not FILE_NAME.fullmatch(name):
            raise damaged("The list of files", f"{name!r} is no name of a table's file")
        digest = xxh3_64()
        with opener(name) as file:
            for piece in source.pieces(name):
                digest.update(piece)
                file.write(piece)
                on_bytes(len(piece))
        if digest.hexdigest() != checksum:
            raise damaged(name)


def into(folder: Path, cached: bool = True) -> Opener:
    """Unless `cached`, the copy does not push what readers need out of the page cache."""

    @contextmanager
    def opened(name: str) -> Iterator[Any]:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if not cached and sys.platform == "linux":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        make_durable(*path.parents[: name.count("/") + 2])

    return opened


def adopt(table: Path, source: Path) -> None:
    """Makes the table what another folder on its disk holds. Whoever was forgotten stays so."""
    manifest = read_manifest(source)
    assert manifest
    for meta in manifest.folders:
        old, meta.name = meta.name, new_name("tallies" if meta is manifest.tallies else "segment")
        link_folder(source / old, table / meta.name)
    old, manifest.live = manifest.live, new_name("live")
    if (source / old).exists():
        link_folder(source / old, table / manifest.live)
    if (tombstones := read_tombstones(source)).forgotten or tombstones.backups:
        add_tombstones(table, tombstones)
    write_manifest(table, manifest)
