"""Works out what a file's column holds, and turns it into stored values."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mutoscope.protocol.sequences import Column, Kind
from mutoscope.sequences.files.cells import (
    Flags,
    are_whole,
    flags,
    is_list,
    meant,
    native_kind,
    parsed_lists,
    plain,
    without_nan,
)
from mutoscope.sequences.files.clock import Clock
from mutoscope.sequences.layout.ids import (
    MISSING,
    Ints,
    Lists,
    Values,
    is_integer,
    text_ids,
    user_ids,
)

WHOLE = "0|[1-9][0-9]{0,17}"  # a longer one is an id, and one with a leading zero is a code
GAPS = "' \xa0\u202f"  # between thousands
PATTERNS = {
    "whole": rf"^[+-]?({WHOLE})([.,]0*)?$",
    "point": rf"(?i)^[+-]?((({WHOLE})(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf(inity)?)$",
    "grouped": rf"^[+-]?({WHOLE}|[1-9]\d?\d?([,{GAPS}]\d\d\d)+)(\.\d+)?$",
    "comma": rf"(?i)^[+-]?({WHOLE}|[1-9]\d?\d?([.{GAPS}]\d\d\d)+)(,\d+)?(e[+-]?\d+)?$",
    "boolean": "(?i)^(true|false)$",
    "time": r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)?)?$",
}
STYLES = ("point", "comma", "grouped")
NOUNS = {"integer": "an integer", "float": "a number", "boolean": "true or false"}


class Converted(NamedTuple):
    values: Values
    bad: Flags
    words: pa.RecordBatch | None = None


@dataclass
class Field:
    """One column of one file. `fits` has the spellings that every value so far has fitted."""

    clock: Clock
    fits: set[str]
    native: Kind | None = None
    is_list: bool = False
    has_values: bool = False
    all_integers: bool = True
    marked: dict[str, str] = field(default_factory=dict)  # a value with a point, one with a comma
    odd_one: str | None = None  # a value that made text of a column of numbers

    @property
    def kind(self) -> Kind:
        if self.native or not self.has_values:
            return self.native or "empty"
        if self.all_integers or (self.style in ("comma", "grouped") and self.decimal_mark is None):
            return "integer"
        if self.style:
            return "float"
        return "boolean" if "boolean" in self.fits else "time" if "time" in self.fits else "text"

    @property
    def style(self) -> str | None:
        return next((style for style in STYLES if style in self.fits), None)

    @property
    def decimal_mark(self) -> str | None:
        mark = "," if self.style == "comma" else "."
        return mark if self.style and mark in self.marked else None

    @property
    def doubt(self) -> str | None:
        """A value such as 1,234, if it could be one and a bit, or over a thousand."""
        either = "comma" in self.fits and self.fits & {"point", "grouped"}
        return next(iter(self.marked.values()), None) if either else None

    def settle_decimals(self, mark: str) -> None:
        self.fits -= {"comma"} if mark == "." else {"point", "grouped"}

    def survey(self, values: pa.Array, reads_times: bool) -> None:
        self.is_list = is_list(values.type)
        values = plain(values.flatten() if self.is_list else values)
        self.native = native_kind(values.type)
        if self.native == "float" and not are_whole(values):
            self.fits.discard("whole")
        if reads_times:
            self.clock.survey(values)
        elif not self.native and (self.fits or not self.has_values):
            self._survey_texts(meant(values.unique()).drop_null())

    def _survey_texts(self, texts: pa.Array) -> None:
        def fitting(pattern: str) -> Flags:
            return flags(pc.match_substring_regex(others, pattern))

        others, was_numeric = texts.filter(pc.invert(is_integer(texts))), self.style
        self.has_values |= len(texts) > 0
        self.all_integers &= not len(others)
        self.fits -= {"boolean", "time"} if len(others) < len(texts) else set()
        self.fits = {name for name in self.fits if fitting(PATTERNS[name]).all()}
        for mark in ".," if self.style else "":
            for text in others.filter(pc.match_substring(others, mark))[:1].to_pylist():
                self.marked.setdefault(mark, text)
        if was_numeric and not self.style:
            words = others.filter(~fitting(r"^[-+.,\d]+$"))
            self.odd_one = words[0].as_py() if 0 < len(words) <= len(texts) / 3 else None

    def convert(self, values: pa.Array, column: Column) -> Converted:
        if not column.is_list:
            return self._scalars(plain(values), column.kind)
        bad = np.zeros(len(values), bool)
        if not is_list(values.type):
            values, bad = parsed_lists(plain(values))
        lengths = values.value_lengths().cast(pa.int64()).fill_null(MISSING).to_numpy()
        items, bad_items, words = self._scalars(plain(values.flatten()), column.kind)
        bad[np.repeat(np.arange(len(values)), lengths.clip(min=0))[bad_items]] = True
        return Converted(Lists(lengths, np.asarray(items)), bad, words)

    def cause(self, text: str, column: Column) -> str:
        if column.kind == "time" and not column.is_list:
            return self.clock.cause(text)
        noun = f"a {column.type}" if column.is_list else NOUNS[column.kind]
        return f"is not {noun}, as the column {column.name} needs"

    def _scalars(self, values: pa.Array, kind: Kind) -> Converted:
        native = native_kind(values.type)
        if kind == "time":
            values = values if native else meant(values)
            moments = self.clock.read(values)
            return Converted(
                moments, (moments == MISSING) & ~flags(values.is_null(nan_is_null=True))
            )
        if native == kind != "float":
            numbers = values.cast(pa.int64()).fill_null(MISSING).to_numpy()
            return Converted(numbers, (numbers == MISSING) & flags(values.is_valid()))
        if kind == "float" and native in ("integer", "float"):
            floats = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            return Converted(float_bits(floats), np.zeros(len(values), bool))
        if native == "float":
            values = without_nan(values)
        encoded = values.cast(pa.large_string()).dictionary_encode()
        texts, slots = encoded.dictionary, encoded.indices.fill_null(-1).to_numpy()
        if kind == "text":
            known, bad = text_ids(texts.to_pylist()), np.zeros(len(texts), bool)
        else:
            known = self._parsed(given := meant(texts), kind)
            bad = (known == MISSING) & flags(given.is_valid())
        words = pa.record_batch({"id": known, "text": texts}) if kind == "text" else None
        return Converted(np.append(known, MISSING)[slots], np.append(bad, False)[slots], words)

    def _parsed(self, texts: pa.Array, kind: Kind) -> Ints:
        def matching(name: str) -> pa.Array:
            return pc.if_else(pc.match_substring_regex(texts, PATTERNS[name]), texts, None)

        if kind == "boolean":
            words = pa.array(["false", "true", "0", "1", "f", "t", "no", "yes"])
            index = pc.index_in(pc.utf8_lower(texts), words).fill_null(-1).to_numpy()
            return np.where(index < 0, MISSING, index.astype(np.int64) % 2)
        style = self.style or "point"
        if style != "point":
            marks = f"[.{GAPS}]" if style == "comma" else f"[,{GAPS}]"
            texts = pc.replace_substring(
                pc.replace_substring_regex(matching(style), marks, ""), ",", "."
            )
        if kind == "integer":
            whole = pc.replace_substring_regex(matching("whole"), r"^\+|[.,]0*$", "")
            integers = pc.if_else(is_integer(texts), texts, whole)
            return integers.cast(pa.int64()).fill_null(MISSING).to_numpy()
        numbers = pc.utf8_ltrim(pc.if_else(is_integer(texts), texts, matching("point")), "+")
        return float_bits(numbers.cast(pa.float64()).to_numpy(zero_copy_only=False))


def float_bits(floats: NDArray[np.float64]) -> Ints:
    # Adding zero turns -0.0, whose bits are those of MISSING, into 0.0.
    return np.where(np.isnan(floats), MISSING, (floats + 0.0).view(np.int64))


def convert_users(values: pa.Array) -> Converted:
    values = plain(values)
    if native_kind(values.type) == "integer":
        return Converted(values.cast(pa.int64()).fill_null(0).to_numpy(), flags(values.is_null()))
    if native_kind(values.type) == "float":  # what pandas makes of integers with a gap
        values = without_nan(values)
    encoded = values.cast(pa.large_string()).dictionary_encode()
    names, slots = encoded.dictionary, encoded.indices.fill_null(-1).to_numpy()
    ids, is_blank = user_ids(names), flags(pc.equal(names, ""))
    words = pa.record_batch({"id": ids, "text": names}).filter(pc.invert(is_integer(names)))
    return Converted(np.append(ids, 0)[slots], np.append(is_blank, True)[slots], words)
