"""Reads one file's column of times. It looks at the whole column before it settles anything."""

import re
from contextlib import suppress
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mutoscope.errors import MutoscopeError
from mutoscope.protocol import dates
from mutoscope.protocol.dates import LEAST_US, LIMIT_US, UNITS
from mutoscope.sequences.layout.ids import MISSING, Ints

EXCEL_EPOCH_DAYS = 25_569
EPOCH = r"^-?\d+([.,]\d*)?([eE][+-]?\d+)?$"
COMPACT = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])[0-5]\d([0-5]\d)?)?$"


def is_moment(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


class Clock:
    """`given` is a unit of UNITS, or a pattern for strptime."""

    def __init__(self, given: str | None) -> None:
        if given and given not in UNITS and "%" not in given:
            raise MutoscopeError(
                f"--time-format takes {', '.join(UNITS)} or a pattern such as %d/%m/%Y, and got "
                f"{given!r}."
            )
        self._given = given
        self._typical: float | None = None
        self._is_compact = True
        self._orders: list[bool] = []  # each date that could go only one way: whether day is first
        self._is_dotted = False

    def survey(self, values: pa.Array) -> None:
        if self._given or is_moment(values.type):
            return
        texts = values.cast(pa.large_string()).drop_null()
        if self._typical is None:
            numbers = texts[:10_000].filter(pc.match_substring_regex(texts[:10_000], EPOCH))
            if len(numbers):
                self._typical = float(np.sort(np.abs(_floats(numbers)))[len(numbers) // 2])
                self._is_compact = pc.all(pc.match_substring_regex(numbers, COMPACT)).as_py()
        if not self._orders:
            found = pc.extract_regex(texts, dates.NUMERIC).drop_null()
            first, second = (found.field(i).cast(pa.int8()).to_numpy() for i in (0, 2))
            self._orders = (first > 12)[(first > 12) != (second > 12)][:1].tolist()
            self._is_dotted |= bool(pc.any(pc.equal(found.field(1), ".")).as_py())

    def read(self, values: pa.Array) -> Ints:
        """Microseconds, and MISSING for what `cause` can explain."""
        if is_moment(values.type):
            moments = values.to_numpy(zero_copy_only=False).astype("datetime64[us]").view(np.int64)
        elif not self._is_pattern and (numbers := self._numbers(values)) is not None:
            moments = self._epochs(numbers)
        else:
            moments = self._written(values.cast(pa.large_string()))
        return np.where((moments >= LEAST_US) & (moments <= LIMIT_US), moments, MISSING)

    def cause(self, text: str) -> str:
        try:
            self._one(text)
        except ValueError as error:
            return str(error)
        return "is outside the years 1 to 9999"

    @property
    def _is_pattern(self) -> bool:
        return self._given not in UNITS if self._given else self._is_compact

    @property
    def _unit(self) -> str:
        return self._given or dates.epoch_unit(self._typical or 0)

    def _numbers(self, values: pa.Array) -> pa.Array | None:
        if pa.types.is_floating(values.type):
            return values
        for kind in (pa.int64(), pa.float64()):
            with suppress(pa.ArrowException):
                return values.cast(kind)
        return None

    def _epochs(self, numbers: pa.Array) -> Ints:
        present, raw = numbers.is_valid().to_numpy(False), numbers.fill_null(0).to_numpy()
        raw = raw - EXCEL_EPOCH_DAYS if self._unit == "excel" else raw
        scaled = raw * UNITS[self._unit]
        good = present & (np.abs(scaled) <= LIMIT_US)
        if not self._given and (typical := self._typical or 0) >= 1e8:
            good &= (raw > typical / 5) & (raw < typical * 5)  # or it has lost or gained a digit
        elif not self._given and 20_000 < typical < 60_000:
            good[:] = False
        if raw.dtype.kind == "f":
            grain = 1000 if self._unit == "excel" else 1
            exact = np.round(np.where(good, scaled, 0) / grain).astype(np.int64) * grain
        else:
            exact = raw // 1000 if self._unit == "ns" else raw * int(UNITS[self._unit])
        return np.where(good, exact, MISSING)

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
        if re.match(COMPACT, text) and self._is_pattern:
            return dates.parse_date(f"{text[:8]}T{text[8:]}".rstrip("T"), None)
        if re.match(EPOCH, text):
            return self._one_epoch(text)
        day_first = self._orders[0] if self._orders else self._is_dotted or None
        if day_first is None and (doubt := dates.ambiguity(text)):
            raise ValueError(doubt)
        return dates.parse_date(text, day_first)

    def _one_epoch(self, text: str) -> int:
        number = (
            int(text)
            if re.fullmatch(r"-?\d{1,18}|1\d{18}", text)
            else float(text.replace(",", "."))
        )
        if (moment := int(self._epochs(pa.array([number]))[0])) != MISSING:
            return moment
        typical = self._typical or 0
        if not self._given and 20_000 < typical < 60_000:
            raise ValueError(
                "could be a spreadsheet's day or seconds. Pass --time-format excel or s"
            )
        if self._given or typical < 1e8:
            raise ValueError("is outside the years 1 to 9999")
        fault = "too few digits for its column, and may be cut short"
        raise ValueError(
            f"has {fault if number < typical else 'too many digits for its column'}. If it is "
            f"right, pass --time-format {self._unit}"
        )


def _floats(numbers: pa.Array) -> np.ndarray:
    return pc.replace_substring(numbers, ",", ".").cast(pa.float64()).to_numpy()
