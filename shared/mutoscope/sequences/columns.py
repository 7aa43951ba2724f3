"""Columns as they are stored: their keys, their places in a segment, and casts between types.

    key = NAME                  the first column of that name
        | " " VERSION " " NAME  a later one, which that version made

No name begins with a space. A column that is dropped and added again, or that changes its type,
gets a new key, so earlier versions keep their values. Only integers that widen to floats stay under
their key, as they can be read back.

The hidden column ARRIVAL orders events of the same time, and says which snapshots see an event:

    arrival = serial * SERIAL_STEP + version

A live event has its record's serial, and no version. A loaded one has its load's version, and the
serial that the stream had reached by then.

A static table has one row for each key. Its time is the hidden column NO_TIME, which holds ALWAYS.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from mutoscope.protocol.ids import folded
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.values import MISSING, Ints, distinct, is_integer, text_ids

ARRIVAL = ""  # when an event came
ORIGIN = " origin"  # the file that it was loaded from, if the load had partitions
REVIVAL = " revival"  # the rollback that brought it back, before which no version shows this copy
HIDDEN = {key: Column(key, "integer") for key in (ARRIVAL, ORIGIN, REVIVAL)}
TIME_GROUP, ARRIVAL_GROUP = 0, 1
BESIDE_TIME = (TIME_GROUP, 1)
NUMBERS = ("integer", "float")
Places = dict[str, tuple[int, int]]
"""Each key's group, which is a value in RocksDB, and its block in that."""

ALWAYS = -62_135_596_800 * 10**6  # the start of the year 1, before any event
SERIAL_STEP = 1_000_000  # a power of ten, which blocks divide out
WORDS = pa.schema([("id", pa.int64()), ("text", pa.large_string())])
TYPES = {
    "integer": pa.int64(),
    "float": pa.float64(),
    "boolean": pa.bool_(),
    "time": pa.timestamp("us", "UTC"),
    "text": pa.large_string(),
    "empty": pa.null(),
}


def place(columns: list[Column], places: Places) -> Places:
    """Nearly every scan wants the time and one more column, so the first shares its values."""
    places = dict(places)
    if not places:
        places |= {columns[0].name: (TIME_GROUP, 0), ARRIVAL: (ARRIVAL_GROUP, 0)}
        for column in [c for c in columns[1:] if not c.is_list and c.kind != "empty"][:1]:
            places[column.name] = BESIDE_TIME
    for column in columns:
        if column.name not in places:
            places[column.name] = (max(places.values())[0] + 1, 0)
    return places


def keyed(columns: list[Column], keys: Mapping[str, str]) -> list[Column]:
    """The columns, each with its key for a name."""
    return [replace(c, name=keys[c.name]) if c.name in keys else c for c in columns]


def later_key(name: str, version: int) -> str:
    return f" {version} {name}"


def name_of(key: str) -> str:
    return key.split(" ", 2)[-1] if key.startswith(" ") else key


def folded_name(key: str) -> str:
    """What all the keys of one name have in common."""
    return folded(name_of(key))


def can_hold(stored: Column, column: Column) -> bool:
    """Whether `column` may go on under the key of `stored`."""
    if "empty" in (stored.kind, column.kind):
        return True
    return stored.is_list == column.is_list and (
        stored.kind == column.kind or (stored.kind, column.kind) == ("integer", "float")
    )


def can_fill(stored: Column, column: Column) -> bool:
    """Whether the values of `stored` mean something in `column`, which has another type."""
    is_alike = stored.is_list == column.is_list
    return is_alike and stored.kind in NUMBERS and column.kind in (*NUMBERS, "text")


def arrow_type(column: Column) -> pa.DataType:
    item = pa.float32() if column.is_float32 else TYPES[column.kind]
    if column.size:
        return pa.list_(item, column.size)
    return pa.large_list(item) if column.is_list else item


def recast(values: Ints, kind: str, wanted: str, words: pa.RecordBatch | None = None) -> Ints:
    """A value that the other type cannot hold becomes missing. Text needs its `words`."""
    if kind == wanted:
        return values
    if (kind, wanted) == ("integer", "float"):
        return np.where(values == MISSING, MISSING, values.astype(np.float64).view(np.int64))
    if (kind, wanted) == ("float", "integer"):
        floats = values.view(np.float64)
        is_whole = (values != MISSING) & (floats == np.trunc(floats)) & (np.abs(floats) < 2.0**63)
        return np.where(is_whole, floats, MISSING).astype(np.int64)
    if kind in NUMBERS and wanted == "text":
        numbers = _present(values)
        return _mapped(values, numbers, text_ids(_spellings(numbers, kind)))
    if kind == "text" and wanted in NUMBERS and words:
        plain = words.filter(is_integer(words["text"])).sort_by("id")
        integers = _mapped(values, plain["id"].to_numpy(), plain["text"].cast("int64").to_numpy())
        return recast(integers, "integer", wanted)
    return np.full(len(values), MISSING)


def spelt(values: Ints, kind: str) -> pa.RecordBatch:
    """The words of numbers that have become text."""
    texts = _spellings(_present(values), kind)
    return pa.record_batch([text_ids(texts), texts], WORDS)


def hashes_of(values: Ints, kind: str) -> Ints:
    """The ids that values have as text, which a change of their column's type leaves alone."""
    if kind == "text":
        return values
    return text_ids(_spellings(values, "float" if kind == "float" else "integer"))


def _present(values: Ints) -> Ints:
    return distinct(values[values != MISSING])


def _spellings(numbers: Ints, kind: str) -> list[str]:
    if kind == "integer":
        return list(map(str, numbers.tolist()))
    return [str(int(x) if x.is_integer() else x) for x in numbers.view(np.float64).tolist()]


def _mapped(values: Ints, ascending: Ints, results: Ints) -> Ints:
    slots = ascending.searchsorted(values)
    is_known = np.append(ascending, MISSING)[slots] == values
    return np.where(is_known, np.append(results, MISSING)[slots], MISSING)
