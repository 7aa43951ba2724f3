"""One written date and time, in the spellings that databases, logs and spreadsheets export."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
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


def micros(moment: datetime) -> int:
    """A time without a zone is UTC."""
    aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (aware - EPOCH) // MICROSECOND


def epoch_unit(size: float) -> str:
    """Of a number that counts from 1970."""
    return "s" if size < 1e11 else "ms" if size < 1e14 else "us" if size < 1e17 else "ns"


def parse_date(text: str, day_first: bool | None) -> int:
    """Raises ValueError, with a message that follows the quoted text."""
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
        raise ValueError("is not a time in a known spelling. --time-format takes another") from None


def ambiguity(text: str) -> str | None:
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
