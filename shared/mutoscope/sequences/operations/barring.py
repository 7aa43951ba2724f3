"""The store's own list of forgotten users, which every table of people heeds, however new."""

from mutoscope.protocol.ids import new_identity
from mutoscope.protocol.sequences import Column
from mutoscope.protocol.stream import Note
from mutoscope.sequences.layout import manifest as manifests
from mutoscope.sequences.layout.barred import BARRED
from mutoscope.sequences.layout.ids import among, distinct, ints_of
from mutoscope.sequences.layout.manifest import Manifest, Version
from mutoscope.sequences.writing.change import scratch_folder
from mutoscope.sequences.writing.target import Target, Turn


def barred(target: Target) -> Note:
    """Whom a new table of people must leave out."""
    return Note(target.note(BARRED, Note()).forgotten if BARRED in target.tables() else b"")


def bar(target: Target, users: Note) -> None:
    if BARRED not in target.tables():
        with target.turn(BARRED) as turn:
            if not turn.exists:
                _make_list(turn)
    target.note(BARRED, users)


def heed(target: Target, table: str) -> None:
    """Call it once a table of people is committed, as a forget until then could not find it."""
    if (users := barred(target)).forgotten and not covers(target.note(table, Note()), users):
        target.note(table, users)


def covers(notes: Note, users: Note) -> bool:
    return bool(among(ints_of(users.forgotten), distinct(ints_of(notes.forgotten))).all())


def _make_list(turn: Turn) -> None:
    columns, identity = [Column("time", "time")], new_identity(turn.identity)
    version = Version(manifests.now_us(), 0, columns=columns, keyed_by="person")
    folders = [scratch_folder(turn.scratch) for _ in range(turn.shards)]
    for shard, folder in enumerate(folders):
        manifest = Manifest(
            table=BARRED, identity=identity, user="user", shard=(shard, turn.shards)
        )
        manifest.versions, manifest.places = [version], manifests.place(columns, {})
        manifests.write_manifest(folder, manifest)
    turn.replace(folders)
