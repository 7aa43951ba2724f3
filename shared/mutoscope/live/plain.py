"""Decodes a batch straight into a table's types, if its names and values need no interpreting."""

from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import astuple

from mutoscope.protocol import dates, limits
from mutoscope.protocol.events import EVENT_ID
from mutoscope.protocol.ids import folded, read_user
from mutoscope.protocol.sequences import Column, Schema
from mutoscope.protocol.spellings import EXACT, LARGEST
from mutoscope.protocol.stream import Batch

Integer = Annotated[int, Meta(ge=-LARGEST, le=LARGEST)]
Float = Annotated[float, Meta(gt=-EXACT, lt=EXACT)]  # so that no integer was rounded
PLAIN = {
    "integer": Integer | None,
    "float": Float | None,
    "boolean": bool | None,
    "text": str | None,
}


def read_plain_events(body: bytes, schema: Schema) -> Batch:
    """Raises ValueError for any batch that needs a closer look, which may still accept it."""
    most_events = min(limits.MAX_BATCH_EVENTS, limits.MAX_BATCH_VALUES // len(schema.columns))
    is_small = len(body) <= limits.MAX_BATCH_VALUES  # and so has no more values than that
    if not is_small or body.count(b"{") > most_events:
        raise ValueError
    columns = [Column(c.name, c.kind, c.is_list) for c in schema.columns if c.kind != "empty"]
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
