"""A backup is a copy of each shard's files, in a folder or under an `s3://` prefix.

backup.json     each file's size and checksum. It is written last.
forgotten.json  the users who have been forgotten since
shard-N/        the files of the table's folder
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
from pyarrow import fs

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import new_identity
from mutoscope.protocol.sequences import Key
from mutoscope.protocol.stream import Tombstones
from mutoscope.protocol.urls import is_url
from mutoscope.s3 import Address
from mutoscope.sequences.checkpoint import Files, copy_files, into
from mutoscope.sequences.compaction.rebuild import rebuild
from mutoscope.sequences.files import (
    damaged,
    decode_envelope,
    encode_envelope,
    scratch_folder,
    write_envelope,
)
from mutoscope.sequences.manifest import MANIFEST, Manifest, write_manifest
from mutoscope.sequences.operations.people import (
    check_key,
    covers,
    inherit_tombstones,
    store_tombstones,
)
from mutoscope.sequences.operations.people import keyed_by as key_of
from mutoscope.sequences.operations.targets import open_target
from mutoscope.sequences.progress import Progress, quietly
from mutoscope.sequences.sources.addresses import escaped, resolve, shown, unescaped
from mutoscope.sequences.sources.s3_upload import Uploader
from mutoscope.sequences.tombstones import union
from mutoscope.sequences.transaction import Target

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
    warnings: list[str] = field(default_factory=list)


class _Place:
    def __init__(self, address: Address) -> None:
        self.system, self.root = resolve(address)
        self.label, self._is_remote = shown(address), is_url(address)
        self.reference, self._address = Tombstones(backups=[escaped(address)]), address

    @cached_property
    def _uploader(self) -> Uploader:
        return Uploader(self._address)

    def names(self) -> list[str]:
        listed = self.system.get_file_info(fs.FileSelector(self.root, allow_not_found=True))
        return [each.base_name for each in listed]

    def read(self, name: str, kind: type[T]) -> T | None:
        try:
            return decode_envelope(b"".join(self.pieces(name)), kind, f"{self.label}/{name}")
        except FileNotFoundError:
            return None

    def pieces(self, name: str) -> Iterator[bytes]:
        with self.system.open_input_stream(f"{self.root}/{name}", None) as file:
            yield from iter(partial(file.read, READ_BYTES), b"")

    def write(self, name: str, content: object) -> None:
        """All or nothing, as an object appears only once it is whole."""
        if self._is_remote:
            with self.open("", name) as file:
                file.write(encode_envelope(content))
        else:
            write_envelope(Path(self.root, name), content)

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
    place, warnings = _Place(to), []
    if any(not n.startswith(("shard-", f"{INDEX}.draft")) for n in place.names()):
        raise MutoscopeError(f"{place.label} is not empty. Give each backup a place of its own.")
    with open_target(store, progress) as target:
        with target.checkpoints(table) as shards:
            count = _counter(shards, progress)
            for number, shard in enumerate(shards):
                copy_files(shard, partial(place.open, f"shard-{number}/"), count)
        place.write(INDEX, _Index(table, [shard.files for shard in shards]))
        try:
            forgotten = target.add_tombstones(table, place.reference).forgotten
        except OSError as error:  # as on a read-only disk, or a full one
            warnings.append(
                f"The backup is whole, but {table} could not record it ({error.strerror}), so "
                "`events forget` will not reach it."
            )
        else:
            place.write(FORGOTTEN, Tombstones(forgotten))
    manifest = place.read(f"shard-0/{MANIFEST}", Manifest)
    return Copied(table, manifest.version if manifest else 0, _size_bytes(shards), warnings)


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
    check_key(keyed_by)
    place = _Place(source)
    if (index := place.read(INDEX, _Index)) is None:
        raise MutoscopeError(f"There is no finished backup at {place.label}.")
    shards: list[Files] = [
        _Shard(place, f"shard-{n}/", each) for n, each in enumerate(index.shards)
    ]
    with (
        open_target(store, progress) as target,
        target.transaction(table, replaces=True) as transaction,
    ):
        if transaction.exists and not replace:
            raise MutoscopeError(
                f"The table {table} exists. Pass --replace to give up what it holds, or restore "
                "under another name."
            )
        tombstones = union(
            transaction.tombstones,
            place.read(FORGOTTEN, Tombstones) or Tombstones(),
            place.reference,
        )
        saved = place.read(f"shard-0/{MANIFEST}", Manifest)
        if saved is None:
            raise damaged(place.label, f"shard-0/{MANIFEST} is missing")
        keyed_by = keyed_by or _key_now(target, table, saved.user) or key_of(saved)
        if keyed_by == "person":
            tombstones = union(tombstones, store_tombstones(target))
        elif keyed_by is None and not covers(tombstones, store_tombstones(target)):
            raise MutoscopeError(
                f"The store has forgotten users, and the backup does not say whether its key, "
                f"{saved.user}, is a person. Pass --keyed-by person or --keyed-by item."
            )
        copies = [scratch_folder(transaction.scratch) for _ in shards]
        count = _counter(shards, progress)
        for shard, copy in zip(shards, copies, strict=True):
            copy_files(shard, into(copy), count)
        folders = [scratch_folder(transaction.scratch) for _ in range(transaction.shards)]
        made, serial = rebuild(copies, folders, tombstones, progress)
        old = made[0]
        eras = [(old.identity, old.version, serial), *old.ancestors]
        identity = new_identity(transaction.identity, after=old.identity)
        for manifest, folder in zip(made, folders, strict=True):
            manifest.table, manifest.identity, manifest.ancestors = table, identity, eras
            manifest.versions[-1].keyed_by = keyed_by
            write_manifest(folder, manifest)
        transaction.replace(folders)
        if keyed_by == "person":
            inherit_tombstones(target, table)
    return Copied(table, old.version, _size_bytes(shards))


def tell_backups(tombstones: Tombstones) -> Iterator[str]:
    """So that a restore forgets too, though the store be lost. Yields any warnings."""
    for address in map(unescaped, tombstones.backups):
        try:
            if INDEX in (place := _Place(address)).names():
                known = place.read(FORGOTTEN, Tombstones) or Tombstones()
                place.write(FORGOTTEN, union(known, Tombstones(tombstones.forgotten)))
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


def _counter(shards: list[Files], progress: Progress) -> Callable[[int], None]:
    done_bytes, total_bytes = 0, _size_bytes(shards)

    def count(size_bytes: int) -> None:
        nonlocal done_bytes
        progress("copy", (done_bytes := done_bytes + size_bytes) / total_bytes)

    return count
