"""Turns a caller's users, times and values into the 64-bit forms that the store compares."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mutoscope.errors import MutoscopeError
from mutoscope.protocol import dates, spellings
from mutoscope.protocol.ids import ids_of, read_user, user_id
from mutoscope.protocol.sequences import Column, Range, Schema
from mutoscope.protocol.tokens import read_token
from mutoscope.sequences.sources.cells import are_rounded
from mutoscope.sequences.sources.column_parser import PATTERNS, ColumnParser
from mutoscope.sequences.sources.times import TimeParser
from mutoscope.sequences.values import EARLIEST, LATEST, LEAST_HASH, MISSING, Ints, text_ids

Times = datetime | date | np.datetime64 | str | int | Iterable[Any] | None
COMPARISONS = ("<", "<=", ">", ">=")
# From 1973 to 2286. No time of those years has this size in seconds, milliseconds or nanoseconds.
USUAL_US = 10**14, 10**16


class Users(NamedTuple):
    """`ids` are of the users as they are written.

    `respelt` has, by index, the user that a name such as 17.0 stands for. `may_be_hashes` is false
    if all were names, or integers too small for that.
    """

    ids: Ints
    respelt: dict[int, int]
    may_be_hashes: bool


def as_array(values: Any) -> NDArray[Any]:
    """A tensor may lie on a GPU."""
    return np.asarray(values.detach().cpu() if hasattr(values, "new_tensor") else values)


def _is_one(value: object) -> bool:
    return (
        isinstance(value, str | bytes)
        or not isinstance(value, Iterable)
        or getattr(value, "ndim", 1) == 0
    )


def _listed(values: Any) -> list[Any]:
    """Python's own values, but for floats and times, whose numpy types say how exact they are."""
    if isinstance(values, pa.Array | pa.ChunkedArray) and values.null_count:
        return values.to_pylist()  # numpy would make floats of its integers
    if hasattr(values, "__array__"):
        array = as_array(values).ravel()
        return list(array) if array.dtype.kind in "fM" else array.tolist()
    return [
        _listed(each)[0] if hasattr(each, "__array__") and _is_one(each) else each
        for each in ([values] if _is_one(values) else values)
    ]


def read_users(users: Iterable[int | str]) -> Users:
    if hasattr(users, "__array__") and not _is_one(users):
        array = as_array(users)
        if array.dtype.kind == "i" or (array.dtype.kind == "u" and array.max(initial=0) <= LATEST):
            return Users(np.ascontiguousarray(array.ravel(), np.int64), {}, True)
    ids: list[int] = []
    respelt, may_be_hashes = {}, False
    for user in _each_user(users):
        if type(user) is int:
            may_be_hashes = may_be_hashes or abs(user) >= LEAST_HASH
        elif isinstance(user, str) and not user.isalnum() and len(both := ids_of(user)) > 1:
            respelt[len(ids)] = both[1]
        ids.append(user_id(user))
    return Users(np.array(ids, np.int64), respelt, may_be_hashes)


def as_users(users: Iterable[int | str]) -> Ints:
    """A name counts as it is written, so that whoever a table holds can be named."""
    return read_users(users).ids


def users_by_id(users: Iterable[int | str]) -> dict[int, int | str]:
    """A name such as 17.0 comes twice: under its own id, and under the id that it stands for."""
    return {each: user for user in _each_user(users) for each in ids_of(user)}


def _each_user(users: Iterable[int | str]) -> list[int | str]:
    if isinstance(users, list) and {int, str}.issuperset(map(type, users)):
        return users
    if _is_one(users):
        raise MutoscopeError(f"`users` is a list or an array. For one user, pass [{users!r}].")
    return list(map(_user, _listed(users)))


def _user(user: object) -> int | str:
    if isinstance(user, int | str) and not isinstance(user, bool):
        return user
    if isinstance(user, Decimal) and user.is_finite() and user == int(user):
        return int(user)
    if not isinstance(user, float | np.floating):
        raise MutoscopeError(f"A user is an integer or a string, and {user!r} is neither.")
    try:
        if _is_rounded(user):
            raise ValueError(spellings.ROUNDED)
        return read_user(float(user))
    except ValueError as error:
        raise MutoscopeError(f"`users`: {user} {error}.") from None


def as_positions(position: int | Iterable[int], count: int) -> Ints:
    """One that is too large for 64 bits lies past every sequence's end, as the largest does."""
    positions = as_array(position if hasattr(position, "__array__") else _clipped(position))
    if positions.size and (positions.dtype.kind not in "iu" or positions.min() < 0):
        raise MutoscopeError("`position` takes whole numbers from 0.")
    clipped = np.minimum(positions.astype(np.uint64), LATEST).astype(np.int64)
    return one_for_each(clipped, count, "position")


def _clipped(position: object) -> Any:
    listed = [min(each, LATEST) if type(each) is int else each for each in _listed(position)]
    return listed[0] if _is_one(position) else listed


def as_tokens(tokens: str | Iterable[str], count: int, schema: Schema) -> Ints:
    """[count, 2]: a version and a serial for each scan."""
    listed = [tokens] * count if _is_one(tokens) else list(tokens)
    if len(listed) != count:
        raise MutoscopeError(f"`token` has {len(listed)} entries, for {count} users.")
    known = {text: read_token(text, schema) for text in set(listed)}
    return np.array([known[text] for text in listed], np.int64)


def as_times(times: Times, count: int, default: int, name: str) -> Ints:
    if times is None:
        return np.array([default]).repeat(count)
    if hasattr(times, "__array__") and (array := as_array(times)).dtype.kind == "M":
        moments = array.astype("datetime64[us]").view(np.int64)
    elif _is_one(times):
        moments = np.array(_micros(times, name))
    else:
        moments = np.array([_micros(each, name) for each in _listed(times)], np.int64)
    if MISSING in moments:
        raise MutoscopeError(f"`{name}` has a missing time.")
    return one_for_each(moments, count, name)


def as_integers(times: Times) -> Ints | None:
    """None unless the times are given as integers, as a batch holds them."""
    if isinstance(times, list | tuple):
        times = _listed(times)
        if set(map(type, times)) != {int}:
            return None
    elif not (isinstance(times, int) or hasattr(times, "__array__")):
        return None
    if (array := as_array(times)).dtype.kind != "i":
        return None
    return (array.ravel() if array.ndim else array).astype(np.int64, copy=False)


def are_usual(micros: Ints) -> NDArray[np.bool_]:
    return (USUAL_US[0] <= micros) & (micros < USUAL_US[1])


def other_unit(number: int, name: str) -> MutoscopeError:
    return MutoscopeError(
        f"`{name}` reads an integer as microseconds since 1970, and {number} seems to have another "
        f"unit. Pass a datetime, or a numpy.datetime64 with its unit."
    )


def one_for_each(values: Ints, count: int, name: str) -> Ints:
    if values.ndim and values.shape != (count,):
        raise MutoscopeError(f"`{name}` has {values.size} entries, for {count} users.")
    return np.broadcast_to(values, count)


def _micros(moment: object, name: str) -> int:
    if isinstance(moment, np.datetime64):
        return int(moment.astype("datetime64[us]").view(np.int64))
    if moment != moment:  # pandas' NaT
        return MISSING
    if isinstance(moment, date):
        return dates.micros(
            moment if isinstance(moment, datetime) else datetime.combine(moment, time())
        )
    if type(moment) is int:
        if not USUAL_US[0] <= moment < USUAL_US[1]:
            raise other_unit(moment, name)
        return moment
    if not isinstance(moment, str):
        raise MutoscopeError(
            f"`{name}` takes a datetime or a numpy.datetime64, and got {moment!r}."
        )
    try:
        return dates.read_lone_time(moment)
    except ValueError as error:
        raise MutoscopeError(f"`{name}`: {moment!r} {error}.") from None


def as_filter(wanted: object, column: Column) -> list[int] | Range:
    return _as_range(wanted, column) if isinstance(wanted, Mapping) else as_stored(wanted, column)


def _as_range(bounds: Mapping[Any, object], column: Column) -> list[int] | Range:
    """Such as {">=": 4, "<": 5}. A range that no value lies in becomes a list of none."""
    if not bounds or not set(bounds) <= set(COMPARISONS):
        raise MutoscopeError(
            f"A range in `where` has the keys {', '.join(COMPARISONS)}, and got {dict(bounds)!r}."
        )
    if column.is_list or column.kind in ("text", "boolean"):
        raise MutoscopeError(
            f"A range needs numbers or times, and the column {column.name} is {column.type}."
        )
    if column.kind == "empty":
        return []
    is_float = column.kind == "float"
    least, most = (-math.inf, math.inf) if is_float else (EARLIEST, LATEST)
    for comparison, given in bounds.items():
        bound = _bound(given, column)
        if is_float:
            above, below = math.nextafter(bound, math.inf), math.nextafter(bound, -math.inf)
            is_beyond = bound == {">": math.inf, "<": -math.inf}.get(comparison)
            if is_beyond:
                return []
            ends = {">": above, ">=": bound, "<": below, "<=": bound}
        else:
            bound = min(max(bound, MISSING), LATEST + 1)
            down, up = math.floor(bound), math.ceil(bound)
            ends = {">": down + 1, ">=": up, "<": up - 1, "<=": down}
        if comparison.startswith(">"):
            least = max(least, ends[comparison])
        else:
            most = min(most, ends[comparison])
    if least > most:
        return []
    stored = np.array([least, most], np.float64 if is_float else np.int64).view(np.int64)
    return Range(*stored.tolist())


def _bound(given: object, column: Column) -> float:
    """An integer stays exact, and a column of integers may have a bound with a fraction."""
    if not _is_one(given):
        raise MutoscopeError(f"`where`: a range's bound is one value, and got {given!r}.")
    (value,) = _listed(given)
    if column.kind == "integer":
        with suppress(ValueError):
            return value if type(value) is int else spellings.read_integer(str(value))
        column = Column(column.name, "float")
    if (stored := as_stored(value, column)[0]) == MISSING:
        raise MutoscopeError(f"`where`: a range's bound cannot be missing, and got {given!r}.")
    return float(np.int64(stored).view(np.float64)) if column.kind == "float" else stored


def as_stored(wanted: object, column: Column) -> list[int]:
    """One value or several, of a filter. None stands for a missing value, and so does NaN."""
    if column.is_list:
        raise MutoscopeError(f"The column {column.name} holds lists, which `where` cannot filter.")
    listed = _listed(wanted)
    present = [value for value in listed if value is not None and value == value]
    if column.kind != "text":
        present = [value for value in present if not spellings.is_missing(value)]
    stored = [MISSING] * (len(present) < len(listed))
    if column.kind == "time":
        return stored + [_micros(value, "where") for value in present]
    if column.kind == "empty":
        return stored
    if column.kind == "text":
        return stored + [each for value in present for each in _text_ids(value)]
    for value in present:
        if column.kind == "integer" and _is_rounded(value):
            raise MutoscopeError(f"`where`: {value} {spellings.ROUNDED}.")
    # A column of floats may hold a float32 as it prints, or in full.
    exact = [float(value) for value in present if isinstance(value, np.float32)]
    texts = list(map(str, present + exact))
    field = ColumnParser(TimeParser(None), set(PATTERNS))
    values, bad, _ = field.convert(pa.array(texts, pa.large_string()), column)
    for index in np.flatnonzero(bad):
        cause = field.cause(texts[index], column).partition(". ")[0]
        raise MutoscopeError(f"`where`: {texts[index]!r} {cause}.")
    return stored + np.asarray(values).tolist()


def _is_rounded(value: object) -> bool:
    return isinstance(value, float | np.floating) and bool(are_rounded(np.array(value)))


def _text_ids(value: object) -> list[int]:
    """An integer may be a text's digits, or its id as a history gives it."""
    if _is_rounded(value):
        raise MutoscopeError(f"`where`: {value} {spellings.ROUNDED}.")
    texts = [str(value), str(value).lower()] if isinstance(value, bool) else [str(value)]
    if isinstance(value, float | np.floating) and float(value).is_integer():
        texts.append(str(int(value)))
    ids = text_ids(texts).tolist()
    if type(value) is int and abs(value) <= LATEST:
        ids.append(value)
    return [*ids, MISSING] if value == spellings.NO_TEXT else ids
