"""Brings an Arrow array of any type down to numbers, booleans, times or text, with its gaps."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mutoscope.protocol import spellings
from mutoscope.protocol.sequences import Kind
from mutoscope.sequences.sources.times import is_moment
from mutoscope.sequences.values import LATEST, MISSING, Ints, Lists, Values, float_bits

Flags = NDArray[np.bool_]

NO_VALUE = pa.array(sorted(spellings.NO_VALUE))
FLOAT_DIGITS = 15  # a float64 keeps so many, whatever they are
POWERS = np.array([float(10**n) for n in range(23)])  # those that a float64 holds exactly


def flags(mask: pa.Array) -> Flags:
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def all_missing(count: int, is_list: bool) -> Values:
    nothing = np.full(count, MISSING)
    return Lists(nothing, nothing[:0]) if is_list else nothing


def is_list(kind: pa.DataType) -> bool:
    return "list" in type(kind).__name__.lower()


def matches(texts: pa.Array, pattern: str) -> Flags:
    return flags(pc.match_substring_regex(texts, pattern))


def native_kind(kind: pa.DataType) -> Kind | None:
    """Of an array that `plain` has made."""
    if pa.types.is_integer(kind) and kind != pa.uint64():
        return "integer"
    if pa.types.is_floating(kind):
        return "float"
    return "boolean" if pa.types.is_boolean(kind) else "time" if is_moment(kind) else None


def plain(values: pa.Array) -> pa.Array:
    """Numbers, booleans and times as they are, and all else as text."""
    if pa.types.is_dictionary(values.type):
        # Arrow cannot decode a dictionary of string views, which is what Polars gives.
        is_views = pa.types.is_string_view(values.type.value_type)
        words = values.dictionary.cast(pa.large_string()) if is_views else values.dictionary
        values = words.take(values.indices)
    if native_kind(values.type):
        return values
    if pa.types.is_decimal(values.type) and values.type.scale > 0:
        return _from_decimals(values)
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


def _from_decimals(decimals: pa.Array) -> pa.Array:
    """The nearest floats, which Arrow's cast misses, or text if those could lose a digit."""
    if decimals.type.precision <= FLOAT_DIGITS:
        floats = decimals.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return pa.array(floats.round(decimals.type.scale), from_pandas=True)
    encoded = decimals.dictionary_encode()
    texts = pc.replace_substring_regex(encoded.dictionary.cast(pa.large_string()), "^0E.*", "0")
    return pc.replace_substring_regex(texts, r"\.0*$|(\.\d*[1-9])0+$", r"\1").take(encoded.indices)


def as_printed(floats: NDArray[np.float32]) -> NDArray[np.float64]:
    """Each one's shortest decimal, as a text file has it: 19.99 and not 19.9899997711.

    Arrow finds the same by way of text, in several times as long.
    """
    wide = floats.astype(np.float64)
    sizes = np.abs(wide)
    is_usual = (sizes > 1e-13) & (sizes < 1e6)
    others = np.flatnonzero(~is_usual & (sizes > 0))
    wide[others] = pa.array(floats[others]).cast(pa.string()).cast(pa.float64()).to_numpy()
    left = np.flatnonzero(is_usual)
    places = 5 - np.floor(np.log10(sizes[left])).astype(np.int64)
    while len(left):  # six digits, and then up to nine for those that need more
        rounded = np.rint(wide[left] * POWERS[places]) / POWERS[places]
        is_same = rounded.astype(np.float32) == floats[left]
        wide[left] = np.where(is_same, rounded, wide[left])
        longer = np.flatnonzero(~is_same)
        left, places = left[longer], places[longer] + 1
    return wide


def as_float32(stored: Ints, is_list: bool) -> Ints:
    """Rounds stored floats. A list's are then exact, which packs to half the size, and others are
    as they print. One that is too large becomes missing."""
    with np.errstate(over="ignore"):
        narrow = (floats := stored.view(np.float64)).astype(np.float32)
    is_lost = (stored == MISSING) | (np.isinf(narrow) & np.isfinite(floats))
    rounded = narrow.astype(np.float64) if is_list else as_printed(narrow)
    return np.where(is_lost, MISSING, float_bits(rounded))


def has_fractions(floats: pa.Array) -> bool:
    numbers = floats.to_numpy(zero_copy_only=False)
    return bool(((numbers > np.floor(numbers)) | np.isinf(numbers)).any())


def are_rounded(floats: NDArray[np.floating]) -> Flags:
    """Which are so large that their neighbours among the integers have the same float."""
    return (np.abs(floats) >= 2 ** (np.finfo(floats.dtype).nmant + 1)) & np.isfinite(floats)


def exact_integers(numbers: NDArray[Any]) -> Ints:
    """MISSING for each that is not exactly an integer that can be stored."""
    if numbers.dtype.kind == "f":
        is_exact = (numbers == np.floor(numbers)) & np.isfinite(numbers) & ~are_rounded(numbers)
    elif numbers.dtype == np.uint64:
        is_exact = numbers <= LATEST
    else:
        return numbers.astype(np.int64, copy=False)
    return np.where(is_exact, np.where(is_exact, numbers, 0).astype(np.int64), MISSING)


def as_integers(floats: pa.Array) -> pa.Array:
    """With a gap for each that is not exactly one."""
    integers = exact_integers(floats.to_numpy(zero_copy_only=False))
    return pa.array(integers, mask=integers == MISSING)


def are_present(values: pa.Array) -> Flags:
    return ~flags(values.is_null(nan_is_null=True))


def null_gaps(texts: pa.Array) -> pa.Array:
    """Without the words that exports put for no value."""
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.is_in(pc.utf8_lower(texts), NO_VALUE), None, texts)


def parsed_lists(texts: pa.Array) -> tuple[pa.Array, Flags]:
    """Lists written as JSON in a text column."""
    lists: list[list[str | None] | None] = [None] * len(texts)
    bad = np.zeros(len(texts), bool)
    for row, text in enumerate(null_gaps(texts.cast(pa.large_string())).to_pylist()):
        try:
            if text and not isinstance(items := json.loads(text), list):
                raise ValueError
            lists[row] = text and [None if item is None else _spelt(item) for item in items]
        except (ValueError, RecursionError):
            bad[row] = True
    return pa.array(lists, pa.list_(pa.large_string())), bad
