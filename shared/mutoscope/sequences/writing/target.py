"""Where a change goes: into a store's folder, or over the bus to every shard."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from mutoscope.errors import Damaged, MutoscopeError
from mutoscope.protocol.sequences import Column
from mutoscope.protocol.stream import Note
from mutoscope.sequences.layout import manifest as manifests
from mutoscope.sequences.layout.events import Events
from mutoscope.sequences.layout.manifest import Change, Manifest
from mutoscope.sequences.layout.notes import add_note, read_notes
from mutoscope.sequences.layout.origins import Origin
from mutoscope.sequences.reading.folder import NoTable
from mutoscope.sequences.values import Ints
from mutoscope.sequences.writing.build import Progress
from mutoscope.sequences.writing.change import adopt, changing, scratch_folder
from mutoscope.sequences.writing.copying import Files, Snapshot
from mutoscope.sequences.writing.settling import settle


class Turn(Protocol):
    """One writer's hold on a table. `manifests` has each shard's, or none if there is no table.

    `identity` is that of the last table of this name, and `serial` how far its stream has come. A
    tombstone is no table, but gives its identity and its notes.
    """

    manifests: list[Manifest]
    exists: bool
    identity: str
    notes: Note
    serial: int
    shards: int
    scratch: Path

    def commit(self, change: Change | None, compacts: bool = False) -> None:
        """Also folds the tail. The change's segments lie in `scratch`."""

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
    def turn(self, table: str, replaces: bool = False) -> AbstractContextManager[Turn]:
        """A writer that `replaces` the table gets no manifests, and minds no damage."""

    def tables(self) -> list[str]: ...

    def manifests(self, table: str) -> list[Manifest]:
        """One for each shard. Unlike a turn, this waits for no writer."""

    def note(self, table: str, note: Note) -> Note:
        """Returns all the table's notes, once every reader heeds this one."""

    def snapshots(self, table: str) -> AbstractContextManager[list[Files]]:
        """One for each shard, all of one version."""

    def no_table(self, table: str) -> Exception: ...

    def close(self) -> None: ...


class FolderTarget:
    def __init__(self, store: Path, progress: Progress) -> None:
        self._store, self._progress = store, progress

    @contextmanager
    def turn(self, table: str, replaces: bool = False) -> Iterator[Turn]:
        folder = manifests.table_folder(self._store, table)
        with changing(folder, self._progress):
            yield _FolderTurn(folder, replaces, self._progress)

    def tables(self) -> list[str]:
        return manifests.table_names(self._store)

    def manifests(self, table: str) -> list[Manifest]:
        manifest = manifests.read_manifest(manifests.table_folder(self._store, table))
        if not manifest or manifest.dropped:
            raise self.no_table(table)
        return [manifest]

    def note(self, table: str, note: Note) -> Note:
        if not manifests.read_manifest(folder := manifests.table_folder(self._store, table)):
            raise self.no_table(table)
        add_note(folder, note)
        return read_notes(folder)

    @contextmanager
    def snapshots(self, table: str) -> Iterator[list[Files]]:
        manifests.check_shard(self.manifests(table)[0], (0, 1))
        yield [Snapshot.of(manifests.table_folder(self._store, table))]

    def no_table(self, table: str) -> Exception:
        return NoTable(self._store, table)

    def close(self) -> None:
        pass


class _FolderTurn:
    shards = 1

    def __init__(self, folder: Path, replaces: bool, progress: Progress) -> None:
        self._folder, self._progress = folder, progress
        self.exists = (folder / manifests.NAME).exists()
        try:
            manifest = manifests.read_manifest(folder)
        except Damaged:
            if not replaces:
                raise
            manifest = None
        if manifest and manifest.dropped:
            self.exists = False
        self.manifests = [manifest] if manifest and self.exists and not replaces else []
        if manifest:
            manifests.check_shard(manifest, (0, 1))
        self.notes = read_notes(folder)  # first, as a later format must be refused untouched
        if self.manifests:
            settle(folder, self.manifests[0], progress)
        self.identity = manifest.identity if manifest else ""
        self.serial = self.manifests[0].folded if self.manifests else 0
        self.scratch = scratch_folder(folder)

    def commit(self, change: Change | None, compacts: bool = False) -> None:
        (manifest,) = self.manifests
        rewriter = settle(self._folder, manifest, self._progress)
        if change:
            rewriter.apply(change, self.scratch)
            check_won(change, manifest)
        if compacts:
            rewriter.compact()
        rewriter.tidy()
        manifests.write_manifest(self._folder, manifest)

    def replace(self, folders: list[Path]) -> None:
        adopt(self._folder, *folders)


def check_won(change: Change, manifest: Manifest) -> None:
    if manifest.versions[change.number - 1].made_us != change.version.made_us:
        raise MutoscopeError(
            f"Another writer made version {change.number} of {manifest.table} first, so nothing "
            "was changed. Run this again."
        )
