"""`TABLE/notes.json`: who is forgotten, and where the table's backups are. Both only grow.

It is apart from the manifest so that a forget never waits for a load or a compaction.
"""

from pathlib import Path

import numpy as np

from mutoscope.protocol.stream import Note
from mutoscope.sequences.layout.sealed import locked, read_sealed, write_sealed
from mutoscope.sequences.values import Ints, distinct, ints_of, user_keys

NAME = "notes.json"


def read_notes(folder: Path) -> Note:
    return read_sealed(folder / NAME, Note) or Note()


def merged(*notes: Note) -> Note:
    users = distinct(ints_of(b"".join(note.forgotten for note in notes)))
    return Note(users.tobytes(), sorted({address for note in notes for address in note.backups}))


def add_note(folder: Path, note: Note) -> None:
    with locked(folder / "notes.lock"):
        if (both := merged(known := read_notes(folder), note)) != known:
            write_sealed(folder / NAME, both)


def hidden_keys(notes: Note) -> Ints:
    return np.sort(user_keys(ints_of(notes.forgotten)))
