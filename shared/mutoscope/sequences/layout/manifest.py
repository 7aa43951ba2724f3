"""`TABLE/manifest.json`: every version, and the segments that hold them. One swap commits a change.

Each event keeps its *arrival*, which orders events of the same time and says who may see it:

    arrival = serial * SERIAL_STEP + version

A live event has its record's serial, and no version. A loaded one has its load's version, and the
serial that the stream had reached by then. So any past state is the events within two limits, and
costs no space. Events that a version drops move to a segment that is read only `until` then.
"""

import os
import re
import secrets
import time
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import check_table
from mutoscope.protocol.sequences import Column, Key, Retention, Schema
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.layout.sealed import damaged, read_sealed, write_sealed
from mutoscope.sequences.layout.segment import DIRECTORY

NAME = "manifest.json"
ARRIVAL = ""  # the name of the hidden column of arrivals
TIME_GROUP, ARRIVAL_GROUP = 0, 1
SERIAL_STEP = 1_000_000  # a power of ten, which blocks divide out
OWN_NAME = re.compile(r"(segment|live)-[0-9a-f]{16}")
FILE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)

Places = dict[str, tuple[int, int]]
"""Each column's group, which is a value in RocksDB, and its block in that."""


class Version(Struct, omit_defaults=True):
    """A load, or else a trim by `retention`."""

    made_us: int
    serial: int
    events: int = 0
    partition: str | None = None
    replaced_in: int | None = None
    columns: list[Column] | None = None  # if it changed them
    retention: Retention | None = None
    keyed_by: Key | None = None  # if it said so


class SegmentFacts(Struct, kw_only=True):
    """Each part has a number of chunks, and an SST file if any. Pairs are a least and a most."""

    name: str
    events: int = 0
    values: int = 0
    arrivals: tuple[int, int] = (0, 0)
    loads: tuple[int, int] | None = None
    serials: tuple[int, int] | None = None  # of its live events
    until: int | None = None
    groups: list[int] = []
    gapless: list[str] = []  # the columns in which no value is missing
    inexact: list[str] = []  # those with a value that a float would round
    parts: list[int] = []
    files: list[str | None] = []
    checksums: dict[str, str] = {}
    size_bytes: int = 0

    def shows_any(self, token: Token) -> bool:
        return token.version < (self.until or token.version + 1) and any(
            pair and pair[0] <= limit
            for pair, limit in zip((self.loads, self.serials), token, strict=True)
        )

    def shows_all(self, token: Token) -> bool:
        return self.shows_any(token) and all(
            not pair or pair[1] <= limit
            for pair, limit in zip((self.loads, self.serials), token, strict=True)
        )


class Change(Struct):
    """What makes version `number`, with the load's segment for each shard."""

    number: int
    version: Version
    places: Places
    segments: list[SegmentFacts | None] = []

    @property
    def staged(self) -> str:
        return staged_name(self.version.serial, str(self.version.made_us))


def new_name(kind: Literal["segment", "live"]) -> str:
    return f"{kind}-{secrets.token_hex(8)}"


def staged_name(serial: int, what: str) -> str:
    """Files that wait for an Order, which will come after this serial."""
    return f"staged-{serial}-{what}"


class Manifest(Struct, kw_only=True):
    """The segments hold the stream's records up to `folded`. The rest begin in the file `tail`."""

    table: str
    identity: str
    user: str = ""
    shard: tuple[int, int] = (0, 1)  # which, of how many
    ancestors: list[tuple[str, int, int]] = []
    versions: list[Version] = []
    oldest: int = 1
    places: Places = {}
    segments: list[SegmentFacts] = []
    live: str = field(default_factory=lambda: new_name("live"))
    tail: int = 0
    folded: int = 0
    ordered: int = 0  # the serial of the last Order that it has carried out
    cursor: bytes = b""  # that of the last frame that it has folded

    @property
    def version(self) -> int:
        return len(self.versions)

    @property
    def columns(self) -> list[Column]:
        return self.columns_at(self.version)

    @property
    def retention(self) -> Retention:
        return next((v.retention for v in reversed(self.versions) if v.retention), Retention())

    @property
    def keyed_by(self) -> Key | None:
        """None if no load has said, as none did in format 2."""
        return next((v.keyed_by for v in reversed(self.versions) if v.keyed_by), None)

    @property
    def current(self) -> list[SegmentFacts]:
        """The segments of the latest version, oldest first."""
        return sorted((s for s in self.segments if s.until is None), key=lambda s: s.arrivals)

    def columns_at(self, version: int) -> list[Column]:
        return next((v.columns for v in reversed(self.versions[:version]) if v.columns), [])

    def trim(self, retention: Retention, serial: int) -> Change:
        return Change(self.version + 1, Version(now_us(), serial, retention=retention), self.places)

    def schema(self, token: Token) -> Schema:
        return Schema(
            self.table, self.identity, token.version, self.user, self.columns_at(token.version),
            token.serial, self.oldest, self.ancestors,
        )  # fmt: skip


def now_us() -> int:
    return time.time_ns() // 1000


def place(columns: list[Column], places: Places) -> Places:
    """Nearly every scan wants the time and one more column, so the first shares its values."""
    places = dict(places)
    if not places:
        places |= {columns[0].name: (TIME_GROUP, 0), ARRIVAL: (ARRIVAL_GROUP, 0)}
        for column in [c for c in columns[1:] if not c.is_list and c.kind != "empty"][:1]:
            places[column.name] = (TIME_GROUP, 1)
    for column in columns:
        places.setdefault(column.name, (max(places.values())[0] + 1, 0))
    return places


def check_shard(manifest: Manifest, expected: tuple[int, int]) -> None:
    """Read as a whole table, a shard would give most users an empty history."""
    if manifest.shard != expected:
        raise MutoscopeError(
            "This folder holds shard {} of {} of the table, and is taken for shard {} of {}. Read "
            "a sharded store through its services, and change it with `events reshard`.".format(
                *manifest.shard, *expected
            )
        )


def table_folder(store: Path, table: str) -> Path:
    return store / check_table(table)


def table_names(store: Path) -> list[str]:
    """Not by a glob, which from Python 3.12 finds nothing in a folder that it fails to open."""
    folders = store.iterdir() if store.is_dir() else ()
    return sorted(folder.name for folder in folders if os.access(folder / NAME, os.F_OK))


def read_manifest(folder: Path) -> Manifest | None:
    if (manifest := read_sealed(folder / NAME, Manifest)) and not _is_sound(manifest):
        raise damaged(folder / NAME, "it contradicts itself")
    return manifest


def _is_sound(manifest: Manifest) -> bool:
    """Its names become paths, and its places steer the kernels. A backup may be anyone's."""
    places: Places = {}
    earlier: list[Column] = []
    for columns in (version.columns for version in manifest.versions if version.columns):
        for old, new in zip(earlier, columns, strict=False):
            if old.name != new.name or (
                old.kind != "empty" and (old.is_list != new.is_list or new.kind == "empty")
            ):
                return False
        if (
            len(columns) < len(earlier)
            or columns[0].type != "time"
            or ARRIVAL in (c.name for c in columns)
        ):
            return False
        places, earlier = place(columns, places), columns
    return (
        bool(manifest.versions and manifest.versions[0].columns)
        and places == manifest.places
        and 1 <= manifest.oldest <= manifest.version
        and 0 <= manifest.shard[0] < manifest.shard[1]
        and all(
            0 <= n < 2**43
            for n in (manifest.tail, manifest.folded, *(v.serial for v in manifest.versions))
        )
        and all(
            map(OWN_NAME.fullmatch, [manifest.live, *(facts.name for facts in manifest.segments)])
        )
        and all(
            {TIME_GROUP, ARRIVAL_GROUP} <= set(facts.groups)
            and len(facts.parts) == len(facts.files)
            and all(
                0 <= count < 2**32 and bool(count) == bool(file)
                for count, file in zip(facts.parts, facts.files, strict=True)
            )
            and 0 <= facts.values <= 2**31 * facts.events <= 2**41 * sum(facts.parts)
            and (facts.until or 0) <= manifest.version
            and {*DIRECTORY, *filter(None, facts.files)} <= facts.checksums.keys()
            and all(map(FILE_NAME.fullmatch, facts.checksums))
            for facts in manifest.segments
        )
    )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_sealed(folder / NAME, manifest)
