"""A column's values at one version, numbered densely, for an embedding table."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Column
from mutoscope.sequences import arguments
from mutoscope.sequences.sources.cells import as_printed, exact_integers
from mutoscope.sequences.values import LEAST_HASH, MISSING, Ints, digits_ids, float_bits, text_ids

Reading = Callable[[NDArray[Any]], Ints]


class Vocabulary:
    """`values` is ascending, so `values[index]` undoes `indices`."""

    def __init__(
        self, column: Column, ids: Ints, values: NDArray[Any], is_users: bool = False
    ) -> None:
        order = values.argsort()
        self.values = values[order]
        self._column, self._is_users = column, is_users
        self._ids, self._indices = ids, order.argsort()

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        return self.values[index]

    def indices(self, values: Any, unknown: int = -1) -> Any:
        """Takes values, or the ids of text, in any shape. A tensor gives a tensor."""
        array = arguments.as_array(values)
        first, *others = self._readings(flat := array.ravel())
        slots = _find(first(flat), self._ids)
        for reading in others:
            if len(unfound := np.flatnonzero(slots < 0)):
                slots[unfound] = _find(reading(flat[unfound]), self._ids)
        found = np.where(slots < 0, unknown, self._indices[slots] if len(self) else 0)
        found = found.reshape(array.shape)
        return values.long().new_tensor(found) if hasattr(values, "new_tensor") else found[()]

    def _readings(self, array: NDArray[Any]) -> list[Reading]:
        """The ways in which such values may stand for ids, the likeliest first."""
        kind, held = self._column.kind, array.dtype.kind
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
        for value in set(listed := values.tolist()):
            with suppress(MutoscopeError):
                known[value] = next(iter(arguments.as_stored(value, self._column)), MISSING)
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
