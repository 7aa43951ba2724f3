"""How a writer changes a table: the interface, and a folder's side of it. remote/ has the bus's."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from mutoscope.errors import Damaged, MutoscopeError
from mutoscope.protocol.ids import new_identity
from mutoscope.protocol.sequences import Column, Key
from mutoscope.protocol.stream import Tombstones
from mutoscope.sequences.checkpoint import Checkpoint, Files, adopt
from mutoscope.sequences.compaction.flush import flush
from mutoscope.sequences.events import Events
from mutoscope.sequences.files import scratch_folder
from mutoscope.sequences.manifest import (
    MANIFEST,
    NO_BASELINE,
    Change,
    Manifest,
    NoTable,
    Version,
    check_shard,
    now_us,
    read_manifest,
    table_folder,
    table_names,
    write_manifest,
)
from mutoscope.sequences.origins import Origin
from mutoscope.sequences.progress import Progress
from mutoscope.sequences.tombstones import add_tombstones, read_tombstones
from mutoscope.sequences.values import Ints
from mutoscope.sequences.write_lock import write_lock


class Transaction(Protocol):
    """One writer's hold on a table. `manifests` has each shard's, or none if there is no table.

    `identity` is that of the last table of this name, and `serial` how far its stream has come. A
    dropped table does not exist, but gives its identity and its tombstones.
    """

    manifests: list[Manifest]
    exists: bool
    identity: str
    tombstones: Tombstones
    serial: int
    shards: int
    scratch: Path

    def commit(self, change: Change | None, compacts: bool = False) -> None:
        """Also flushes the log. The change's segments lie in `scratch`."""

    def replace(self, folders: list[Path]) -> None:
        """Makes the table what these folders in `scratch` hold, one for each shard."""


class Lookup(Protocol):
    """What a writer can learn of the events in the table that it holds."""

    @property
    def origins(self) -> dict[int, Origin]:
        """The files of the latest version's partitions, by their numbers."""

    def may_have(self, earliest: int, latest: int) -> bool:
        """Whether any event may have a time from the one to the other."""

    def events_at(
        self, keys: Ints, times: Ints, width_us: int, columns: list[Column]
    ) -> Iterator[tuple[Ints, Events]]:
        """The events that each user has from each time on, and the index of the pair that each is
        of. They have the hidden columns too. A pair with very many is cut to its latest."""


class Target(Protocol):
    def transaction(
        self, table: str, replaces: bool = False
    ) -> AbstractContextManager[Transaction]:
        """A writer that `replaces` the table gets no manifests, and minds no damage."""

    def tables(self) -> list[str]: ...

    def manifests(self, table: str) -> list[Manifest]:
        """One for each shard. Unlike a transaction, this waits for no writer."""

    def tombstones(self, table: str) -> Tombstones:
        """Also waits until the stores have every acknowledged event."""

    def add_tombstones(self, table: str, added: Tombstones) -> Tombstones:
        """Returns all the table's tombstones, once every reader applies the added ones."""

    def checkpoints(self, table: str) -> AbstractContextManager[list[Files]]:
        """One for each shard, all of one version."""

    def no_table(self, table: str) -> Exception: ...

    def close(self) -> None: ...


class FolderTarget:
    def __init__(self, store: Path, progress: Progress) -> None:
        self._store, self._progress = store, progress

    @contextmanager
    def transaction(self, table: str, replaces: bool = False) -> Iterator[Transaction]:
        folder = table_folder(self._store, table)
        with write_lock(folder, self._progress):
            yield _FolderTransaction(folder, replaces, self._progress)

    def tables(self) -> list[str]:
        return table_names(self._store)

    def manifests(self, table: str) -> list[Manifest]:
        manifest = read_manifest(table_folder(self._store, table))
        if not manifest or manifest.dropped:
            raise self.no_table(table)
        return [manifest]

    def tombstones(self, table: str) -> Tombstones:
        return self.add_tombstones(table, Tombstones())

    def add_tombstones(self, table: str, added: Tombstones) -> Tombstones:
        if not read_manifest(folder := table_folder(self._store, table)):
            raise self.no_table(table)
        add_tombstones(folder, added)
        return read_tombstones(folder)

    @contextmanager
    def checkpoints(self, table: str) -> Iterator[list[Files]]:
        check_shard(self.manifests(table)[0], (0, 1))
        yield [Checkpoint.of(table_folder(self._store, table))]

    def no_table(self, table: str) -> Exception:
        return NoTable(self._store, table)

    def close(self) -> None:
        pass


class _FolderTransaction:
    shards = 1

    def __init__(self, folder: Path, replaces: bool, progress: Progress) -> None:
        self._folder, self._progress = folder, progress
        self.exists = (folder / MANIFEST).exists()
        try:
            manifest = read_manifest(folder)
        except Damaged:
            if not replaces:
                raise
            manifest = None
        if manifest and manifest.dropped:
            self.exists = False
        self.manifests = [manifest] if manifest and self.exists and not replaces else []
        if manifest:
            check_shard(manifest, (0, 1))
        # Before the flush, as a later format must be refused untouched.
        self.tombstones = read_tombstones(folder)
        if self.manifests:
            flush(folder, self.manifests[0], progress)
        self.identity = manifest.identity if manifest else ""
        self.serial = self.manifests[0].flushed if self.manifests else 0
        self.scratch = scratch_folder(folder)

    def commit(self, change: Change | None, compacts: bool = False) -> None:
        (manifest,) = self.manifests
        compactor = flush(self._folder, manifest, self._progress)
        if change:
            compactor.apply(change, self.scratch, manifest.flushed)
            check_won(change, manifest)
        if compacts:
            compactor.compact()
        compactor.compact_by_tiers()
        write_manifest(self._folder, manifest)

    def replace(self, folders: list[Path]) -> None:
        adopt(self._folder, *folders)


def check_won(change: Change, manifest: Manifest) -> None:
    if manifest.versions[change.number - 1].made_us != change.version.made_us:
        raise MutoscopeError(
            f"Another writer made version {change.number} of {manifest.table} first, so nothing "
            "was changed. Run this again."
        )


def begin_table(
    transaction: Transaction, table: str, user: str, change: Change, dropped: bool = False
) -> None:
    """Puts a table of this one version in the place of any other. The tombstones are kept."""
    identity, folders = new_identity(transaction.identity), []
    for shard, meta in enumerate(change.segments):
        folders.append(folder := scratch_folder(transaction.scratch))
        manifest = Manifest(
            table=table, identity=identity, user=user, shard=(shard, transaction.shards)
        )
        manifest.versions, manifest.places = [change.version], change.places
        manifest.dropped, manifest.baseline = dropped, NO_BASELINE
        if meta:
            manifest.segments.append(meta)
            (transaction.scratch / meta.name).rename(folder / meta.name)
        add_tombstones(folder, transaction.tombstones)
        write_manifest(folder, manifest)
    transaction.replace(folders)


def begin_empty(
    transaction: Transaction, table: str, keyed_by: Key | None = None, dropped: bool = False
) -> None:
    """A table that is there only for its tombstones."""
    version = Version(now_us(), 0, keyed_by=keyed_by)
    change = Manifest(table=table, identity="").change(version, [Column("time", "time")])
    change.segments = [None] * transaction.shards
    begin_table(transaction, table, "user", change, dropped)
