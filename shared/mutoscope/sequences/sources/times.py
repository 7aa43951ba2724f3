"""Reads one file's column of times, as `dates` reads one, with what the column as a whole shows."""

import re
from contextlib import suppress
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mutoscope.errors import MutoscopeError
from mutoscope.protocol import dates
from mutoscope.protocol.dates import LEAST_US, LIMIT_US, SPREADSHEET_DAYS, UNITS
from mutoscope.sequences.values import MISSING, Ints

EXCEL_EPOCH_DAYS = 25_569
SAMPLE = 200
LEAST_EPOCH = 1e8  # smaller times count from some start of their own


def is_moment(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


class TimeParser:
    """`given` is a unit of UNITS, or a pattern for strptime."""

    def __init__(self, given: str | None) -> None:
        if given and given not in UNITS and "%" not in given:
            raise MutoscopeError(
                f"--time-format takes {', '.join(UNITS)} or a pattern such as %d/%m/%Y, and got "
                f"{given!r}."
            )
        self._given = given
        self._typical: float | None = None  # the usual size of its numbers
        self._is_compact = False  # whether most of those are a date's digits
        self._day_first: bool | None = None

    def survey(self, values: pa.Array) -> None:
        if self._given or is_moment(values.type):
            return
        is_text = pa.types.is_large_string(values.type)
        if self._typical is None:
            texts = values.drop_null()[:10_000].cast(pa.large_string())
            self._survey_numbers(texts.filter(pc.match_substring_regex(texts, dates.NUMBER)))
        if is_text and self._day_first is None:
            found = pc.extract_regex(values, dates.NUMERIC).drop_null()
            first, second = (found.field(i).cast(pa.int8()).to_numpy() for i in (0, 2))
            self._day_first = next(map(bool, (first > 12)[(first > 12) != (second > 12)]), None)

    def read(self, values: pa.Array) -> Ints:
        """Microseconds, and MISSING for what `cause` can explain."""
        if is_moment(values.type):
            moments = values.to_numpy(zero_copy_only=False).astype("datetime64[us]").view(np.int64)
        elif not self._is_pattern and (numbers := _numbers(values)) is not None:
            moments = self._epochs(numbers)
            if len(others := np.flatnonzero(moments == MISSING)):
                moments[others] = self._written(values.take(others).cast(pa.large_string()))
        else:
            moments = self._written(values.cast(pa.large_string()))
        return np.where((moments >= LEAST_US) & (moments <= LIMIT_US), moments, MISSING)

    def cause(self, text: str) -> str:
        try:
            self._one(text.strip())
        except ValueError as error:
            return str(error)
        return dates.OUTSIDE

    @property
    def _is_pattern(self) -> bool:
        return self._given not in UNITS if self._given else self._is_compact

    @property
    def _unit(self) -> str:
        return self._given or dates.epoch_unit(self._typical or 0)

    def _survey_numbers(self, texts: pa.Array) -> None:
        sample = texts.take(np.arange(0, len(texts), len(texts) // SAMPLE + 1)).to_pylist()
        if numbers := [dates.as_number(text) or 0 for text in sample]:
            self._typical = float(sorted(map(abs, numbers))[len(numbers) // 2])
            self._is_compact = 2 * sum(map(dates.is_compact, numbers)) >= len(numbers)

    def _epochs(self, numbers: pa.Array) -> Ints:
        """MISSING for those that do not fit the column."""
        present, raw = numbers.is_valid().to_numpy(False), numbers.fill_null(0).to_numpy()
        raw = raw - EXCEL_EPOCH_DAYS if self._unit == "excel" else raw
        scaled = raw * UNITS[self._unit]
        good = present & (np.abs(scaled) <= LIMIT_US)
        if not self._given:
            good &= self._fits(np.abs(raw))
        if raw.dtype.kind == "f":
            grain = 1000 if self._unit == "excel" else 1
            exact = np.round(np.where(good, scaled, 0) / grain).astype(np.int64) * grain
        else:
            exact = raw // 1000 if self._unit == "ns" else raw * int(UNITS[self._unit])
        return np.where(good, exact, MISSING)

    def _fits(self, sizes: np.ndarray) -> np.ndarray:
        if (typical := self._typical or 0) >= LEAST_EPOCH:
            return (sizes > typical / 5) & (sizes < typical * 5)  # or it lost or gained a digit
        return (sizes < 1e11) & (not SPREADSHEET_DAYS[0] < typical < SPREADSHEET_DAYS[1])

    def _written(self, texts: pa.Array) -> Ints:
        if not self._given:
            for zone in ("UTC", None):  # Arrow reads plain ISO 8601 a hundred times faster
                with suppress(pa.ArrowException):
                    iso = texts.cast(pa.timestamp("us", zone)).cast(pa.int64())
                    return iso.fill_null(MISSING).to_numpy()
        encoded = texts.dictionary_encode()
        known = np.full(len(encoded.dictionary) + 1, MISSING)
        for i, text in enumerate(encoded.dictionary.to_pylist()):
            with suppress(ValueError):
                known[i] = self._one(text.strip())
        return known[encoded.indices.fill_null(-1).to_numpy()]

    def _one(self, text: str) -> int:
        if self._given and self._given not in UNITS:
            try:
                return dates.micros(datetime.strptime(text, self._given))
            except (ValueError, re.error):
                raise ValueError(f"does not fit --time-format {self._given!r}") from None
        if (number := dates.as_number(text)) is None:
            return dates.read_time(text, self._day_first)
        if not self._is_compact:
            one = pa.array([number if abs(number) < 2**63 else float(number)])
            if (moment := int(self._epochs(one)[0])) != MISSING:
                return moment
        if self._given:
            raise ValueError(dates.OUTSIDE)
        if not dates.is_compact(number):
            self._check_stray(number)
        return dates.read_time(text)

    def _check_stray(self, number: float) -> None:
        """Of a number that is not like the others in its column."""
        typical = self._typical or 0
        if self._is_compact:
            if abs(number) < LEAST_EPOCH or str(number).startswith(("19", "20")):
                raise ValueError("is not a date's digits, as the others are, and may be cut short")
        elif SPREADSHEET_DAYS[0] < typical < SPREADSHEET_DAYS[1]:
            raise ValueError(dates.DAY_OR_SECONDS)
        else:
            is_short = abs(number) < typical
            fault = "too few digits for its column, and may be cut short"
            raise ValueError(
                f"has {fault if is_short else 'too many digits for its column'}. If it is right, "
                f"pass --time-format {self._unit}"
            )


def _numbers(values: pa.Array) -> pa.Array | None:
    if pa.types.is_floating(values.type):
        return values.cast(pa.float64())
    for kind in () if pa.types.is_boolean(values.type) else (pa.int64(), pa.float64()):
        with suppress(pa.ArrowException):
            return values.cast(kind)
    return None
