"""Finds the `TimeFormat` of a file's column of times, and applies it to a batch at once."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mutoscope.errors import MutoscopeError
from mutoscope.protocol import dates
from mutoscope.protocol.dates import LEAST_US, LIMIT_US, UNITS
from mutoscope.sequences.values import MISSING, Ints

SAMPLE = 200
DAY_AND_MONTH = rf"(?i)^{dates.WEEKDAY}(?P<a>\d\d?)[ ./-]+(?P<b>\d\d?)[ ,./-]+\d\d"


def is_moment(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


class TimeParser:
    def __init__(self, given: str | None) -> None:
        if given and given not in UNITS and "%" not in given:
            raise MutoscopeError(
                f"--time-format takes {', '.join(UNITS)} or a pattern such as %d/%m/%Y, and got "
                f"{given!r}."
            )
        self._format = dates.TimeFormat(given)

    def survey(self, values: pa.Array) -> None:
        if (known := self._format).given or is_moment(values.type):
            return
        if known.typical is None:
            texts = values.drop_null()[:10_000].cast(pa.large_string())
            texts = texts.filter(pc.match_substring_regex(texts, dates.NUMBER))
            sample = texts.take(np.arange(0, len(texts), len(texts) // SAMPLE + 1)).to_pylist()
            if numbers := [dates.as_number(text) or 0 for text in sample]:
                known.typical = float(sorted(map(abs, numbers))[len(numbers) // 2])
                known.is_compact = 2 * sum(map(dates.is_compact, numbers)) >= len(numbers)
        if known.day_first is None and pa.types.is_large_string(values.type):
            numeric = values.filter(pc.match_substring_regex(values, DAY_AND_MONTH))
            found = pc.extract_regex(numeric, DAY_AND_MONTH)
            a, b = (found.field(name).cast(pa.int8()).to_numpy() > 12 for name in "ab")
            known.day_first = next(map(bool, a[a != b]), None)

    def read(self, values: pa.Array) -> Ints:
        """Microseconds, and MISSING for what `cause` can explain."""
        if is_moment(values.type):
            moments = values.to_numpy(zero_copy_only=False).astype("datetime64[us]").view(np.int64)
        elif (unit := self._format.unit) and (numbers := _numbers(values)) is not None:
            moments = self._epochs(numbers, unit)
            if len(others := np.flatnonzero(moments == MISSING)):
                moments[others] = self._written(values.take(others).cast(pa.large_string()))
        else:
            moments = self._written(values.cast(pa.large_string()))
        return np.where((moments >= LEAST_US) & (moments <= LIMIT_US), moments, MISSING)

    def cause(self, text: str) -> str:
        try:
            self._format.read(text)
        except ValueError as error:
            return str(error)
        return dates.OUTSIDE

    def _epochs(self, numbers: pa.Array, unit: str) -> Ints:
        """MISSING for those that do not fit the column."""
        present, raw = numbers.is_valid().to_numpy(False), numbers.fill_null(0).to_numpy()
        raw = raw - dates.EXCEL_EPOCH_DAYS if unit == "excel" else raw
        scaled = raw * UNITS[unit]
        good = present & (np.abs(scaled) <= LIMIT_US) & self._format.fits(np.abs(raw))
        if raw.dtype.kind == "f":
            grain = 1000 if unit == "excel" else 1
            exact = np.round(np.where(good, scaled, 0) / grain).astype(np.int64) * grain
        else:
            exact = raw // 1000 if unit == "ns" else raw * int(UNITS[unit])
        return np.where(good, exact, MISSING)

    def _written(self, texts: pa.Array) -> Ints:
        if not self._format.given:
            for zone in ("UTC", None):  # Arrow reads plain ISO 8601 a hundred times faster
                with suppress(pa.ArrowException):
                    iso = texts.cast(pa.timestamp("us", zone)).cast(pa.int64())
                    return iso.fill_null(MISSING).to_numpy()
        encoded = texts.dictionary_encode()
        known = np.full(len(encoded.dictionary) + 1, MISSING)
        for i, text in enumerate(encoded.dictionary.to_pylist()):
            with suppress(ValueError):
                known[i] = self._format.read(text)
        return known[encoded.indices.fill_null(-1).to_numpy()]


def _numbers(values: pa.Array) -> pa.Array | None:
    if pa.types.is_floating(values.type):
        return values.cast(pa.float64())
    for kind in () if pa.types.is_boolean(values.type) else (pa.int64(), pa.float64()):
        with suppress(pa.ArrowException):
            return values.cast(kind)
    return None
