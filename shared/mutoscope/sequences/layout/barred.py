"""The users whom the whole store has forgotten are the notes of a table that has no events.

As a table, the list is replicated and resharded like any other. Readers are not shown it.
"""

from collections.abc import Iterable

BARRED = "_forgotten-users"


def listed(tables: Iterable[str]) -> list[str]:
    return [name for name in tables if name != BARRED]
