"""Turns a caller's users, times and values into the 64-bit forms that the store compares."""

from collections.abc import Iterable
from datetime import date, datetime, time
from typing import Any

import numpy as np
import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.protocol import dates
from mutoscope.protocol.ids import user_id
from mutoscope.protocol.sequences import Column, Schema
from mutoscope.protocol.tokens import read_token
from mutoscope.sequences.files.clock import Clock
from mutoscope.sequences.files.values import PATTERNS, Field
from mutoscope.sequences.layout.ids import MISSING, Ints

Times = datetime | date | np.datetime64 | str | Iterable[Any] | None


def _is_one(value: object) -> bool:
    return (
        isinstance(value, str | bytes)
        or not isinstance(value, Iterable)
        or getattr(value, "ndim", 1) == 0
    )


def as_users(users: Iterable[int | str]) -> Ints:
    if _is_one(users):
        raise MutoscopeError(f"`users` is a list or an array. For one user, pass [{users!r}].")
    if hasattr(users, "__array__") and (array := np.asarray(users)).dtype.kind == "i":
        return np.ascontiguousarray(array.ravel(), np.int64)
    listed = np.asarray(users).ravel().tolist() if hasattr(users, "__array__") else list(users)
    for user in listed:
        if not isinstance(user, int | str | np.integer) or isinstance(user, bool):
            raise MutoscopeError(f"A user is an integer or a string, and {user!r} is neither.")
    return np.array([user_id(u if isinstance(u, str) else int(u)) for u in listed], np.int64)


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
    if hasattr(times, "__array__") and (array := np.asarray(times)).dtype.kind == "M":
        moments = array.astype("datetime64[us]").view(np.int64)
    elif _is_one(times):
        moments = np.array(_micros(times, name))
    else:
        moments = np.array([_micros(each, name) for each in times], np.int64)  # type: ignore[union-attr]
    if MISSING in moments:
        raise MutoscopeError(f"`{name}` has a missing time.")
    return one_for_each(moments, count, name)


def one_for_each(values: Ints, count: int, name: str) -> Ints:
    if values.ndim and values.shape != (count,):
        raise MutoscopeError(f"`{name}` has {values.size} entries, for {count} users.")
    return np.broadcast_to(values, count)


def _micros(moment: object, name: str) -> int:
    if isinstance(moment, np.datetime64):
        return int(moment.astype("datetime64[us]").view(np.int64))
    if isinstance(moment, date):
        return dates.micros(
            moment if isinstance(moment, datetime) else datetime.combine(moment, time())
        )
    if not isinstance(moment, str):
        raise MutoscopeError(
            f"`{name}` takes a datetime or a numpy.datetime64, and got {moment!r}."
        )
    clock, texts = Clock(None), pa.array([moment.encode(errors="replace")], pa.large_string())
    clock.survey(texts)
    if (found := int(clock.read(texts)[0])) == MISSING:
        cause = clock.cause(moment).split(". ")[0]
        raise MutoscopeError(f"`{name}`: {moment!r} {cause}. Write it as 2025-03-14T09:00:00Z.")
    return found


def as_stored(wanted: object, column: Column) -> list[int]:
    """One value or several, of a filter. None stands for a missing value."""
    if column.is_list:
        raise MutoscopeError(f"The column {column.name} holds lists, which `where` cannot filter.")
    listed = [wanted] if _is_one(wanted) else list(wanted)  # type: ignore[call-overload]
    present = [value for value in listed if value is not None]
    stored = [MISSING] * (len(listed) - len(present))
    if column.kind == "time":
        return stored + [_micros(value, "where") for value in present]
    if column.kind == "empty":
        return stored
    texts = [str(value.item() if hasattr(value, "item") else value) for value in present]
    field = Field(Clock(None), set(PATTERNS))
    values, bad, _ = field.convert(pa.array(texts, pa.large_string()), column)
    for index in np.flatnonzero(bad):
        raise MutoscopeError(f"`where`: {texts[index]!r} {field.cause('', column)}.")
    return stored + np.asarray(values).tolist()
