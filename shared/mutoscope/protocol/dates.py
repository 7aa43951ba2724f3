"""One time, in the spellings that databases, logs and spreadsheets export.

Files, live events and callers' arguments are all read here. A fault is a ValueError whose message
follows the quoted value. Its second sentence, if it has one, is advice for a file.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from itertools import repeat
from operator import floordiv, itemgetter, sub
from zoneinfo import ZoneInfo

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
LEAST_US, LIMIT_US = -62_135_596_800_000_000, 253_402_300_799_999_999  # the years 1 to 9999
UNITS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3, "excel": 86_400e6}
MICROSECOND = timedelta(microseconds=1)
MONTHS = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September",
    "October", "November", "December",
)  # fmt: skip
PART = r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
WRITTEN = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{PART}[ ./-]+{PART}[ ,./-]+(\d{{1,4}})"
    r"(?:(?:[ ,:t_]+|,? at )(\d\d?)[:.](\d\d)(?:[:.](\d\d)(?:[.,](\d+))?)? ?(?:([ap])\.?m\.?)?)?"
    r" ?(z|(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?(?: [a-z]{3,4})?|utc|gmt|\[?[a-z_]+/[\w/+-]+\]?)?",
    re.IGNORECASE | re.ASCII,
)
NUMERIC = r"^(?:[A-Za-z]+,? )?(?P<first>\d\d?)(?P<mark>[./-])(?P<second>\d\d?)[./-]\d\d"
NUMBER = r"^[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d{1,3})?$"
SPREADSHEET_DAYS = (20_000, 60_000)  # the years 1954 to 2064
MAX_LENGTH = 100
UNKNOWN = "is not a time in a known spelling. --time-format takes another"
DAY_OR_SECONDS = "could be a spreadsheet's day or seconds. Pass --time-format excel or s"
OUTSIDE = "is outside the years 1 to 9999"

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


def read_time(value: object, day_first: bool | None = None) -> int:
    """Microseconds, from text or a number. `day_first` is what its file's other dates show."""
    if isinstance(value, str) and len(value) <= MAX_LENGTH:
        moment = _from_text(value.strip(), day_first)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        moment = _from_number(value)
    else:
        raise ValueError("is not a time")
    if not LEAST_US <= moment <= LIMIT_US:
        raise ValueError(OUTSIDE)
    return moment


def read_lone_time(value: object) -> int:
    """One that is in no file, so that no flag could settle it."""
    try:
        return read_time(value)
    except ValueError as error:
        cause = str(error).partition(". ")[0]
        raise ValueError(f"{cause}. Write it as 2025-03-14T09:00:00Z") from None


def read_usual_times(texts: list[str]) -> list[int] | None:
    """As `read_time` would, with no call in Python for each. None unless all are plain ISO 8601."""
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
    digits = _digits(number)
    return bool(COMPACT.fullmatch(digits) or DOUBTFUL.fullmatch(digits))


def micros(moment: datetime) -> int:
    """A time without a zone is UTC."""
    aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (aware - EPOCH) // MICROSECOND


def epoch_unit(size: float) -> str:
    """Of a number that counts from 1970."""
    return "s" if size < 1e11 else "ms" if size < 1e14 else "us" if size < 1e17 else "ns"


def _from_text(text: str, day_first: bool | None) -> int:
    if _separators(text) in USUAL:  # ten times faster
        try:
            return micros(datetime.fromisoformat(text))
        except ValueError:
            pass
    if compact := COMPACT.fullmatch(text):
        return _from_compact(compact)
    if (number := as_number(text)) is not None:
        return _from_number(number)
    if day_first is None and (doubt := _ambiguity(text)):
        if not re.search(r"^\D*\d+\.", text):
            raise ValueError(doubt)
        day_first = True  # wherever dates are written with dots
    return _from_written(text, day_first)


def _from_number(number: float) -> int:
    if not (size := abs(number)) < 1e21:
        raise ValueError(OUTSIDE)
    if compact := COMPACT.fullmatch(digits := _digits(number)):
        return _from_compact(compact)
    if doubt := DOUBTFUL.fullmatch(digits):
        forms = '"%Y%m%d%H"' if doubt["hourly"] else '"%d%m%Y", "%m%d%Y"'
        raise ValueError(f"could be a date's digits or seconds. Pass --time-format {forms} or s")
    if SPREADSHEET_DAYS[0] < size < SPREADSHEET_DAYS[1]:
        raise ValueError(DAY_OR_SECONDS)
    unit = epoch_unit(size)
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
    clock = (minutes or seconds).ljust(6, "0")
    with suppress(ValueError):
        return micros(
            datetime.fromisoformat(f"{day}T{clock}.{run_on or fraction or 0}{zone.strip()}")
        )
    raise ValueError("looks like a date, but is none. If it counts from 1970, pass --time-format")


def _from_written(text: str, day_first: bool | None) -> int:
    found = WRITTEN.fullmatch(" ".join(text.split()))
    try:
        if not found:
            return micros(datetime.fromisoformat(text.strip()))
        a, b, c, hour, minute, second, fraction, half, zone = found.groups()
        if len(a) == 4 and a.isdigit():
            year, month, day = a, b, c
        elif len(c) not in (2, 4):
            raise ValueError
        elif a.isalpha() or b.isalpha():
            year, month, day = (c, a, b) if a.isalpha() else (c, b, a)
        else:
            is_day_first = int(a) >= int(b) if day_first is None else day_first
            year, month, day = (c, b, a) if is_day_first else (c, a, b)
        if half and int(hour) > 12:
            raise ValueError
        moment = datetime(
            int(year) + (0 if len(year) == 4 else 2000 if int(year) < 69 else 1900),
            _month(month),
            int(day),
            int(hour) % 12 + (12 if half.lower() == "p" else 0) if half else int(hour or 0),
            int(minute or 0),
            int(second or 0),
            int((fraction or "").ljust(6, "0")[:6]),
            _zone(zone or "Z"),
        )
        return micros(moment)
    except (ValueError, LookupError, OSError, OverflowError):
        raise ValueError(UNKNOWN) from None


def _ambiguity(text: str) -> str | None:
    """Says so if day and month could be swapped."""
    found = re.match(NUMERIC, text)
    first, second = (int(found["first"]), int(found["second"])) if found else (0, 0)
    if not found or first == second or not (0 < first <= 12 and 0 < second <= 12):
        return None
    mark, rest = found["mark"], text[found.end("second") + 1 :]
    rest = re.sub(r"^\d\d", "%y", re.sub(r"^\d{4}", "%Y", rest))
    for spelt, code in (
        (r"\d+(?=:.*[AP]M)", "%I"),
        (r"\d+", "%H"),
        (r":\d+", ":%M"),
        (r":\d+", ":%S"),
    ):
        if code != "%H" or "%I" not in rest:
            rest = re.sub(spelt, code, rest, count=1)
    rest = re.sub("[AP]M", "%p", rest)
    return (
        f"could be {first} {MONTHS[second - 1]} or {second} {MONTHS[first - 1]}. Pass "
        f'--time-format "%d{mark}%m{mark}{rest}" or "%m{mark}%d{mark}{rest}"'
    )


def _month(text: str) -> int:
    named = [n for n, name in enumerate(MONTHS, 1) if name.lower().startswith(text.lower())]
    return named[0] if named else int(text)


def _zone(text: str) -> tzinfo:
    if offset := re.search(r"([+-])(\d\d?):?(\d\d)?\b", text) if "/" not in text else None:
        span = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-span if offset[1] == "-" else span)
    return ZoneInfo(text.strip("[]")) if "/" in text else UTC
