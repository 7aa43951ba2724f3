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
from mutoscope.sequences.files import decode_envelope, format_of, locked, write_envelope
from mutoscope.sequences.values import Ints, distinct, ints_of, user_keys

TOMBSTONES = "notes.json"
FORGOTTEN_USERS = "_forgotten-users"


def read_tombstones(folder: Path) -> Tombstones:
    try:
        data = (folder / TOMBSTONES).read_bytes()
    except FileNotFoundError:
        return Tombstones()
    tombstones = decode_envelope(data, Tombstones, folder / TOMBSTONES)
    if format_of(data) == 2:
        tombstones.unnumbered = tombstones.forgotten
    return tombstones


def union(*several: Tombstones) -> Tombstones:
    users = distinct(ints_of(b"".join(each.forgotten for each in several)))
    unnumbered = distinct(ints_of(b"".join(each.unnumbered for each in several)))
    backups = sorted({address for each in several for address in each.backups})
    return Tombstones(users.tobytes(), backups, unnumbered.tobytes())


def add_tombstones(folder: Path, added: Tombstones) -> None:
    with locked(folder / "notes.lock"):
        if (both := union(known := read_tombstones(folder), added)) != known:
            write_envelope(folder / TOMBSTONES, both)


def hidden_keys(tombstones: Tombstones) -> Ints:
    return np.sort(user_keys(ints_of(tombstones.forgotten)))


def unnumbered_keys(tombstones: Tombstones) -> Ints:
    return np.sort(user_keys(ints_of(tombstones.unnumbered)))


def listed(tables: Iterable[str]) -> list[str]:
    return [name for name in tables if name != FORGOTTEN_USERS]
