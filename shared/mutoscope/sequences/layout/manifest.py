"""`TABLE/manifest.json`: every load, and the segments that hold them. One swap commits a change.

Load n makes version n. Events are numbered as they arrive, so a load is a range of arrival
numbers, and an old version is the segments' events up to its own last number. That is why every
version can still be read after compaction, at no cost in space. A replaced load is kept in a
segment of its own, which only the versions that saw it read.
"""

import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Column, Schema

FORMAT = 1
NAME = "manifest.json"
ARRIVAL = ""  # the name of the hidden column of arrival numbers
TIME_GROUP, ARRIVAL_GROUP = 0, 1


class Load(Struct, omit_defaults=True):
    arrived: int  # how many events had arrived once this load had
    partition: str | None = None
    replaced_in: int | None = None
    columns: list[Column] | None = None  # if it changed them


class SegmentFacts(Struct):
    """`loads` are version numbers. Each part has a number of chunks, and an SST file if any."""

    name: str
    loads: list[int]
    events: int
    values: int
    groups: list[int]
    parts: list[int]
    files: list[str | None]
    checksums: dict[str, str]
    size_bytes: int


class Manifest(Struct):
    """`places` gives each column's group, which is a value in RocksDB, and its block in that."""

    table: str
    identity: str
    user: str
    loads: list[Load] = []
    places: dict[str, tuple[int, int]] = {}
    segments: list[SegmentFacts] = []

    @property
    def version(self) -> int:
        return len(self.loads)

    def arrived(self, version: int) -> int:
        return self.loads[version - 1].arrived if version else 0

    def is_visible(self, load: int, version: int) -> bool:
        return load <= version < (self.loads[load - 1].replaced_in or version + 1)

    def segments_at(self, version: int) -> list[SegmentFacts]:
        """Oldest first."""
        seen = (s for s in self.segments if any(self.is_visible(n, version) for n in s.loads))
        return sorted(seen, key=lambda segment: segment.loads[0])

    def schema(self, version: int) -> Schema:
        changes = (load.columns for load in reversed(self.loads[:version]) if load.columns)
        return Schema(self.table, self.identity, version, self.user, next(changes, []))


class _Envelope(Struct):
    format: int
    checksum: str = ""
    manifest: msgspec.Raw = msgspec.Raw()


def table_folder(store: Path, table: str) -> Path:
    if not re.fullmatch(r"\w[\w-]{0,63}", table, re.ASCII):
        raise MutoscopeError(f"{table!r} is no table name: use up to 64 letters, digits, - and _.")
    return store / table


def table_names(store: Path) -> list[str]:
    return sorted(path.parent.name for path in store.glob(f"*/{NAME}"))


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / NAME
    try:
        envelope = msgspec.json.decode(path.read_bytes(), type=_Envelope)
        if envelope.format != FORMAT:
            raise MutoscopeError(
                f"{path} has format {envelope.format}, and this release reads format {FORMAT}. "
                "Upgrade Mutoscope."
            )
        if xxh3_64_hexdigest(envelope.manifest) != envelope.checksum:
            raise damaged(path)
        return msgspec.json.decode(envelope.manifest, type=Manifest)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise damaged(path) from error


def write_manifest(folder: Path, manifest: Manifest) -> None:
    body, draft = msgspec.json.encode(manifest), folder / f"{NAME}.draft"
    envelope = _Envelope(FORMAT, xxh3_64_hexdigest(body), msgspec.Raw(body))
    draft.write_bytes(msgspec.json.encode(envelope))
    make_durable(draft, folder)
    draft.replace(folder / NAME)
    make_durable(folder, folder.parent)


def make_durable(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def damaged(path: Path, cause: object = "it fails its checksum") -> MutoscopeError:
    return MutoscopeError(f"{path} is damaged: {cause}.")
