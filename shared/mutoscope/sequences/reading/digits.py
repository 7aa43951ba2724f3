"""Finds a user who is an integer by the id that its digits have as text.

An item such as 1234567890 is that integer in a table keyed by item, and a hash in another table's
text column. A hash cannot be undone, so a segment's integers are hashed once one is asked for.
"""

import threading
from weakref import WeakKeyDictionary

import numpy as np

from mutoscope.sequences.layout.segment import USER_WORDS
from mutoscope.sequences.reading.segment import Readable
from mutoscope.sequences.reading.view import Sight
from mutoscope.sequences.values import (
    LEAST_HASH,
    NOTHING,
    Ints,
    among,
    digits_ids,
    user_keys,
    users_of_keys,
)

USERS_A_STEP = 100_000

_indexes = WeakKeyDictionary[Readable, tuple[Ints, Ints]]()
_indexing = threading.Lock()


def with_digits(sight: Sight, ids: Ints, names: list[str | None]) -> list[str | None]:
    """Fills the gaps in `names`, which are those of the users with these ids."""
    is_open = np.array([name is None for name in names], bool) & (np.abs(ids) >= LEAST_HASH)
    for segment in sight.view.segments:
        is_open &= ~among(user_keys(ids), segment.keys)
    found, wanted = np.array(names, object), np.flatnonzero(is_open)
    for segment in sight.view.segments if len(wanted) else ():
        hashes, users = _index(segment)
        hits = wanted[among(ids[wanted], hashes)]
        integers = users[hashes.searchsorted(ids[hits])]
        is_shown = ~among(user_keys(integers), sight.hidden)
        found[hits[is_shown]] = integers[is_shown].astype(str).tolist()
    return found.tolist()


def _index(segment: Readable) -> tuple[Ints, Ints]:
    """The ascending hashes of its integer users' digits, and those users."""
    with _indexing:
        if segment not in _indexes:
            named = [NOTHING, *(batch["id"].to_numpy() for batch in segment.words(USER_WORDS))]
            users = users_of_keys(segment.keys)
            users = users[~among(users, np.sort(np.concatenate(named)))]
            steps = np.array_split(users, len(users) // USERS_A_STEP + 1)
            hashes = np.concatenate([digits_ids(some) for some in steps])
            order = hashes.argsort()
            _indexes[segment] = hashes[order], users[order]
        return _indexes[segment]
