"""A backup is a copy of each shard's files, in a folder or under an `s3://` prefix.

backup.json     each file's size and checksum. It is written last.
forgotten.json  the users who have been forgotten since
shard-N/        the files of the table's folder
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import pyarrow as pa
from pyarrow import fs

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import new_identity
from mutoscope.protocol.sequences import Key
from mutoscope.protocol.stream import Note
from mutoscope.protocol.urls import is_url
from mutoscope.sequences.layout import manifest as manifests
from mutoscope.sequences.layout.notes import merged
from mutoscope.sequences.layout.sealed import damaged, seal, unseal, write_sealed
from mutoscope.sequences.operations.barring import barred, covers, heed
from mutoscope.sequences.operations.key_names import keyed_by as key_of
from mutoscope.sequences.operations.targets import open_target
from mutoscope.sequences.sources.addresses import (
    Address,
    escaped,
    resolve,
    shown,
    unescaped,
)
from mutoscope.sequences.writing.build import Progress
from mutoscope.sequences.writing.change import quietly, scratch_folder
from mutoscope.sequences.writing.copying import Files, copy_files, into
from mutoscope.sequences.writing.rebuilding import rebuild
from mutoscope.sequences.writing.target import Target

if TYPE_CHECKING:
    from mutoscope.sequences.sources.s3_upload import Uploader

INDEX, FORGOTTEN = "backup.json", "forgotten.json"
READ_BYTES = 16_000_000
T = TypeVar("T")


class _Index(msgspec.Struct):
    table: str
    shards: list[dict[str, tuple[int, str]]]


@dataclass(frozen=True)
class Copied:
    table: str
    version: int
    size_bytes: int


class _Place:
    def __init__(self, address: Address) -> None:
        self.system, self.root = resolve(address)
        self.label, self._is_remote = shown(address), is_url(address)
        self.note, self._address = Note(backups=[escaped(address)]), address

    @cached_property
    def _uploader(self) -> "Uploader":
        from mutoscope.sequences.sources.s3_upload import Uploader  # boto3 takes long to import

        return Uploader(self._address)

    def names(self) -> list[str]:
        listed = self.system.get_file_info(fs.FileSelector(self.root, allow_not_found=True))
        return [each.base_name for each in listed]

    def read(self, name: str, kind: type[T]) -> T | None:
        try:
            return unseal(b"".join(self.pieces(name)), kind, f"{self.label}/{name}")
        except FileNotFoundError:
            return None

    def pieces(self, name: str) -> Iterator[bytes]:
        with self.system.open_input_stream(f"{self.root}/{name}", None) as file:
            yield from iter(partial(file.read, READ_BYTES), b"")

    def write(self, name: str, content: object) -> None:
        """All or nothing, as an object appears only once it is whole."""
        if self._is_remote:
            with self.open("", name) as file:
                file.write(seal(content))
        else:
            write_sealed(Path(self.root, name), content)

    def open(self, prefix: str, name: str) -> Any:
        if self._is_remote:
            return self._uploader.open(f"{self.root}/{prefix}{name}")
        return into(Path(self.root), cached=False)(prefix + name)


@dataclass
class _Shard:
    place: _Place
    prefix: str
    files: dict[str, tuple[int, str]]

    def pieces(self, name: str) -> Iterator[bytes]:
        try:
            yield from self.place.pieces(self.prefix + name)
        except FileNotFoundError:
            raise damaged(self.place.label, f"{self.prefix}{name} is missing") from None


def backup(store: Address, table: str, to: Address, *, progress: Progress = quietly) -> Copied:
    """Copies every version and live event that the table has now, while it is read and written."""
    place = _Place(to)
    if any(not n.startswith(("shard-", f"{INDEX}.draft")) for n in place.names()):
        raise MutoscopeError(f"{place.label} is not empty. Give each backup a place of its own.")
    with open_target(store, progress) as target:
        with target.snapshots(table) as shards:
            count = _counter(shards, partial(progress, "copy"))
            for number, shard in enumerate(shards):
                copy_files(shard, partial(place.open, f"shard-{number}/"), count)
        place.write(INDEX, _Index(table, [shard.files for shard in shards]))
        with suppress(PermissionError):  # a store that cannot be written forgets nobody either
            place.write(FORGOTTEN, Note(target.note(table, place.note).forgotten))
    manifest = place.read(f"shard-0/{manifests.NAME}", manifests.Manifest)
    return Copied(table, manifest.version if manifest else 0, _size_bytes(shards))


def restore(
    store: Address,
    table: str,
    source: Address,
    *,
    replace: bool = False,
    keyed_by: Key | None = None,
    progress: Progress = quietly,
) -> Copied:
    """Checks every file, and makes the table from them, for as many shards as the store has.

    Tokens from before the backup still hold. Whoever has been forgotten since stays forgotten.
    """
    place = _Place(source)
    if (index := place.read(INDEX, _Index)) is None:
        raise MutoscopeError(f"There is no finished backup at {place.label}.")
    shards: list[Files] = [
        _Shard(place, f"shard-{n}/", each) for n, each in enumerate(index.shards)
    ]
    with open_target(store, progress) as target, target.turn(table, replaces=True) as turn:
        if turn.exists and not replace:
            raise MutoscopeError(
                f"The table {table} exists. Pass --replace to give up what it holds, or restore "
                "under another name."
            )
        notes = merged(turn.notes, place.read(FORGOTTEN, Note) or Note(), place.note)
        saved = place.read(f"shard-0/{manifests.NAME}", manifests.Manifest)
        if saved is None:
            raise damaged(place.label, f"shard-0/{manifests.NAME} is missing")
        keyed_by = keyed_by or _key_now(target, table, saved.user) or key_of(saved)
        if keyed_by == "person":
            notes = merged(notes, barred(target))
        elif keyed_by is None and not covers(notes, barred(target)):
            raise MutoscopeError(
                f"The store has forgotten users, and the backup does not say whether its key, "
                f"{saved.user}, is a person. Pass --keyed-by person or --keyed-by item."
            )
        copies = [scratch_folder(turn.scratch) for _ in shards]
        count = _counter(shards, partial(progress, "copy"))
        for shard, copy in zip(shards, copies, strict=True):
            copy_files(shard, into(copy), count)
        folders = [scratch_folder(turn.scratch) for _ in range(turn.shards)]
        made, serial = rebuild(copies, folders, notes, progress)
        old = made[0]
        eras = [(old.identity, old.version, serial), *old.ancestors]
        identity = new_identity(max(old.identity, turn.identity))
        for manifest, folder in zip(made, folders, strict=True):
            manifest.table, manifest.identity, manifest.ancestors = table, identity, eras
            manifest.versions[-1].keyed_by = keyed_by
            manifests.write_manifest(folder, manifest)
        turn.replace(folders)
        if keyed_by == "person":
            heed(target, table)
    return Copied(table, old.version, _size_bytes(shards))


def tell_backups(notes: Note) -> Iterator[str]:
    """So that a restore forgets too, though the store be lost. Yields any warnings."""
    for address in map(unescaped, notes.backups):
        try:
            if INDEX in (place := _Place(address)).names():
                known = place.read(FORGOTTEN, Note) or Note()
                place.write(FORGOTTEN, merged(known, Note(notes.forgotten)))
        except (MutoscopeError, OSError, pa.ArrowException) as error:
            yield f"The backup at {address} was not told, so run this again: {error}"


def _key_now(target: Target, table: str, user: str) -> Key | None:
    """The table that is replaced may have been told its key since the backup."""
    with suppress(MutoscopeError):
        if (now := target.manifests(table)[0]).user == user:
            return now.keyed_by
    return None


def _size_bytes(shards: list[Files]) -> int:
    return sum(size for shard in shards for size, _ in shard.files.values())


def _counter(shards: list[Files], report: Any) -> Any:
    done_bytes, total_bytes = 0, _size_bytes(shards)

    def count(size_bytes: int) -> None:
        nonlocal done_bytes
        report((done_bytes := done_bytes + size_bytes) / total_bytes)

    return count
