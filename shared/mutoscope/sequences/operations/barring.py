"""The store's own list of forgotten users, which every table of people heeds, however new."""

from mutoscope.protocol.stream import Note
from mutoscope.sequences.layout.barred import BARRED
from mutoscope.sequences.values import among, distinct, ints_of
from mutoscope.sequences.writing.beginning import begin_empty
from mutoscope.sequences.writing.target import Target


def barred(target: Target) -> Note:
    """Whom a new table of people must leave out."""
    return Note(target.note(BARRED, Note()).forgotten if BARRED in target.tables() else b"")


def bar(target: Target, users: Note) -> None:
    if BARRED not in target.tables():
        with target.turn(BARRED) as turn:
            if not turn.exists:
                begin_empty(turn, BARRED, keyed_by="person")
    target.note(BARRED, users)


def heed(target: Target, table: str) -> None:
    """Call it once a table of people is committed, as a forget until then could not find it."""
    if (users := barred(target)).forgotten and not covers(target.note(table, Note()), users):
        target.note(table, users)


def covers(notes: Note, users: Note) -> bool:
    return bool(among(ints_of(users.forgotten), distinct(ints_of(notes.forgotten))).all())
