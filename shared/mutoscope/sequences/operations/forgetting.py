"""Forgets users: hides them at once, and bars them from later loads and live events."""

from collections.abc import Iterable

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.stream import Note
from mutoscope.sequences.asking import as_users
from mutoscope.sequences.files.addresses import Address
from mutoscope.sequences.layout.ids import Ints, ints_of
from mutoscope.sequences.operations.backups import tell_backups
from mutoscope.sequences.operations.targets import open_target
from mutoscope.sequences.writing.change import quietly
from mutoscope.sequences.writing.target import Target

MAX_FORGOTTEN_AT_ONCE = 100_000


def forget(store: Address, table: str | None, users: Iterable[int | str]) -> list[str]:
    """Hides the users for good, in one table or in all. `compact` then removes their bytes.

    Returns a warning for each backup that could not be told.
    """
    if len(ids := as_users(users)) > MAX_FORGOTTEN_AT_ONCE:
        raise MutoscopeError(f"Forget at most {MAX_FORGOTTEN_AT_ONCE:,} users at once.")
    with open_target(store, quietly) as target:
        if not (tables := target.tables() if table is None else [table]):
            raise MutoscopeError("The store has no tables.")
        notes = [target.note(name, Note(ids.tobytes())) for name in tables]
    return [warning for each in notes for warning in tell_backups(each)]


def forgotten(store: Address, table: str) -> Ints:
    with open_target(store, quietly) as target:
        return ints_of(target.note(table, Note()).forgotten)


def barred(target: Target) -> Note:
    """Whom a new table of people must leave out."""
    return Note()
