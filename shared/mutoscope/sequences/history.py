"""What a read returns: named arrays, from a folder or the network alike, and a History of them."""

from collections.abc import Callable, Iterator, Mapping
from datetime import UTC
from itertools import pairwise
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Column, Join, Read
from mutoscope.sequences.names import find_name
from mutoscope.sequences.segment.blocks import decode_all
from mutoscope.sequences.values import (
    MISSING,
    Ints,
    Lists,
    Values,
    as_matrix,
    of_size,
    reusable,
    streams,
)

Arrays = dict[str, NDArray[Any]]
SEEN = "seen"  # in a scan's answer: its serial, and then whether each column can lack values
FORGOTTEN = "forgotten"  # in a scan's answer, if any of its users are: their ids
T = TypeVar("T")
ToText = Callable[[str, Ints], NDArray[np.object_]]


class Source(Protocol):
    def answer(self, request: Read) -> Arrays: ...

    def close(self) -> None: ...


def wrap(value: object) -> Arrays:
    return {"msgpack": np.frombuffer(msgspec.msgpack.encode(value), np.uint8)}


def unwrap(arrays: Arrays, kind: type[T]) -> T:
    return msgspec.msgpack.decode(arrays["msgpack"].data, type=kind)


def answer_join(source: Source, join: Join) -> Arrays:
    """Each part's arrays, under `PART/NAME`."""
    answers = {part: source.answer(scan) for part, scan in join.parts.items()}
    return {f"{part}/{k}": v for part, arrays in answers.items() for k, v in arrays.items()}


def part_of(arrays: Arrays, part: str) -> Arrays:
    return {k.removeprefix(f"{part}/"): v for k, v in arrays.items() if k.startswith(f"{part}/")}


def typed(values: Ints, column: Column) -> NDArray[Any]:
    """Stored values as numpy's own types. A missing one is NaN, NaT, or else zero."""
    if column.kind == "time":
        return values.view("datetime64[us]")
    out = values.view(np.float64) if column.kind == "float" else values
    if column.is_float32:
        narrow = reusable(-(-values.size // 2)).view(np.float32)[: values.size]
        np.copyto(narrow := narrow.reshape(values.shape), out, "same_kind")
        if column.has_missing:
            narrow[values == MISSING] = np.nan
        return narrow
    if column.has_missing or column.kind == "empty":
        out = np.where(values == MISSING, np.nan if column.kind == "float" else 0, out)
    return out.astype(bool) if column.kind == "boolean" else out


def items_of(values: Values, column: Column) -> Ints:
    """[events], or [events, size] for lists of a fixed size. Other lists are flattened."""
    if not isinstance(values, Lists):
        return values
    return as_matrix(values, column.size) if column.size else values.values


def widen(arrays: Arrays, name: str) -> Ints:
    """One array of a scan's answer, in memory that the caller may write to."""
    if (array := arrays[name]).dtype == np.int64:
        return array if array.flags.behaved else array.copy()
    if not decode_all(array, out := reusable(int(arrays["offsets"][-1]))):
        raise MutoscopeError("The store's answer is damaged.")
    return out


def unpacked(arrays: Arrays, columns: list[Column]) -> tuple[list[Column], list[Values], Ints]:
    """A scan's columns, their values and the offsets. A live event may have left a column out."""
    values: list[Values] = []
    gaps = arrays[SEEN].tolist()[1:]
    for i, column in enumerate(columns):
        items, lengths = widen(arrays, str(i)), f"{i}.lengths"
        values.append(found := Lists(widen(arrays, lengths), items) if lengths in arrays else items)
        if column.size and isinstance(found, Lists):  # a rollback keeps live lists of any length
            values[i] = of_size(found, column.size)
            gaps[i] |= values[i] is not found
    columns = [
        replace(column, has_missing=True) if has_gaps and not column.has_missing else column
        for column, has_gaps in zip(columns, gaps, strict=True)
    ]
    return columns, values, widen(arrays, "offsets")


class History(Mapping[str, NDArray[Any]]):
    """Jagged arrays by column: scan i is `offsets[i]:offsets[i + 1]` of each, oldest first.

    A text column holds ids, and `text` gives the strings. A list column holds all its items, and
    `item_offsets` says which belong to each event, but lists of a fixed size are the rows of a
    matrix. `token` stands for the table as the scan saw
    it, and is None if each user's scan had a token of its own.
    """

    def __init__(
        self, arrays: Arrays, columns: list[Column], to_text: ToText, token: str | None
    ) -> None:
        self._columns, self._values, self.offsets = unpacked(arrays, columns)
        self.token = token
        self._to_text = to_text

    def __getitem__(self, name: str) -> NDArray[Any]:
        column, values = self._find(name)
        return typed(items_of(values, column), column)

    def __iter__(self) -> Iterator[str]:
        return (column.name for column in self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        scans, events = len(self.offsets) - 1, self.offsets[-1]
        return f"<History of {scans} scans, {events} events: {', '.join(self)}>"

    def missing(self, name: str) -> NDArray[np.bool_]:
        """For each event, whether it has no value."""
        _, values = self._find(name)
        return (values.lengths if isinstance(values, Lists) else values) == MISSING

    def item_offsets(self, name: str) -> Ints:
        """Event j's list is `history[name][item_offsets[j]:item_offsets[j + 1]]`."""
        column, values = self._find(name)
        if isinstance(values, Lists) and not column.size:
            return values.offsets
        return np.arange(self.offsets[-1] + 1)

    def text(self, name: str) -> NDArray[np.object_]:
        column, values = self._find(name)
        return self._to_text(column.name, items_of(values, column))

    def events(self) -> list[list[dict[str, Any]]]:
        """For each scan, its events as plain Python values. Slow: for looking, not for training."""
        columns = [self._plain(name) for name in self]
        rows = zip(*columns, strict=True) if columns else [()] * self.offsets[-1]
        events = [dict(zip(self, row, strict=True)) for row in rows]
        return [events[start:end] for start, end in pairwise(self.offsets)]

    def _plain(self, name: str) -> list[Any]:
        column, values = self._find(name)
        stored = streams(values)[-1]
        if column.kind == "text":
            plain = self._to_text(column.name, stored)
        else:  # as a float32, 19.99 would print as 19.989999771118164
            plain = typed(stored, replace(column, is_float32=False)).astype(object)
        plain[stored == MISSING] = None
        items = plain.tolist()
        if column.kind == "time":
            items = [moment and moment.replace(tzinfo=UTC) for moment in items]
        if not isinstance(values, Lists):
            return items
        spans = zip(pairwise(values.offsets), self.missing(name), strict=True)
        return [None if is_missing else items[start:end] for (start, end), is_missing in spans]

    def _find(self, name: str) -> tuple[Column, Values]:
        try:
            index = find_name(list(self), name, "This history")
        except MutoscopeError as error:
            raise KeyError(str(error)) from None
        return self._columns[index], self._values[index]
