"""`TABLE/notes.json`: the forgotten users' tombstones, and where the table's backups are.

Both lists only grow. They are apart from the manifest so that a forget never waits for a load or a
compaction.

The users whom the whole store has forgotten are the tombstones of a table that has no events, so
that list is replicated and resharded like any table. Readers are not shown it.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mutoscope.protocol.stream import Tombstones
from mutoscope.sequences.files import locked, read_envelope, write_envelope
from mutoscope.sequences.values import Ints, distinct, ints_of, user_keys

TOMBSTONES = "notes.json"
FORGOTTEN_USERS = "_forgotten-users"


def read_tombstones(folder: Path) -> Tombstones:
    return read_envelope(folder / TOMBSTONES, Tombstones) or Tombstones()


def union(*several: Tombstones) -> Tombstones:
    users = distinct(ints_of(b"".join(each.forgotten for each in several)))
    return Tombstones(
        users.tobytes(), sorted({address for each in several for address in each.backups})
    )


def add_tombstones(folder: Path, added: Tombstones) -> None:
    with locked(folder / "notes.lock"):
        if (both := union(known := read_tombstones(folder), added)) != known:
            write_envelope(folder / TOMBSTONES, both)


def hidden_keys(tombstones: Tombstones) -> Ints:
    return np.sort(user_keys(ints_of(tombstones.forgotten)))


def listed(tables: Iterable[str]) -> list[str]:
    return [name for name in tables if name != FORGOTTEN_USERS]
