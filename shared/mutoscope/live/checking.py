"""Checks a caller's events against a table, a column at a time."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from mutoscope.errors import JobError
from mutoscope.protocol import dates, limits
from mutoscope.protocol.events import EVENT_ID, EventBatch
from mutoscope.protocol.ids import LARGEST, folded, plain_user
from mutoscope.protocol.public import naming_faults
from mutoscope.protocol.sequences import Column, Schema
from mutoscope.protocol.stream import Batch

Event = dict[str, Any]
NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)


def parse_events(body: bytes) -> list[Event]:
    # Decoded, a body of tiny values would take many times its size.
    _hold("The batch's size in bytes", len(body), limits.MAX_BATCH_BYTES)
    _hold("The batch's count of commas", body.count(b","), limits.MAX_BATCH_VALUES)
    with naming_faults():
        events = msgspec.json.decode(body, type=EventBatch).events
    _hold("The batch's number of events", len(events), limits.MAX_BATCH_EVENTS)
    return events


def check_events(events: list[Event], schema: Schema) -> Batch:
    """Raises JobError, which names the first event at fault in some column."""
    _hold("Events times columns", len(events) * len(schema.columns), limits.MAX_BATCH_VALUES)
    spellings = _spellings(events, schema)

    def column(name: str, convert: Callable[[Any], Any], as_is: type, needed: bool) -> list[Any]:
        values = _values(events, spellings.get(folded(name), []), name)
        kinds = set(map(type, values))
        if needed and type(None) in kinds:
            raise _fault(values.index(None), name, "it is missing")
        if as_is is datetime and kinds == {str}:
            with suppress(msgspec.ValidationError):
                moments = list(map(dates.micros, msgspec.convert(values, list[datetime])))
                if dates.LEAST_US <= min(moments) <= max(moments) <= dates.LIMIT_US:
                    return moments
        elif kinds == {as_is} and (as_is is not int or max(map(abs, values)) <= LARGEST):
            return values
        return _each(values, convert, name)

    columns = [Column(c.name, c.kind, c.is_list) for c in schema.columns]
    users = column(schema.user, _user, int, needed=True)
    values = [column(c.name, *_converter(c), needed=c is columns[0]) for c in columns]
    kept = [i for i, each in enumerate(columns) if each.kind != "empty"]
    ids = column(EVENT_ID, _text, str, needed=False)
    return Batch(users, ids, [columns[i] for i in kept], [values[i] for i in kept])


def _spellings(events: list[Event], schema: Schema) -> dict[str, list[str]]:
    names = [schema.user, *(column.name for column in schema.columns)]
    found: dict[str, list[str]] = {folded(name): [] for name in (*names, EVENT_ID)}
    for key in sorted(set[str]().union(*events)):
        if (known := found.get(folded(key))) is None or len(known) >= limits.MAX_SPELLINGS:
            index = next(i for i, event in enumerate(events) if key in event)
            cause = f"{schema.table} has no such column. It has: {', '.join(names)[:500]}"
            raise _fault(
                index, key[:80], cause if known is None else "it is spelt in too many ways"
            )
        known.append(key)
    return found


def _values(events: list[Event], keys: list[str], name: str) -> list[Any]:
    values = [event.get(keys[0]) for event in events] if keys else [None] * len(events)
    for key in keys[1:]:
        for index, event in enumerate(events):
            if (value := event.get(key)) is not None:
                if values[index] is not None:
                    raise _fault(index, name, "it is given twice")
                values[index] = value
    return values


def _each(values: list[Any], convert: Callable[[Any], Any], name: str) -> list[Any]:
    converted = []
    try:
        for value in values:
            converted.append(None if value is None else convert(value))
    except ValueError as error:
        shown = msgspec.json.encode(values[len(converted)])[:80].decode(errors="ignore")
        raise _fault(len(converted), name, f"{shown} {error}") from None
    return converted


def _converter(column: Column) -> tuple[Callable[[Any], Any], type]:
    """A function for one value, and the type of those that need none."""
    convert, as_is = KINDS[column.kind]

    def of_list(value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise ValueError("is not a list")
        try:
            return [None if item is None else convert(item) for item in value]
        except ValueError as error:
            raise ValueError(f"has an item that {error}") from None

    return (of_list, type(None)) if column.is_list else (convert, as_is)


def _number(value: Any) -> int | float | None:
    if isinstance(value, str) and len(value) < 100 and NUMBER.fullmatch(value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return value if type(value) in (int, float) else None


def _integer(value: Any) -> int:
    number = _number(value)
    if isinstance(number, float) and number.is_integer() and abs(number) <= 2**53:
        return int(number)
    if not isinstance(number, int) or abs(number) > LARGEST:
        raise ValueError("is not an integer of 64 bits")
    return number


def _float(value: Any) -> float:
    if (number := _number(value)) is None or abs(number) > 1e308:
        raise ValueError("is not a number")
    return float(number)


def _boolean(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("is not true or false")
    return bool(value)


def _text(value: Any) -> str:
    if type(value) not in (str, int):
        raise ValueError("is not text")
    return str(value)


def _user(value: Any) -> int | str:
    if type(value) not in (str, int) or value == "":
        raise ValueError("is no user: give an integer, or some text")
    return plain_user(value)


def _time(value: Any) -> int:
    if (number := _number(value)) is not None and abs(number) < 1e19:
        unit = dates.epoch_unit(abs(number))
        moment = int(number // 1000) if unit == "ns" else round(number * int(dates.UNITS[unit]))
    elif not isinstance(value, str) or len(value) > 100:
        raise ValueError("is not a time")
    elif doubt := dates.ambiguity(value):
        raise ValueError(f"{doubt.partition('. ')[0]}. Write it as 2025-03-14T09:00:00Z")
    else:
        try:
            moment = dates.parse_date(value, None)
        except ValueError:
            raise ValueError("is not a time. Write it as 2025-03-14T09:00:00Z") from None
    if not dates.LEAST_US <= moment <= dates.LIMIT_US:
        raise ValueError("is outside the years 1 to 9999")
    return moment


def _unsettled(_: Any) -> None:
    raise ValueError("has no type to fit yet. `mutoscope events create --type` gives it one")


KINDS: dict[str, tuple[Callable[[Any], Any], type]] = {
    "integer": (_integer, int),
    "float": (_float, float),
    "boolean": (_boolean, bool),
    "text": (_text, str),
    "time": (_time, datetime),
    "empty": (_unsettled, type(None)),
}


def _fault(index: int, column: str, cause: str) -> JobError:
    return JobError("invalid", f"events[{index}], column {column!r}: {cause}.")


def _hold(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise JobError("too_large", f"{what} is {found:,}, and the limit is {limit:,}.")
