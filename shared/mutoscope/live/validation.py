"""Decodes a caller's events, and checks them against a table's columns."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import repeat
from types import NoneType
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import astuple, replace

from mutoscope.errors import JobError
from mutoscope.protocol import dates, limits
from mutoscope.protocol.events import EVENT_ID, EventBatch
from mutoscope.protocol.ids import folded, read_user
from mutoscope.protocol.public import naming_faults
from mutoscope.protocol.sequences import Column, Schema
from mutoscope.protocol.spellings import EXACT, LARGEST, is_missing, read_float, read_integer
from mutoscope.protocol.stream import Batch

Event = dict[str, Any]
Integer = Annotated[int, Meta(ge=-LARGEST, le=LARGEST)]
Float = Annotated[float, Meta(gt=-EXACT, lt=EXACT)]  # so that no integer was rounded
FLOAT32_LIMIT = 2.0**128 - 2.0**103  # the least number that rounds to infinity
PLAIN = {
    "integer": Integer | None,
    "float": Float | None,
    "float32": Float | None,
    "boolean": bool | None,
    "text": str | None,
}


def read_events(body: bytes, schema: Schema) -> Batch:
    """Raises JobError. Most batches need only the decoder's checks, which take half as long."""
    try:
        return read_plain_events(body, schema)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return check_events(parse_events(body), schema)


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
    if schema.is_static:
        raise JobError("invalid", f"{schema.table} is static, so only a load can change it.")
    _hold("Events times columns", len(events) * len(schema.columns), limits.MAX_BATCH_VALUES)
    spellings = _spellings(events, schema)

    def column(name: str, convert: Callable[[Any], Any], as_is: type, needed: bool) -> list[Any]:
        values = _values(events, spellings.get(folded(name), []), name)
        kinds = set(map(type, values))
        if needed and NoneType in kinds:
            raise _fault(values.index(None), name, "it is missing")
        if kinds == {as_is} and (as_is is not int or max(map(abs, values)) <= LARGEST):
            return values
        return _each(values, convert, name)

    columns = [replace(c, has_missing=False) for c in schema.columns]
    users = column(schema.user, read_user, int, needed=True)
    values = [column(c.name, *_converter(c), needed=False) for c in columns[1:]]
    values.insert(0, column(columns[0].name, dates.read_lone_time, NoneType, needed=True))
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
    values = list(map(dict.get, events, repeat(keys[0]))) if keys else [None] * len(events)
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
    convert, as_is = KINDS["float32" if column.is_float32 else column.kind]

    def of_list(value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise ValueError("is not a list")
        if column.size and len(value) != column.size:
            raise ValueError(f"has {len(value)} items, and the column's lists have {column.size}")
        try:
            return [None if item is None else convert(item) for item in value]
        except ValueError as error:
            raise ValueError(f"has an item that {error}") from None

    return (_or_missing(of_list), NoneType) if column.is_list else (convert, as_is)


def _or_missing(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def converted(value: Any) -> Any:
        try:
            return convert(value)
        except ValueError:
            if is_missing(value):
                return None
            raise

    return converted


def _boolean(value: Any) -> bool:
    if isinstance(value, str) and (word := value.strip().lower()) in ("true", "false"):
        return word == "true"
    if value not in (True, False):
        raise ValueError("is not true or false")
    return bool(value)


def _float32(value: Any) -> float:
    if FLOAT32_LIMIT <= abs(number := read_float(value)) < math.inf:
        raise ValueError("is too large for a float32")
    return number


def _text(value: Any) -> str:
    if type(value) is float and value.is_integer():
        return str(read_integer(value))
    if type(value) not in (str, int):
        raise ValueError("is not text")
    return str(value)


def _untyped(_: Any) -> None:
    raise ValueError("has no type to fit yet. `mutoscope events create --type` gives it one")


KINDS: dict[str, tuple[Callable[[Any], Any], type]] = {
    "integer": (_or_missing(read_integer), int),
    "float": (_or_missing(read_float), float),
    "float32": (_or_missing(_float32), NoneType),
    "boolean": (_or_missing(_boolean), bool),
    "text": (_text, str),
    "time": (_or_missing(dates.read_lone_time), NoneType),
    "empty": (_or_missing(_untyped), NoneType),
}


def _fault(index: int, column: str, cause: str) -> JobError:
    return JobError("invalid", f"events[{index}], column {column!r}: {cause}.")


def _hold(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise JobError("too_large", f"{what} is {found:,}, and the limit is {limit:,}.")


def read_plain_events(body: bytes, schema: Schema) -> Batch:
    """Decodes straight into the table's types. Raises ValueError if that needs a closer look."""
    most_events = min(limits.MAX_BATCH_EVENTS, limits.MAX_BATCH_VALUES // len(schema.columns))
    is_small = len(body) <= limits.MAX_BATCH_VALUES  # and so has no more values than that
    if schema.is_static or not is_small or body.count(b"{") > most_events:
        raise ValueError
    columns = [replace(c, has_missing=False) for c in schema.columns if c.kind != "empty"]
    events = _decoder(schema.user, *columns).decode(body).events
    users, times, *values, ids = map(list, zip(*map(astuple, events), strict=True))
    if str in set(map(type, users)):
        users = list(map(read_user, users))
    moments = dates.read_usual_times(times) if set(map(type, times)) == {str} else None
    return Batch(users, ids, columns, [moments or list(map(dates.read_lone_time, times)), *values])


@lru_cache(256)
def _decoder(user: str, time: Column, *columns: Column) -> msgspec.json.Decoder[Any]:
    names = [user, time.name, *(column.name for column in columns), EVENT_ID]
    if len(set(map(folded, names))) < len(names):
        raise ValueError  # a column holds the event ids too
    optional = [*(PLAIN.get(column.type) for column in columns), str | None]
    kinds = [(Integer | str,), (str | int | float,), *((kind, None) for kind in optional)]
    fields: list[Any] = [(f"field{n}", *kind) for n, kind in enumerate(kinds)]
    rename = {field[0]: name for field, name in zip(fields, names, strict=True)}
    event: Any = msgspec.defstruct(
        "Event", fields, rename=rename, forbid_unknown_fields=True, gc=False
    )
    batch = msgspec.defstruct("Events", [("events", list[event])], forbid_unknown_fields=True)
    return msgspec.json.Decoder(batch)
