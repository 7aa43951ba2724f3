"""Works out what a file's column holds, and turns it into stored values."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mutoscope.protocol import spellings
from mutoscope.protocol.sequences import Column, Kind
from mutoscope.protocol.spellings import CURRENCY, EXACT, GAPS, NUMBERS, WHOLE
from mutoscope.sequences.sources import cells
from mutoscope.sequences.sources.cells import Flags, flags, matches, native_kind, null_gaps, plain
from mutoscope.sequences.sources.times import TimeParser
from mutoscope.sequences.values import (
    MISSING,
    Ints,
    Lists,
    Values,
    float_bits,
    is_integer,
    text_ids,
)

PATTERNS = NUMBERS | {
    "boolean": "(?i)^(true|false)$",
    "time": r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)?)?$",
}
HEAD_VALUES = 1000  # most columns of text show it within so many
ANY_NUMBER = "|".join(NUMBERS.values())
POINT_ZERO = r"^(0|-?[1-9]\d{0,14})\.0+$"
CODE = r"^[\w:/+=#.-]*\d[\w:/+=#.-]*$"  # such as 007, B00004 or a UUID
QUANTITY = (
    r"^[-+]?\d*\.\d+\D*$|^[-+]?\d+(\+|[km]?[gmb]|[KMG]B?|[km]|cm|ms|s|sec|min|h|px|x|pcs)$"
    r"|^\d{1,2}:\d\d|^\d{4}-\d\d-\d\d"
)


class Converted(NamedTuple):
    values: Values
    bad: Flags
    words: pa.RecordBatch | None = None


@dataclass
class ColumnParser:
    """One column of one file.

    `fits` has the spellings that every value so far has fitted. A number's are judged by the
    numbers alone, so that one stray word does not change how the others are read.
    """

    time_parser: TimeParser
    fits: set[str]
    expects_numbers: bool = False  # and so is surveyed to its end, whatever else it has
    parses_lists: bool = False  # it is surveyed for the items of lists that are written as text
    measures_lists: bool = False  # and so is surveyed to its end, unless their size is fixed

    native: Kind | None = None
    is_list: bool = False
    is_float32: bool = False  # or float16, which a float32 holds exactly
    size: int = 0  # of its lists, if their type fixes that
    lengths: set[int] = field(default_factory=set)  # of its lists, if it measures them
    has_values: bool = False
    all_integers: bool = True
    has_fractions: bool = False
    has_large: bool = False  # a number in text that a float might round
    marked: dict[str, str] = field(default_factory=dict)  # a value with a point, one with a comma
    is_decorated: bool = False  # with a currency, or a minus that Arrow does not read
    currencies: dict[str, str] = field(default_factory=dict)  # a value with each sign
    numbers: int = 0  # these three count values that are text in the file
    codes: int = 0
    words: int = 0
    odd_one: str | None = None  # the first value that looks like a mistake among its numbers

    may_round: bool = False  # the user has asked for floats
    drops_gap_words: bool = False  # in a text column, NULL is missing
    drops_point_zero: bool = False  # in a text column, 7.0 is 7

    @property
    def kind(self) -> Kind:
        if self.native or not self.has_values:
            return self.native if self.native and self.has_values else "empty"
        if self.style and not (self.codes or self.words):
            return self.number_kind
        return "boolean" if "boolean" in self.fits else "time" if "time" in self.fits else "text"

    @property
    def number_kind(self) -> Kind:
        """What its numbers need, apart from any words among them."""
        has_thousands = self.style in ("comma", "grouped") and self.decimal_mark is None
        is_whole = self.native != "float" and (self.all_integers or has_thousands)
        return "integer" if is_whole and not self.currencies else "float"

    @property
    def style(self) -> str | None:
        return next((style for style in NUMBERS if style in self.fits), None)

    @property
    def decimal_mark(self) -> str | None:
        mark = "," if self.style == "comma" else "."
        return mark if self.style and mark in self.marked else None

    @property
    def doubt(self) -> str | None:
        """A value such as 1,234, if it could be one and a bit, or over a thousand."""
        either = "comma" in self.fits and self.fits & {"point", "grouped"}
        return next(iter(self.marked.values()), None) if either else None

    @property
    def is_decided(self) -> bool:
        """Whether no further value could change what is known of it."""
        if self.measures_lists and not self.size:
            return False
        if self.native or not self.has_values:
            return self.has_values and (self.native != "float" or self.has_fractions)
        return self.kind == "text" and not self.expects_numbers

    def set_decimal_mark(self, mark: str) -> None:
        self.fits -= {"comma"} if mark == "." else {"point", "grouped"}

    def survey_times(self, values: pa.Array) -> None:
        """For a column that is known to hold times."""
        self._survey_shape(values)
        values = plain(values.flatten() if self.is_list else values)
        self.native, self.has_values = native_kind(values.type), values.null_count < len(values)
        self.time_parser.survey(values)

    def survey(self, values: pa.Array) -> None:
        if self.is_decided:
            return
        if self.parses_lists and not cells.is_list(values.type):
            values, _ = cells.parsed_lists(plain(values))
        self._survey_shape(values)
        items = values.flatten() if self.is_list else values
        if pa.types.is_decimal(items.type) and items.type.scale > 0:
            self.all_integers = False
            self.set_decimal_mark(".")
        self.native = native_kind((items := plain(items)).type)
        self.is_float32 = items.type in (pa.float32(), pa.float16())
        if not self.native:
            self._survey_texts(items[:HEAD_VALUES])
            if not self.is_decided:
                self._survey_texts(items[HEAD_VALUES:])
            return
        has_lists = self.is_list and values.null_count < len(values)
        self.has_values |= has_lists or bool(cells.are_present(items).any())
        if self.native == "float":
            self.has_fractions |= cells.has_fractions(items)

    def _survey_shape(self, values: pa.Array) -> None:
        self.is_list = cells.is_list(values.type)
        self.size = values.type.list_size if pa.types.is_fixed_size_list(values.type) else 0
        if self.is_list and self.measures_lists:
            self.lengths.update(values.value_lengths().drop_null().unique().to_pylist())

    def _survey_texts(self, values: pa.Array) -> None:
        texts = null_gaps(values.unique()).drop_null()
        self.has_values |= len(texts) > 0
        for name in self.fits - set(NUMBERS):
            if not matches(texts, PATTERNS[name]).all():
                self.fits.discard(name)
        if self.fits - set(NUMBERS) or not (self.style or self.expects_numbers):
            self.words += len(texts)
            return
        strays = self._survey_numbers(texts.filter(pc.invert(is_integer(texts))))
        self.has_large |= (pc.max(pc.binary_length(texts)).as_py() or 0) > 15 and bool(
            matches(texts, r"^[+-]?\d{16}|[eE]\+\d\d").any()
        )
        if not len(strays):
            self.numbers += len(values) - values.null_count
            return
        is_code = matches(strays, CODE) & ~matches(strays, QUANTITY)
        counts = pc.value_counts(null_gaps(values).drop_null())
        codes, words = (
            pc.sum(counts.field(1).filter(pc.is_in(counts.field(0), some)), min_count=0).as_py()
            for some in (strays.filter(is_code), strays.filter(~is_code))
        )
        self.numbers += pc.sum(counts.field(1)).as_py() - codes - words
        self.codes, self.words = self.codes + codes, self.words + words
        odd = strays if self.has_fractions else strays.filter(~is_code)
        self.odd_one = self.odd_one or next(iter(odd[:1].to_pylist()), None)

    def _survey_numbers(self, texts: pa.Array) -> pa.Array:
        """Of texts that are no plain integers. Gives back those that are no numbers at all."""
        numbers, strays = texts, texts[:0]
        fitting = {style for style in self.fits if matches(texts, NUMBERS[style]).all()}
        if not fitting:
            amounts = _undecorated(texts)
            is_number = matches(amounts, ANY_NUMBER)
            numbers, strays = amounts.filter(is_number), texts.filter(~is_number)
            self.is_decorated |= not numbers.equals(texts.filter(is_number))
            prices = texts.filter(is_number & matches(texts, CURRENCY))
            for sign in pc.extract_regex(prices, f"(?P<sign>{CURRENCY})").field(0).unique():
                price = prices.filter(pc.match_substring(prices, sign.as_py()))[0]
                self.currencies.setdefault(sign.as_py(), price.as_py())
            fitting = {style for style in self.fits if matches(numbers, NUMBERS[style]).all()}
        self.fits = fitting
        self.all_integers &= not len(numbers)
        for mark in {".", ","} - self.marked.keys():
            for text in numbers.filter(pc.match_substring(numbers, mark))[:1].to_pylist():
                self.marked[mark] = text
        if not self.has_fractions:
            rest = numbers.filter(~matches(numbers, rf"^[+-]?({WHOLE})([.,]0*)?$"))
            is_pointed = matches(rest, NUMBERS["point"]).all()
            self.has_fractions = not is_pointed or cells.has_fractions(_as_floats(rest))
        return strays

    def convert(self, values: pa.Array, column: Column) -> Converted:
        if not column.is_list:
            values = plain(values)
            if column.kind == "float" and values.type == pa.float32():
                values = pa.array(cells.as_printed(values.to_numpy(zero_copy_only=False)))
            return self._items(values, column)
        bad = np.zeros(len(values), bool)
        if not cells.is_list(values.type):
            values, bad = cells.parsed_lists(plain(values))
        lengths = values.value_lengths().cast(pa.int64()).fill_null(MISSING).to_numpy()
        items, bad_items, words = self._items(plain(values.flatten()), column)
        bad[np.repeat(np.arange(len(values)), lengths.clip(min=0))[bad_items]] = True
        if column.size:
            bad |= (lengths != column.size) & (lengths != MISSING)
        return Converted(Lists(lengths, np.asarray(items)), bad, words)

    def cause(self, text: str, column: Column) -> str:
        """Why `convert` found this value bad."""
        needs = f"as the column {column.name} needs"
        if column.is_list:
            return f"is not a {column.type}, {needs}"
        if column.kind == "time":
            return self.time_parser.cause(text)
        if column.kind == "boolean":
            return f"is not true or false, {needs}"
        fault = "is not a number" if column.kind == "float" else spellings.ROUNDED
        try:
            (spellings.read_float if column.kind == "float" else spellings.read_integer)(text)
        except ValueError as error:
            fault = str(error)
        else:
            fault = "is too large for a float32" if column.is_float32 else fault
        if column.kind == "text":
            return f"{spellings.ROUNDED}, so it is no id for the column {column.name}"
        if fault == spellings.ROUNDED:
            return f"{fault}. If {column.name} holds no ids, pass --type {column.name}=float"
        if fault == spellings.WOULD_ROUND:
            return (
                f"{fault}, and the column {column.name} has floats. If it holds no ids, pass "
                f"--type {column.name}=float"
            )
        return f"{fault}, {needs}"

    def _items(self, values: pa.Array, column: Column) -> Converted:
        converted = self._scalars(values, column.kind)
        if not column.is_float32 or self.is_float32:
            return converted
        rounded = cells.as_float32(stored := np.asarray(converted.values), column.is_list)
        return Converted(rounded, converted.bad | ((rounded == MISSING) & (stored != MISSING)))

    def _scalars(self, values: pa.Array, kind: Kind) -> Converted:
        native = native_kind(values.type)
        if kind == "time":
            values = values if native else null_gaps(values)
            moments = self.time_parser.read(values)
            return Converted(moments, (moments == MISSING) & cells.are_present(values))
        if native == kind != "float" or (native, kind) == ("float", "integer"):
            integers = cells.as_integers(values) if native == "float" else values
            numbers = integers.cast(pa.int64()).fill_null(MISSING).to_numpy()
            return Converted(numbers, (numbers == MISSING) & cells.are_present(values))
        if kind == "float" and native in ("integer", "float"):
            floats = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            bad = np.zeros(len(values), bool)
            if native == "integer" and not self.may_round:
                large = np.flatnonzero(np.abs(floats) >= EXACT)
                bad[large] = [float(n) != n for n in values.take(large).to_pylist()]
            return Converted(float_bits(floats), bad)
        if native == "float":
            converted = self._texts(_printed(values), kind)
            is_rounded = cells.are_rounded(values.to_numpy(zero_copy_only=False))
            return converted._replace(bad=converted.bad | is_rounded)
        return self._texts(values.cast(pa.large_string()), kind)

    def _texts(self, values: pa.Array, kind: Kind) -> Converted:
        encoded = values.dictionary_encode()
        texts, slots = encoded.dictionary, encoded.indices.fill_null(-1).to_numpy()
        if kind == "text":
            known, bad, words = self._hashed(texts)
        else:
            known, words = self._parsed(given := null_gaps(texts), kind), None
            bad = (known == MISSING) & flags(given.is_valid())
        return Converted(np.append(known, MISSING)[slots], np.append(bad, False)[slots], words)

    def _hashed(self, texts: pa.Array) -> Converted:
        bad = np.zeros(len(texts), bool)
        if self.drops_point_zero:
            texts = pc.replace_substring_regex(texts, POINT_ZERO, r"\1")
            bad = matches(texts, r"^-?(\d{16,}\.0+|\d\.\d+[eE]\+\d\d)$")
        is_gap = flags(
            null_gaps(texts).is_null()
            if self.drops_gap_words
            else pc.equal(texts, spellings.NO_TEXT)
        )
        ids = text_ids(texts.to_pylist())
        words = pa.record_batch({"id": ids, "text": texts})
        if is_gap.any():
            ids, words = np.where(is_gap, MISSING, ids), words.filter(~is_gap)
        return Converted(ids, bad, words)

    def _parsed(self, texts: pa.Array, kind: Kind) -> Ints:
        if kind == "boolean":
            words = pa.array(["false", "true", "0", "1", "f", "t", "no", "yes"])
            index = pc.index_in(pc.utf8_lower(texts), words).fill_null(-1).to_numpy()
            return np.where(index < 0, MISSING, index.astype(np.int64) % 2)
        if self.is_decorated:
            texts = _undecorated(texts)
        if (style := self.style or "point") != "point":
            marks = f"[.{GAPS}]" if style == "comma" else f"[,{GAPS}]"
            texts = _only(texts, rf"{NUMBERS[style]}|^-?\d+$")
            texts = pc.replace_substring(pc.replace_substring_regex(texts, marks, ""), ",", ".")
        # Arrow reads the plainest spellings. `spellings` has the last word on all others.
        if kind == "integer":
            if not self.all_integers:
                texts = pc.replace_substring_regex(texts, POINT_ZERO, r"\1")
            integers = pc.if_else(is_integer(texts), texts, None).cast(pa.int64())
            known = integers.fill_null(MISSING).to_numpy().copy()
        else:
            floats = _as_floats(_only(texts, NUMBERS["point"])).to_numpy(zero_copy_only=False)
            known = float_bits(np.where(np.abs(floats) < EXACT, floats, np.nan))
        others = np.flatnonzero((known == MISSING) & flags(texts.is_valid()))
        for index, text in zip(others, texts.take(others).to_pylist(), strict=True):
            with suppress(ValueError):
                if kind == "integer":
                    known[index] = spellings.read_integer(text)
                else:
                    known[index] = float_bits(np.array(spellings.read_float(text, self.may_round)))
        return known


def _only(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)


def _undecorated(texts: pa.Array) -> pa.Array:
    for pattern, replacement in spellings.DECORATIONS.items():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _as_floats(texts: pa.Array) -> pa.Array:
    return pc.utf8_ltrim(texts, "+").cast(pa.float64())


def _printed(floats: pa.Array) -> pa.Array:
    """An integer has no point or exponent, and NaN is a gap."""
    others = pc.if_else(floats.is_null(nan_is_null=True), None, floats)
    return pc.coalesce(
        *(each.cast(pa.large_string()) for each in (cells.as_integers(floats), others))
    )
