"""`TABLE/manifest.json`: every version, and the segments that hold them. A rename commits a change.

Each event keeps its arrival (see columns.py), so any past state is the events within two limits,
and costs no space. Events that a version drops move to a segment that is read only `until` then.
A rollback copies those that it brings back, and each copy keeps its arrival and names the rollback.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import check_table
from mutoscope.protocol.sequences import NO_TIME, Column, Key, Retention, Schema
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.columns import (
    ARRIVAL_GROUP,
    HIDDEN,
    ORIGIN,
    REVIVAL,
    SERIAL_STEP,
    TIME_GROUP,
    Places,
    can_fill,
    can_hold,
    folded_name,
    keyed,
    later_key,
    name_of,
    place,
)
from mutoscope.sequences.files import (
    FILE_NAME,
    OWN_NAME,
    damaged,
    new_name,
    read_envelope,
    write_envelope,
)
from mutoscope.sequences.names import find_name
from mutoscope.sequences.segment.format import DIRECTORY, SegmentMeta
from mutoscope.sequences.tombstones import listed
from mutoscope.sequences.values import NOTHING, Ints, distinct

MANIFEST = "manifest.json"
Groups = dict[tuple[Column, ...], Ints]
"""Stored columns, and the scans that must read them if there are several such groups."""

IDLE_S, TRIM_EVERY_S = 30.0, 86_400.0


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
    committed: int = 0  # the serial by then, where `serial` is the one at which it began

    def placed(self, places: Places) -> Places:
        """With a place for each column that it adds."""
        hidden = [HIDDEN[ORIGIN]] * bool(self.origins) + [HIDDEN[REVIVAL]] * bool(self.rollback_to)
        added = keyed(self.columns or [], self.keys) + hidden
        return place(added, places) if added else places


class Change(Struct):
    """What makes version `number`, with the load's segment for each shard.

    It drops the events of the files in `origins`.
    """

    number: int
    version: Version
    places: Places
    segments: list[SegmentMeta | None] = []
    origins: list[int] = []

    @property
    def staged(self) -> str:
        return staged_name(self.version.serial, str(self.version.made_us))


def staged_name(serial: int, what: str) -> str:
    """Files that wait for a Command, which will come after this serial."""
    return f"staged-{serial}-{what}"


class TalliesMeta(Struct):
    """The folder with the tallies of erased events. See scan/tallies.py."""

    name: str
    checksums: dict[str, str]
    has_order: bool = False


NO_BASELINE = Token(0, 0)


class Manifest(Struct, kw_only=True):
    """The segments hold the stream's records up to `flushed`. The rest begin at `log_number`.

    `baseline` is what the table held as it left format 2, with which its vocabularies begin. It is
    None until the first flush after that.
    """

    table: str
    identity: str
    user: str = ""
    shard: tuple[int, int] = (0, 1)  # which, of how many
    ancestors: list[tuple[str, int, int]] = []
    versions: list[Version] = []
    oldest: int = 1
    places: Places = {}
    segments: list[SegmentMeta] = []
    live: str = field(default_factory=lambda: new_name("live"))
    log_number: int = field(default=0, name="tail")
    flushed: int = field(default=0, name="folded")
    last_command: int = field(default=0, name="ordered")  # the serial of the last one that was run
    cursor: bytes = b""  # that of the last frame that it has flushed
    displaced: int = 0  # how many of this shard's events the latest version dropped
    dropped: bool = False  # a dropped table leaves a manifest, which keeps its tombstones
    baseline: Token | None = None
    tallies: TalliesMeta | None = None

    @property
    def folders(self) -> list[SegmentMeta | TalliesMeta]:
        """Those that never change."""
        return [*self.segments, *filter(None, [self.tallies])]

    @property
    def version(self) -> int:
        return len(self.versions)

    @property
    def columns(self) -> list[Column]:
        return self.columns_at(self.version)

    @property
    def is_static(self) -> bool:
        return bool(self.versions) and self.columns[0].name == NO_TIME.name

    @property
    def retention(self) -> Retention:
        return next((v.retention for v in reversed(self.versions) if v.retention), Retention())

    @property
    def keyed_by(self) -> Key | None:
        """None if no load has said, as none did in format 2."""
        return next((v.keyed_by for v in reversed(self.versions) if v.keyed_by), None)

    @property
    def current(self) -> list[SegmentMeta]:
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
    return [name for name in names_with_dropped(store) if not _is_dropped(store / name)]


def names_with_dropped(store: Path) -> list[str]:
    """Not by a glob, which from Python 3.12 finds nothing in a folder that it fails to open."""
    folders = store.iterdir() if store.is_dir() else ()
    return sorted(folder.name for folder in folders if os.access(folder / MANIFEST, os.F_OK))


class _Marked(Struct):
    dropped: bool = False


def _is_dropped(folder: Path) -> bool:
    with suppress(MutoscopeError, PermissionError):  # whoever opens the table will hear of it
        return (read_envelope(folder / MANIFEST, _Marked) or _Marked()).dropped
    return False


def read_manifest(folder: Path) -> Manifest | None:
    if (manifest := read_envelope(folder / MANIFEST, Manifest)) and not _is_valid(manifest):
        raise damaged(folder / MANIFEST, "it contradicts itself")
    return manifest


def _is_valid(manifest: Manifest) -> bool:
    """Its names become paths, and its places steer the kernels. A backup may be anyone's."""
    return (
        bool(manifest.versions and manifest.versions[0].columns)
        and _has_valid_columns(manifest)
        and all(
            each.rollback_to is None or 0 < each.rollback_to < number
            for number, each in enumerate(manifest.versions, 1)
        )
        and 1 <= manifest.oldest <= manifest.version
        and 0 <= manifest.shard[0] < manifest.shard[1]
        and all(
            0 <= n < 2**43
            for n in (manifest.log_number, manifest.flushed, *(v.serial for v in manifest.versions))
        )
        and all(map(OWN_NAME.fullmatch, [manifest.live, *(meta.name for meta in manifest.folders)]))
        and all(FILE_NAME.fullmatch(name) for meta in manifest.folders for name in meta.checksums)
        and 0 <= (manifest.baseline or NO_BASELINE).version <= manifest.version
        and all(
            {TIME_GROUP, ARRIVAL_GROUP} <= set(meta.groups)
            and len(meta.parts) == len(meta.files)
            and all(
                0 <= count < 2**32 and bool(count) == bool(file)
                for count, file in zip(meta.parts, meta.files, strict=True)
            )
            and 0 <= meta.values <= 2**31 * meta.events <= 2**41 * sum(meta.parts)
            and (meta.until or 0) <= manifest.version
            and (not meta.revived or REVIVAL in manifest.places)
            and {*DIRECTORY, *filter(None, meta.files)} <= meta.checksums.keys()
            for meta in manifest.segments
        )
    )


def _has_valid_columns(manifest: Manifest) -> bool:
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
    write_envelope(folder / MANIFEST, manifest)


class VersionColumns:
    """Finds the stored column behind a name, for one version and for the tokens of earlier ones."""

    def __init__(self, manifest: Manifest, version: int) -> None:
        self._manifest, shape = manifest, manifest.shape_at(version)
        columns = shape.columns or []
        self._names = [column.name for column in columns]
        self._found = dict(zip(self._names, keyed(columns, shape.keys), strict=True))
        self._found |= {key: column for key, column in HIDDEN.items() if key in manifest.places}
        self._has_changed = any(v.keys or v.rollback_to for v in manifest.versions)

    def find(self, name: str) -> Column:
        if name not in self._found:
            name = self._names[find_name(self._names, name, f"The table {self._manifest.table}")]
        return self._found[name]

    def namesakes(self, name: str) -> list[str]:
        """The key of every column that has had this name. Text has the same ids in them all."""
        if (key := self.find(name).name) in HIDDEN:
            return [key]
        keys = (each for each in self._manifest.places if each not in HIDDEN)
        return [each for each in keys if folded_name(each) == folded_name(key)]

    def to_read(self, names: list[str], tokens: Ints | None) -> Groups:
        """A token reads the column that it saw, though another has taken that name since."""
        ours = tuple(map(self.find, names))
        if tokens is None or not self._has_changed:
            return {ours: NOTHING}
        groups: dict[tuple[Column, ...], list[int]] = {}
        versions = tokens[:, 0]
        for version in distinct(versions).tolist():
            shape = self._manifest.shape_at(version)
            seen = {folded_name(c.name): c for c in keyed(shape.columns or [], shape.keys)}
            found = (self._as_seen(c, seen.get(folded_name(c.name), c), version) for c in ours)
            groups.setdefault(tuple(found), []).append(version)
        return {found: np.flatnonzero(np.isin(versions, some)) for found, some in groups.items()}

    def _as_seen(self, ours: Column, seen: Column, version: int) -> Column:
        if ours.name in HIDDEN or "empty" in (ours.kind, seen.kind):
            return ours
        fits = seen.is_list == ours.is_list and ours.size in (0, seen.size)
        widens = fits and seen.kind == "integer"
        if (fits and seen.kind == ours.kind) or (widens and ours.kind == "float"):
            return replace(ours, name=seen.name)
        if widens and self._was_filled(ours.name, seen.name, version):
            return ours
        name = name_of(ours.name)
        raise MutoscopeError(
            f"A token saw version {version} of {self._manifest.table}, in which the column {name} "
            f"was {seen.type}. Here it is {ours.type}, so leave it out, or open the table at that "
            "token."
        )

    def _was_filled(self, key: str, source: str, version: int) -> bool:
        """Whether `key` took over the values of `source` after the last load of this version."""
        manifest = self._manifest
        last_load = next((n for n, each in manifest.lineage(version) if each.events), 0)
        return any(each.filled.get(key) == source for each in manifest.versions[last_load:])


class NoTable(MutoscopeError):
    def __init__(self, store: Path, table: str) -> None:
        known = ", ".join(listed(table_names(store))) or "none"
        super().__init__(
            f"There is no table {table!r}. The store has: {known}. `mutoscope events load` makes "
            "one."
        )


def needs_trim(manifest: Manifest) -> bool:
    if not (retention := manifest.retention).drops_events:
        return False
    last_us = next(each.made_us for each in reversed(manifest.versions) if each.retention)
    every_s = min(TRIM_EVERY_S, (retention.age_s or 10 * TRIM_EVERY_S) / 10)
    return now_us() - last_us > every_s * 1e6


def is_blank(manifest: Manifest) -> bool:
    """Whether it was made from its listing, and a store that lacks it can make it so too."""
    return [version.made_us for version in manifest.versions] == [made_us_of(manifest.identity)]


def made_us_of(identity: str) -> int:
    return int(identity[:16], 16) // 1000
