"""Brings an Arrow array of any type down to numbers, booleans, times or text, with its gaps."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mutoscope.protocol.sequences import Kind
from mutoscope.sequences.files.clock import is_moment

Flags = NDArray[np.bool_]

NO_VALUE = pa.array([
    "", "null", "none", "na", "n/a", "#n/a", "nan", "nat", "<na>", "\\n", "-",
    "#div/0!", "#value!", "#ref!", "#num!", "#name?",
])  # fmt: skip


def flags(mask: pa.Array) -> Flags:
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def is_list(kind: pa.DataType) -> bool:
    return "list" in type(kind).__name__.lower()


def native_kind(kind: pa.DataType) -> Kind | None:
    if pa.types.is_integer(kind) and kind != pa.uint64():
        return "integer"
    if pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale):
        return "float"
    return "boolean" if pa.types.is_boolean(kind) else "time" if is_moment(kind) else None


def plain(values: pa.Array) -> pa.Array:
    """Numbers, booleans and times as they are, and all else as text."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if native_kind(values.type):
        return values.cast(pa.float64()) if pa.types.is_decimal(values.type) else values
    if not pa.types.is_nested(values.type) and not isinstance(values.type, pa.BaseExtensionType):
        try:
            return values.cast(pa.large_string())
        except pa.ArrowException:
            pass  # bytes that are no text, for one
    return pa.array(
        [None if v is None else _spelt(v) for v in values.to_pylist()], pa.large_string()
    )


def _spelt(value: object) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, default=_spelt, ensure_ascii=False, separators=(",", ":"))
    return value.hex() if isinstance(value, bytes) else str(value)


def are_whole(floats: pa.Array) -> bool:
    numbers = floats.to_numpy(zero_copy_only=False)
    return bool(
        (np.isnan(numbers) | ((numbers == np.floor(numbers)) & (abs(numbers) <= 2**53))).all()
    )


def without_nan(floats: pa.Array) -> pa.Array:
    """And as integers if they are whole, so that their text has no point or exponent."""
    floats = pc.if_else(floats.is_null(nan_is_null=True), None, floats)
    return floats.cast(pa.int64(), safe=False) if are_whole(floats) else floats


def meant(texts: pa.Array) -> pa.Array:
    """Without the words that exports put for no value."""
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.is_in(pc.utf8_lower(texts), NO_VALUE), None, texts)


def parsed_lists(texts: pa.Array) -> tuple[pa.Array, Flags]:
    """Lists written as JSON in a text column."""
    lists: list[list[str | None] | None] = [None] * len(texts)
    bad = np.zeros(len(texts), bool)
    for row, text in enumerate(meant(texts.cast(pa.large_string())).to_pylist()):
        try:
            if text and not isinstance(items := json.loads(text), list):
                raise ValueError
            lists[row] = text and [None if item is None else _spelt(item) for item in items]
        except (ValueError, RecursionError):
            bad[row] = True
    return pa.array(lists, pa.list_(pa.large_string())), bad
