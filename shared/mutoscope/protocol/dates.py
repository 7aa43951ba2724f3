"""Reads a time, in the spellings that databases, logs and spreadsheets export.

`TimeFormat` has every rule, for files, live events and callers' arguments alike. It finds the parts
of a time and refuses what is ambiguous, and leaves the calendar to the standard library. dateutil
is no substitute: it takes 52 microseconds for a value where this takes 7, fills in a missing day,
and reads GMT+0100 as an hour behind.

A fault is a ValueError whose message follows the quoted value. Its second sentence, if it has one,
is advice for a file.
"""

import re
from calendar import month_name
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import repeat
from operator import floordiv, itemgetter, sub
from typing import Any
from zoneinfo import ZoneInfo

EPOCH, MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
LEAST_US, LIMIT_US = -62_135_596_800_000_000, 253_402_300_799_999_999  # the years 1 to 9999
UNITS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3, "excel": 86_400e6}
EXCEL_EPOCH_DAYS = 25_569
SPREADSHEET_DAYS = (20_000, 60_000)  # the years 1954 to 2064
LEAST_EPOCH = 1e8  # smaller times count from some start of their own
MAX_LENGTH = 100
OUTSIDE = "is outside the years 1 to 9999"

NUMBER = r"^[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d{1,3})?$"
WEEKDAY = r"(?:(?P<weekday>(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*),? )?"
PART, ORDINAL = r"\d{1,4}|[a-z]{3,9}", "(?:st|nd|rd|th)?"
WRITTEN = re.compile(
    rf"{WEEKDAY}(?P<a>{PART}){ORDINAL}[ ./-]+(?P<b>{PART}){ORDINAL}[ ,./-]+(?P<c>\d{{1,4}})"
    r"(?:(?:[ ,:t_]+|,? at )(?P<hour>\d\d?)[:.](?P<minute>\d\d)"
    r"(?:[:.](?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)? ?(?P<half>[ap]\.?m\.?)?)?"
    r" ?(?:z|utc|gmt|(?:utc|gmt)?(?P<offset>[+-]\d\d?(?::?\d\d)?)(?: [a-z]{3,4})?"
    r"|\[?(?P<zone>[a-z_]+/[\w/+-]+)\]?)?",
    re.IGNORECASE | re.ASCII,
)
# As an epoch, each of these would lie in 1970, in 1976 or after 2570.
COMPACT = re.compile(
    r"((?:19|20)\d{6})(?:(\d{4})|(\d{6})(?:(\d{3}|\d{6})|[.,](\d+))?)?( ?(?:Z|[+-]\d\d:?\d\d))?",
    re.ASCII,
)
DAY, MONTH = r"(0[1-9]|[12]\d|3[01])", "(0[1-9]|1[0-2])"
DOUBTFUL = re.compile(
    rf"(?P<hourly>20\d\d{MONTH}{DAY}([01]\d|2[0-3]))|({DAY}{MONTH}|{MONTH}{DAY})20\d\d", re.ASCII
)
USUAL, _separators = {"--T::", "-- ::"}, itemgetter(slice(4, 17, 3))  # of plain ISO 8601
_is_number = re.compile(NUMBER, re.ASCII).fullmatch


@dataclass
class TimeFormat:
    """What is known of how a column's times are written. Of a lone time, nothing is."""

    given: str | None = None  # a unit of UNITS, or a pattern for strptime
    day_first: bool | None = None
    typical: float | None = None  # the usual size of its numbers
    is_compact: bool = False  # whether most of those are a date's digits

    @property
    def unit(self) -> str | None:
        """Of its numbers, if they count from an epoch."""
        if self.given:
            return self.given if self.given in UNITS else None
        return None if self.typical is None or self.is_compact else _unit_of(self.typical)

    def fits(self, size: Any) -> Any:
        """Whether a number of this size, or each in an array, is in the column's `unit`."""
        if self.given:
            return True
        if (typical := self.typical or 0) >= LEAST_EPOCH:
            return (size > typical / 5) & (size < typical * 5)  # or it lost or gained a digit
        return (size < 1e11) & (not SPREADSHEET_DAYS[0] < typical < SPREADSHEET_DAYS[1])

    def read(self, value: object) -> int:
        """Microseconds since 1970, from text or a number."""
        if isinstance(value, str) and len(text := value.strip()) <= MAX_LENGTH:
            moment = self._from_text(text)
        elif isinstance(value, int | float) and not isinstance(value, bool):
            moment = self._from_number(value)
        else:
            raise ValueError("is not a time")
        if not LEAST_US <= moment <= LIMIT_US:
            raise ValueError(OUTSIDE)
        return moment

    def _from_text(self, text: str) -> int:
        if self.given and self.given not in UNITS:
            with suppress(ValueError, re.error):
                return micros(datetime.strptime(text, self.given))
            raise ValueError(f"does not fit --time-format {self.given!r}")
        if _separators(text) in USUAL:  # ten times faster
            try:
                return micros(datetime.fromisoformat(text))
            except ValueError:
                pass
        if (number := as_number(text)) is not None:
            return self._from_number(number, text)
        if compact := COMPACT.fullmatch(text):
            return _from_compact(compact)
        found = WRITTEN.fullmatch(" ".join(text.split()))
        day_first = _is_day_first(found) if found and self.day_first is None else self.day_first
        with suppress(ValueError, LookupError, OSError, OverflowError):
            return micros(_written(found, day_first) if found else datetime.fromisoformat(text))
        raise ValueError("is not a time in a known spelling. --time-format takes another")

    def _from_number(self, number: float, text: str = "") -> int:
        if not (size := abs(number)) < 1e21:
            raise ValueError(OUTSIDE)
        if (unit := self.unit) and self.fits(size):
            return _from_epoch(number, unit)
        if compact := COMPACT.fullmatch(text) or COMPACT.fullmatch(digits := _digits(number)):
            return _from_compact(compact)
        if doubt := DOUBTFUL.fullmatch(digits):
            forms = '"%Y%m%d%H"' if doubt["hourly"] else '"%d%m%Y", "%m%d%Y"'
            raise ValueError(
                f"could be a date's digits or seconds. Pass --time-format {forms} or s"
            )
        if self.is_compact and (size < LEAST_EPOCH or str(number).startswith(("19", "20"))):
            raise ValueError("is not a date's digits, as the others are, and may be cut short")
        typical = self.typical if unit and self.typical is not None else size
        if SPREADSHEET_DAYS[0] < typical < SPREADSHEET_DAYS[1]:
            raise ValueError(
                "could be a spreadsheet's day or seconds. Pass --time-format excel or s"
            )
        if unit:
            fault = "too few digits for its column, and may be cut short"
            raise ValueError(
                f"has {fault if size < typical else 'too many digits for its column'}. If it is "
                f"right, pass --time-format {unit}"
            )
        return _from_epoch(number, _unit_of(size))


LONE = TimeFormat()


def read_lone_time(value: object) -> int:
    """One that is in no file, so that no flag could settle it."""
    try:
        return LONE.read(value)
    except ValueError as error:
        cause = str(error).partition(". ")[0]
        raise ValueError(f"{cause}. Write it as 2025-03-14T09:00:00Z") from None


def read_usual_times(texts: list[str]) -> list[int] | None:
    """As `read_lone_time` would, in half its time. None unless all are plain ISO 8601."""
    if not set(map(_separators, texts)) <= USUAL or max(map(len, texts)) > MAX_LENGTH:
        return None
    with suppress(ValueError, TypeError):  # the second, if only some have a zone
        moments = list(map(datetime.fromisoformat, texts))
        epoch = EPOCH if moments[0].tzinfo else EPOCH.replace(tzinfo=None)
        found = list(map(floordiv, map(sub, moments, repeat(epoch)), repeat(MICROSECOND)))
        return found if LEAST_US <= min(found) <= max(found) <= LIMIT_US else None
    return None


def as_number(text: str) -> int | float | None:
    if len(text) > MAX_LENGTH or not _is_number(text):
        return None
    return int(text) if text.lstrip("+-").isdigit() else float(text.replace(",", "."))


def is_compact(number: float) -> bool:
    """Whether its digits look like a date's, as in 20250314."""
    digits = _digits(number) if abs(number) < 1e21 else ""
    return bool(COMPACT.fullmatch(digits) or DOUBTFUL.fullmatch(digits))


def micros(moment: datetime) -> int:
    """A time without a zone is UTC."""
    aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (aware - EPOCH) // MICROSECOND


def _unit_of(size: float) -> str:
    return "s" if size < 1e11 else "ms" if size < 1e14 else "us" if size < 1e17 else "ns"


def _from_epoch(number: float, unit: str) -> int:
    if unit == "excel":  # which keeps only milliseconds
        return round((number - EXCEL_EPOCH_DAYS) * UNITS[unit] / 1000) * 1000
    if isinstance(number, int):
        return number // 1000 if unit == "ns" else number * int(UNITS[unit])
    return round(number * UNITS[unit])


def _digits(number: float) -> str:
    if isinstance(number, float) and not number.is_integer():
        return str(number) if number > 1e13 else ""  # only seconds have a fraction
    digits = str(int(number))
    return f"0{digits}" if len(digits) == 7 else digits  # 01032025 loses its zero as a number


def _from_compact(found: re.Match[str]) -> int:
    day, minutes, seconds, run_on, fraction, zone = found.groups("")
    clock = f"{minutes or seconds:0<6}.{run_on or fraction or 0}"
    with suppress(ValueError):
        return micros(datetime.fromisoformat(f"{day}T{clock}{zone.strip()}"))
    raise ValueError("looks like a date, but is none. If it counts from 1970, pass --time-format")


def _written(found: re.Match[str], day_first: bool | None) -> datetime:
    _, a, b, c, hour, minute, second, fraction, half, offset, zone = found.groups("")
    if half and int(hour) <= 12:
        hour, half = str(int(hour) % 12 + 12 * (half[0] in "pP")), ""
    if len(offset) in (2, 4) or offset[2:3] == ":":
        offset = f"{offset[0]}0{offset[1:]}"
    clock = f"{hour:0>2}:{minute:0>2}:{second:0>2}.{fraction or 0}{half}{offset or 'Z'}"
    moment = datetime.fromisoformat(f"{_iso_day(a, b, c, day_first)}T{clock}")
    return moment.replace(tzinfo=ZoneInfo(zone)) if zone else moment


@lru_cache(maxsize=2**16)  # a file has far fewer days than times
def _iso_day(a: str, b: str, c: str, day_first: bool | None) -> str:
    if len(a) == 4 and a.isdigit():
        year, month, day = a, b, c
    else:
        year, month, day = (c, b, a) if b.isalpha() or (day_first and a.isdigit()) else (c, a, b)
    named = (n for n, name in enumerate(month_name) if name.lower().startswith(month.lower()))
    pattern = "%Y %m %d" if len(year) == 4 else "%y %m %d"
    written = f"{year} {next(named, 0) or int(month)} {int(day)}"
    return datetime.strptime(written, pattern).date().isoformat()


def _is_day_first(found: re.Match[str]) -> bool:
    """Where no other date shows the order."""
    a, b = found.group("a", "b")
    if not (a.isdigit() and b.isdigit()) or len(a) == 4:
        return False
    first, second = int(a), int(b)
    if first == second or not (0 < first <= 12 and 0 < second <= 12):
        return first >= second
    if found.string[found.end("a")] == ".":
        return True  # wherever dates are written with dots
    raise ValueError(
        f"could be {first} {month_name[second]} or {second} {month_name[first]}. Pass "
        f'--time-format "{_pattern(found, "%d", "%m")}" or "{_pattern(found, "%m", "%d")}"'
    )


def _pattern(found: re.Match[str], a: str, b: str) -> str:
    """For strptime, of a date whose first two parts are `a` and `b`."""
    codes = {
        "weekday": "%a" if len(found["weekday"] or "") == 3 else "%A", "a": a, "b": b,
        "c": "%Y" if len(found["c"]) == 4 else "%y", "hour": "%I" if found["half"] else "%H",
        "minute": "%M", "second": "%S", "fraction": "%f", "half": "%p", "offset": "%z",
    }  # fmt: skip
    pattern = found.string
    for name in filter(found.group, reversed(codes)):
        pattern = pattern[: found.start(name)] + codes[name] + pattern[found.end(name) :]
    return pattern
