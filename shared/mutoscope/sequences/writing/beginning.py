"""Gives a table its first version."""

from mutoscope.protocol.ids import new_identity
from mutoscope.protocol.sequences import Column, Key
from mutoscope.sequences.layout.manifest import Change, Manifest, Version, now_us, write_manifest
from mutoscope.sequences.layout.notes import add_note
from mutoscope.sequences.writing.change import scratch_folder
from mutoscope.sequences.writing.target import Turn


def begin_table(turn: Turn, table: str, user: str, change: Change, dropped: bool = False) -> None:
    """Puts a table of this one version in the place of any other. The notes are kept."""
    identity, folders = new_identity(turn.identity), []
    for shard, facts in enumerate(change.segments):
        folders.append(folder := scratch_folder(turn.scratch))
        manifest = Manifest(table=table, identity=identity, user=user, shard=(shard, turn.shards))
        manifest.versions, manifest.places = [change.version], change.places
        manifest.dropped = dropped
        if facts:
            manifest.segments.append(facts)
            (turn.scratch / facts.name).rename(folder / facts.name)
        add_note(folder, turn.notes)
        write_manifest(folder, manifest)
    turn.replace(folders)


def begin_empty(turn: Turn, table: str, keyed_by: Key | None = None, dropped: bool = False) -> None:
    """A table that is there only for its notes."""
    version = Version(now_us(), 0, keyed_by=keyed_by)
    change = Manifest(table=table, identity="").change(version, [Column("time", "time")])
    change.segments = [None] * turn.shards
    begin_table(turn, table, "user", change, dropped)
