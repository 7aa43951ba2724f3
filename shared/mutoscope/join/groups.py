"""The rows of each group, such as the candidates of one request, wherever they lie in the file."""

from collections.abc import Callable

import numpy as np

from mutoscope.errors import MutoscopeError
from mutoscope.sequences.values import NOTHING, Ints, offsets_of, ranges

ROWS_A_STEP = 2**16


class Groups:
    """Numbered in the order of their first rows. Memory goes by runs of adjacent rows, not by rows.

    `keys` has each row's group, and `shared` the columns in which a group's rows must agree.
    """

    def __init__(self, keys: Ints, shared: dict[str, Ints], spell: Callable[[int], str]) -> None:
        starts = _run_starts([keys, *shared.values()])
        _, firsts, groups = np.unique(keys[starts], return_index=True, return_inverse=True)
        leaders = firsts[groups]  # for each run, the first of its group
        for name, values in shared.items():
            for run in np.flatnonzero(values[starts] != values[starts[leaders]])[:1]:
                raise MutoscopeError(
                    f"The rows of the group {spell(keys[starts[run]])} differ in {name}, so they "
                    "cannot share a history."
                )
        order = leaders.argsort(kind="stable")
        self._starts, self._lengths = starts[order], np.diff(starts, append=len(keys))[order]
        self._offsets = offsets_of(np.unique(leaders, return_counts=True)[1])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def first_of(self, groups: Ints | slice) -> Ints:
        return self._starts[self._offsets[:-1][groups]]

    def rows_of(self, groups: Ints) -> tuple[Ints, Ints]:
        """Their rows, a group after another, and the offsets at which each group's lie."""
        counts = self._offsets[groups + 1] - self._offsets[groups]
        runs = ranges(self._offsets[groups], counts)
        lengths = self._lengths[runs]
        return ranges(self._starts[runs], lengths), offsets_of(lengths)[offsets_of(counts)]


def _run_starts(columns: list[Ints]) -> Ints:
    """The first row, and each that differs from the one before."""
    count = len(columns[0])
    found = [np.zeros(1, np.int64) if count else NOTHING]
    for start in range(0, count, ROWS_A_STEP):
        changes = [np.diff(each[start : start + ROWS_A_STEP + 1]) for each in columns]
        found.append(start + 1 + np.flatnonzero(np.any(changes, axis=0)))
    return np.concatenate(found)
