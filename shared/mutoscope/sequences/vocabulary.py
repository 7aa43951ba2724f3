"""Numbers a column's values for an embedding table, so that no index ever changes.

A value is numbered at the moment of its `min_count`-th event, and values of one moment in the order
of their hashes. Readers work that out from the store's tallies, so they agree and write nothing.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Column
from mutoscope.sequences import arguments
from mutoscope.sequences.columns import hashes_of
from mutoscope.sequences.compaction.tallies import is_tallied
from mutoscope.sequences.history import Arrays
from mutoscope.sequences.scan.tallies import BASELINE, TALLY, counted_before, earliest
from mutoscope.sequences.sources.cells import as_printed, exact_integers
from mutoscope.sequences.values import (
    LEAST_HASH,
    MISSING,
    Ints,
    among,
    digits_ids,
    distinct,
    float_bits,
    text_ids,
)

Reading = Callable[[NDArray[Any]], Ints]


class Lexicon:
    """The values that a column has, by their ascending ids. It finds a caller's among them."""

    def __init__(
        self, column: Column, ids: Ints, values: NDArray[Any], is_users: bool = False
    ) -> None:
        self.column, self.values, self._ids, self._is_users = column, values, ids, is_users
        is_named = is_users and column.kind == "text"
        self.hashes = text_ids(values) if is_named else hashes_of(ids, column.kind)

    def __len__(self) -> int:
        return len(self.values)

    def slots(self, flat: NDArray[Any]) -> Ints:
        """Where each is in `values`, or -1."""
        first, *others = self._readings(flat)
        slots = _find(first(flat), self._ids)
        for reading in others:
            if len(unfound := np.flatnonzero(slots < 0)):
                slots[unfound] = _find(reading(flat[unfound]), self._ids)
        return slots

    def _readings(self, array: NDArray[Any]) -> list[Reading]:
        """The ways in which such values may stand for ids, the likeliest first."""
        kind, held = self.column.kind, array.dtype.kind
        if held in "OUT" and self._is_users:
            return [arguments.as_users, _respelt]
        if held in "OUT" and kind == "text":
            return [lambda texts: text_ids(map(str, texts))]
        if held in "OUT":
            return [self._parsed]
        if kind == "float":
            return [_as_printed, _in_full] if array.dtype == np.float32 else [_in_full]
        if kind == "time":
            return [lambda times: times.astype("datetime64[us]").view(np.int64)]
        if self._is_users:
            return [arguments.as_users if held == "u" else exact_integers, self._from_hashes]
        return [exact_integers, _as_digits] if kind == "text" else [exact_integers]

    def _parsed(self, values: NDArray[Any]) -> Ints:
        known: dict[object, int] = {}
        item = replace(self.column, is_list=False, size=0)
        for value in set(listed := values.tolist()):
            with suppress(MutoscopeError):
                known[value] = next(iter(arguments.as_stored(value, item)), MISSING)
        return np.array([known.get(value, MISSING) for value in listed], np.int64)

    def _from_hashes(self, values: NDArray[Any]) -> Ints:
        """A user who is an integer has another id in a text column."""
        ids = exact_integers(values)
        if not (np.abs(ids) >= LEAST_HASH).any() or not len(self):
            return ids
        hashes, users = self._hashes
        slots = _find(ids, hashes)
        return np.where(slots < 0, MISSING, users[slots])

    @cached_property
    def _hashes(self) -> tuple[Ints, Ints]:
        order = (hashes := digits_ids(self._ids)).argsort()
        return hashes[order], self._ids[order]


class Vocabulary:
    """`values[index]` undoes `indices`, and `hashes` has the id of each index's value as text.

    A hole is an index whose value the store no longer has. It counts in `len`, and its value is
    None, so `values` is an array of objects if there is one.
    """

    def __init__(self, hashes: Ints, lexicons: list[Lexicon]) -> None:
        self.hashes, self._lexicons = hashes, lexicons
        self._indices = [_places(each.hashes, hashes) for each in lexicons]
        self.holes = np.ones(len(hashes), bool)
        for indices in self._indices:
            self.holes[indices[indices >= 0]] = False
        types = {each.values.dtype for each in lexicons}
        self.values = np.empty(
            len(hashes), object if self.holes.any() or len(types) > 1 else types.pop()
        )
        for lexicon, indices in zip(lexicons[::-1], self._indices[::-1], strict=True):
            self.values[indices[indices >= 0]] = lexicon.values[indices >= 0]
        self._indices = [np.append(indices, -1) for indices in self._indices]  # for the slot -1

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        return self.values[index]

    def indices(self, values: Any, unknown: int = -1) -> Any:
        """Takes values, or the ids of text, in any shape. A tensor gives a tensor."""
        array = arguments.as_array(values)
        if array.dtype == object and set(map(type, array.flat)) == {int}:
            array = np.array(array.tolist())  # as from `values` with holes, and far quicker to find
        (lexicon, indices), *others = zip(self._lexicons, self._indices, strict=True)
        found = indices[lexicon.slots(flat := array.ravel())]
        for lexicon, indices in others:
            if len(unfound := np.flatnonzero(found < 0)):
                found[unfound] = indices[lexicon.slots(flat[unfound])]
        found = np.where(found < 0, unknown, found).reshape(array.shape)
        return values.long().new_tensor(found) if hasattr(values, "new_tensor") else found[()]


def numbered(
    answers: list[Arrays], lexicons: list[Lexicon], min_count: int, is_one_table: bool
) -> Ints:
    """The hash at each index, from the answer to each column's Tally."""
    pages = []
    for answer in answers:
        horizon = min(each["horizon"].min() for each in (answers if is_one_table else [answer]))
        page = np.stack([answer[name] for name in TALLY])
        pages.append(page[:, page[1] <= horizon])
    tallies = earliest(pages, min_count)
    hashes, moments, _ = tallies[:, counted_before(tallies) + tallies[2] >= min_count]
    ranks = np.zeros_like(hashes)
    if len(answers) == 1 and (is_old := moments == BASELINE).any():
        if not len(order := answers[0]["order"]):
            order = _unkept_order(lexicons[0])
        ranks[is_old] = _places(hashes[is_old], order) % (len(order) + 1)  # -1 goes last
    return hashes[np.lexsort([hashes, ranks, moments])]


def extended(earlier: Any, hashes: Ints) -> Ints:
    """An earlier vocabulary's hashes, and then those that it lacks."""
    earlier = arguments.as_array(earlier.hashes if isinstance(earlier, Vocabulary) else earlier)
    if earlier.ndim != 1 or earlier.dtype != np.int64 or len(distinct(earlier)) < len(earlier):
        raise MutoscopeError("`extends` is an earlier vocabulary, or its `hashes`.")
    return np.append(earlier, hashes[~among(hashes, np.sort(earlier))])


def _unkept_order(lexicon: Lexicon) -> Ints:
    """For a baseline that the store has not sorted. This cannot place a value that has gone."""
    if is_tallied(lexicon.column):
        warnings.warn(
            "This table's shards were written by an earlier release, so a forget or a retention "
            "can move its indices. Run `mutoscope events reshard` once to keep them.",
            stacklevel=5,
        )
    return lexicon.hashes[lexicon.values.argsort()]


def _places(hashes: Ints, listed: Ints) -> Ints:
    """Where each is in a list of any order, or -1."""
    order = listed.argsort()
    return np.append(order, -1)[_find(hashes, listed[order])]


def _find(ids: Ints, ascending: Ints) -> Ints:
    """Each one's slot, or -1."""
    if not len(ascending):
        return np.full(len(ids), -1)
    slots = ascending.searchsorted(ids)
    return np.where(ascending.take(slots, mode="clip") == ids, slots, -1)


def _as_digits(numbers: NDArray[Any]) -> Ints:
    """Of a column that has become text. A history has 0 where a text is missing."""
    distinct, slots = np.unique(
        numbers if numbers.dtype.kind == "u" else exact_integers(numbers), return_inverse=True
    )
    return np.where(distinct == 0, MISSING, digits_ids(distinct))[slots]


def _in_full(floats: NDArray[Any]) -> Ints:
    return float_bits(floats.astype(np.float64))


def _as_printed(floats: NDArray[Any]) -> Ints:
    return float_bits(as_printed(floats))


def _respelt(names: NDArray[Any]) -> Ints:
    ids, respelt, _ = arguments.read_users(names)
    ids[list(respelt)] = list(respelt.values())
    return ids
