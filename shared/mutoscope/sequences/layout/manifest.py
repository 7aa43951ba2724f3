"""`TABLE/manifest.json`: every version, and the segments that hold them. One swap commits a change.

Each event keeps its *arrival*, which orders events of the same time and says who may see it:

    arrival = serial * SERIAL_STEP + version

A live event has its record's serial, and no version. A loaded one has its load's version, and the
serial that the stream had reached by then. So any past state is the events within two limits, and
costs no space. Events that a version drops move to a segment that is read only `until` then.
A rollback copies those that it brings back, and each copy keeps its arrival and notes the rollback.
"""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import check_table
from mutoscope.protocol.sequences import Column, Key, Retention, Schema
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.layout.columns import ARRIVAL as ARRIVAL
from mutoscope.sequences.layout.columns import (
    ARRIVAL_GROUP,
    HIDDEN,
    ORIGIN,
    REVIVAL,
    TIME_GROUP,
    can_fill,
    can_hold,
    keyed,
    later_key,
)
from mutoscope.sequences.layout.columns import Places as Places
from mutoscope.sequences.layout.columns import place as place
from mutoscope.sequences.layout.sealed import damaged, read_sealed, write_sealed
from mutoscope.sequences.layout.segment import DIRECTORY

NAME = "manifest.json"
SERIAL_STEP = 1_000_000  # a power of ten, which blocks divide out
OWN_NAME = re.compile(r"(segment|live)-[0-9a-f]{16}")
FILE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


class Version(Struct, omit_defaults=True):
    """A load, a drop, a rollback, or a trim by `retention`."""

    made_us: int
    serial: int
    events: int = 0
    partition: str | None = None  # the load's name. It replaces the earlier load of that name.
    columns: list[Column] | None = None  # if it changed them
    keys: dict[str, str] = {}  # with `columns`: the key of each whose key is not its name
    filled: dict[str, str] = {}  # each new key that began with another key's values, and that key
    origins: int = 0  # how many files it numbered
    dropped_loads: list[str] = []  # by their names
    span: tuple[int, int] | None = None  # the time that it replaces, without its end
    rollback_to: int | None = None
    retention: Retention | None = None
    keyed_by: Key | None = None  # if it said so

    def placed(self, places: Places) -> Places:
        """With a place for each column that it adds."""
        hidden = [HIDDEN[ORIGIN]] * bool(self.origins) + [HIDDEN[REVIVAL]] * bool(self.rollback_to)
        added = keyed(self.columns or [], self.keys) + hidden
        return place(added, places) if added else places


class SegmentFacts(Struct, kw_only=True):
    """Each part has a number of chunks, and an SST file if any. Pairs are a least and a most."""

    name: str
    events: int = 0
    values: int = 0
    arrivals: tuple[int, int] = (0, 0)
    loads: tuple[int, int] | None = None
    serials: tuple[int, int] | None = None  # of its live events
    times: tuple[int, int] | None = None  # not known in format 2
    revived: int = 0  # the last rollback that brought any of its events back
    until: int | None = None
    groups: list[int] = []
    is_padded: bool = False  # whether it left out the column that is stored beside the time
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
        pairs = zip((self.loads, self.serials), token, strict=True)
        is_within = all(not pair or pair[1] <= limit for pair, limit in pairs)
        return is_within and self.revived <= token.version and self.shows_any(token)


class Change(Struct):
    """What makes version `number`, with the load's segment for each shard.

    It drops the events of the files in `origins`.
    """

    number: int
    version: Version
    places: Places
    segments: list[SegmentFacts | None] = []
    origins: list[int] = []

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
    displaced: int = 0  # how many of this shard's events the latest version dropped
    dropped: bool = False  # a tombstone, which stands in for a dropped table and keeps its notes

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

    @property
    def stored(self) -> list[Column]:
        """Every column that a kept version can read, by its key and with the type that it holds."""
        kept = [self.shape_at(self.oldest), *self.versions[self.oldest :]]
        keys = {v.keys.get(c.name, c.name) for v in kept if v.columns for c in v.columns}
        return [column for key, column in self.ever_stored.items() if key in keys]

    @property
    def ever_stored(self) -> dict[str, Column]:
        found: dict[str, Column] = {}
        for version in self.versions:
            for column in keyed(version.columns, version.keys) if version.columns else ():
                if column.kind != "empty" or column.name not in found:
                    found[column.name] = column
        return found

    def shape_at(self, version: int) -> Version:
        """The version that gave this one its columns and their keys."""
        return next((v for v in reversed(self.versions[:version]) if v.columns), Version(0, 0))

    def columns_at(self, version: int) -> list[Column]:
        return self.shape_at(version).columns or []

    def lineage(self, number: int) -> Iterator[tuple[int, Version]]:
        """The versions that this one builds on, from itself back, less those rolled back."""
        while number:
            yield number, (version := self.versions[number - 1])
            number = version.rollback_to or number - 1

    def named_loads(self, version: int) -> dict[str, int]:
        """The version of each load with a name that has not been replaced, oldest first."""
        found: dict[str, int] = {}
        for number, each in reversed(list(self.lineage(version))):
            for name in (each.partition, *each.dropped_loads):
                found.pop(name or "", None)
            if each.partition:
                found[each.partition] = number
        return found

    def oldest_at(self, moment_us: int) -> int:
        """The first version that its retention keeps at that moment."""
        retention, kept_from = self.retention, [self.oldest]
        if retention.versions is not None:
            kept_from.append(self.version - retention.versions + 1)
        if retention.tokens_s is not None:
            since_us = moment_us - retention.tokens_s * 1e6
            kept_from += [n for n, v in enumerate(self.versions, 1) if v.made_us <= since_us]
        return max(kept_from)

    def change(self, version: Version, columns: list[Column] | None = None) -> Change:
        """What makes `version` the next one, and gives it these columns."""
        if self.version + 1 >= SERIAL_STEP:
            raise MutoscopeError(
                f"A table has at most {SERIAL_STEP - 1:,} versions. Export this one."
            )
        if columns and (version.rollback_to or columns != self.columns):
            self._give_keys(version, columns)
        return Change(self.version + 1, version, version.placed(self.places))

    def trim(self, retention: Retention, serial: int) -> Change:
        return self.change(Version(now_us(), serial, retention=retention))

    def schema(self, token: Token) -> Schema:
        return Schema(
            self.table, self.identity, token.version, self.user, self.columns_at(token.version),
            token.serial, self.oldest, self.ancestors, self.dropped,
        )  # fmt: skip

    def _give_keys(self, version: Version, columns: list[Column]) -> None:
        base, stored = self.shape_at(version.rollback_to or self.version), self.ever_stored
        had = {c.name: base.keys.get(c.name, c.name) for c in base.columns or []}
        version.columns = columns
        for column in columns:
            old = stored[had[column.name]] if column.name in had else None
            if old and can_hold(old, column):
                key = old.name
            elif column.name in stored:
                key = later_key(column.name, self.version + 1)
                if old and can_fill(old, column):
                    version.filled[key] = old.name
            else:
                key = column.name
            if key != column.name:
                version.keys[column.name] = key


def now_us() -> int:
    return time.time_ns() // 1000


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
    return [name for name in names_with_tombstones(store) if not _is_tombstone(store / name)]


def names_with_tombstones(store: Path) -> list[str]:
    """Not by a glob, which from Python 3.12 finds nothing in a folder that it fails to open."""
    folders = store.iterdir() if store.is_dir() else ()
    return sorted(folder.name for folder in folders if os.access(folder / NAME, os.F_OK))


class _Marked(Struct):
    dropped: bool = False


def _is_tombstone(folder: Path) -> bool:
    with suppress(MutoscopeError, PermissionError):  # whoever opens the table will hear of it
        return (read_sealed(folder / NAME, _Marked) or _Marked()).dropped
    return False


def read_manifest(folder: Path) -> Manifest | None:
    if (manifest := read_sealed(folder / NAME, Manifest)) and not _is_sound(manifest):
        raise damaged(folder / NAME, "it contradicts itself")
    return manifest


def _is_sound(manifest: Manifest) -> bool:
    """Its names become paths, and its places steer the kernels. A backup may be anyone's."""
    return (
        bool(manifest.versions and manifest.versions[0].columns)
        and _has_sound_columns(manifest)
        and all(
            each.rollback_to is None or 0 < each.rollback_to < number
            for number, each in enumerate(manifest.versions, 1)
        )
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


def _has_sound_columns(manifest: Manifest) -> bool:
    places: Places = {}
    stored: dict[str, Column] = {}
    for version in manifest.versions:
        places = version.placed(places)
        for number, column in enumerate(keyed(version.columns or [], version.keys)):
            is_time = column.type == "time" and places[column.name] == (TIME_GROUP, 0)
            is_fit = can_hold(stored.get(column.name, column), column)
            if column.name in HIDDEN or not is_fit or is_time != (number == 0):
                return False
            if column.kind != "empty":
                stored[column.name] = column
    return places == manifest.places


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_sealed(folder / NAME, manifest)
