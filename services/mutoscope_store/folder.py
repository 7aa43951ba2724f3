"""One table's folder, as its replica sees and changes it. Its calls block."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mutoscope.protocol.stream import Note, Order, Record, Salvaged
from mutoscope.replication.actions import Append, Stored
from mutoscope.sequences.layout import manifest as manifests
from mutoscope.sequences.layout import notes
from mutoscope.sequences.layout.manifest import Manifest
from mutoscope.sequences.layout.sealed import Stamp, read_sealed, stamp_of
from mutoscope.sequences.layout.tail import LAST_ORDER
from mutoscope.sequences.reading.state import Watch
from mutoscope.sequences.values import NOTHING, among, ints_of
from mutoscope.sequences.writing.appender import Appender
from mutoscope.sequences.writing.salvage import lacking_in
from mutoscope_store.compactor import needs_trim

HASHES_A_RECORD = 10_000


class TableFolder:
    def __init__(self, path: Path, shard: tuple[int, int]) -> None:
        self.path, self._shard = path, shard
        self.manifest: Manifest | None = None
        self._appender: Appender | None = None
        self._stamps: list[Stamp] = []
        self._changes: frozenset[int] = frozenset()
        self._forgotten = 0

    @property
    def is_known(self) -> bool:
        """Whether `stored` is true still, as no other writer has been at the folder."""
        return self._stamps == self._stamp()

    @property
    def stored(self) -> Stored | None:
        manifest, appender = self.manifest, self._appender
        if not (manifest and appender):
            return None
        return Stored(
            appender.cursor,
            manifest.version,
            self._changes,
            manifest.folded,
            max(appender.ordered, manifest.ordered),
            self._forgotten,
            *appender.size(manifest),
            unstaged=next((n for n in appender.unstaged if n > manifest.folded), None),
            damaged_to=appender.damaged_to,
            needs_trim=needs_trim(manifest),
            dropped=manifest.dropped,
        )

    def inspect(self) -> Stored | None:
        stamps, self._stamps = self._stamp(), []
        self.manifest = manifest = manifests.read_manifest(self.path)
        if manifest:
            manifests.check_shard(manifest, self._shard)
            if not self._appender or self._appender.live.name != manifest.live:
                self._appender = Appender(self.path)
            self._forgotten = len(notes.read_notes(self.path).forgotten) // 8
            self._changes = _changes_of(manifest)
        self._stamps = stamps
        return self.stored

    def distrust(self) -> None:
        """The next inspection reads the tail again."""
        self._appender, self._stamps = None, []

    def append(self, append: Append) -> Stored:
        assert self._appender
        try:
            self._appender.append(append.entries, append.cursor)
        except BaseException:
            self.distrust()
            raise
        stored = self.stored if self.is_known else self.inspect()
        assert stored
        return stored

    def truncate(self) -> None:
        assert self._appender
        self._appender.cut()

    def last_order(self) -> Order | None:
        assert self.manifest
        return read_sealed(self.path / self.manifest.live / LAST_ORDER, Order)

    def salvage(self, copy: Path, since: int) -> Iterator[Record]:
        """Event ids go first, so that a sender who tries again meanwhile doubles nothing.

        The latest also go with each batch, as the bus may lose the records before it.
        """
        assert self._appender
        forgotten = ints_of(notes.read_notes(self.path).forgotten)
        forgotten = forgotten[~among(forgotten, ints_of(notes.read_notes(copy).forgotten))]
        for start in range(0, len(forgotten), HASHES_A_RECORD):
            yield Note(forgotten[start : start + HASHES_A_RECORD].tobytes())
        theirs, ours = Watch(copy).state(), Watch(self.path).state()
        assert theirs and ours
        latest = None
        for batch in lacking_in(theirs, ours, since):
            if latest is None:
                hashes = np.concatenate([NOTHING, *self._appender.seen()])
                older, latest = hashes[:-HASHES_A_RECORD], hashes[-HASHES_A_RECORD:].tobytes()
                for start in range(0, len(older), HASHES_A_RECORD):
                    yield Salvaged(seen=older[start : start + HASHES_A_RECORD].tobytes())
            yield Salvaged(batch, latest)

    def _stamp(self) -> list[Stamp]:
        return [stamp_of(f"{self.path}/{name}") for name in (manifests.NAME, notes.NAME)]


def _changes_of(manifest: Manifest) -> frozenset[int]:
    """A trim that repeats the retention before it will come again by itself."""
    found, retention = set(), None
    for version in manifest.versions:
        if version.retention is None or version.retention != retention:
            found.add(version.made_us)
        retention = version.retention or retention
    return frozenset(found)
