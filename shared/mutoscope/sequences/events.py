"""Events in memory, by column, on their way into a segment or the log."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mutoscope.sequences.jit import kernel
from mutoscope.sequences.values import (
    Ints,
    Values,
    of_streams,
    offsets_of,
    reusable,
    streams,
    take,
)


@dataclass
class Events:
    """`keys` are the users' keys. The first of `columns` is the time."""

    keys: Ints
    columns: dict[str, Values]

    @property
    def times(self) -> Ints:
        return streams(next(iter(self.columns.values())))[0]

    @property
    def values(self) -> int:
        return len(self.keys) + sum(len(s) for each in self.columns.values() for s in streams(each))

    def take(self, order: Ints) -> "Events":
        return Events(
            np.asarray(take(self.keys, order)), {k: take(v, order) for k, v in self.columns.items()}
        )

    def only(self, wanted: NDArray[np.bool_]) -> "Events":
        return self if wanted.all() else self.take(np.flatnonzero(wanted))

    def sorted(self) -> "Events":
        """By key and time. Ties keep their order, which is that of arrival."""
        users = pa.array(self.keys).dictionary_encode()
        ranks = users.dictionary.to_numpy().argsort().argsort()
        order, ends = group_by(ranks[users.indices.to_numpy()], len(ranks))
        _sort_within(order, ends, self.times)
        return self.take(order)


def joined(batches: list[Events]) -> Events:
    if len(batches) == 1:
        return batches[0]
    keys = _chained([batch.keys for batch in batches])
    names = batches[0].columns
    return Events(keys, {name: chained([each.columns[name] for each in batches]) for name in names})


def chained(parts: Sequence[Values]) -> Values:
    return of_streams([_chained(each) for each in zip(*map(streams, parts), strict=True)])


def _chained(parts: Sequence[Ints]) -> Ints:
    return np.concatenate(parts, out=reusable(sum(map(len, parts))))


def group_by(labels: Ints, count: int) -> tuple[Ints, Ints]:
    """A stable order by labels below `count`, and the offsets at which each label's rows lie."""
    offsets = offsets_of(np.bincount(labels, minlength=count))
    return _scatter(labels, offsets.copy()), offsets


@kernel
def _scatter(labels: Ints, places: Ints) -> Ints:
    order = np.empty(len(labels), np.int64)
    for row, label in enumerate(labels):
        order[places[label]] = row
        places[label] += 1
    return order


@kernel
def _sort_within(order: Ints, ends: Ints, times: Ints) -> None:
    for user in range(len(ends) - 1):
        rows = order[ends[user] : ends[user + 1]]
        for i in range(1, len(rows)):
            if times[rows[i]] < times[rows[i - 1]]:  # most logs are in order already
                ranked = rows[np.argsort(times[rows], kind="mergesort")]
                for j in range(len(rows)):
                    rows[j] = ranked[j]
                break
