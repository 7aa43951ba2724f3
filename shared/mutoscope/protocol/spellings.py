"""How numbers and missing values are written, in files, in live events and in filters alike.

The patterns suit both `re` and Arrow's RE2. Each reader raises ValueError, with a message that
follows the quoted value.
"""

import math
import re

LARGEST = 2**63 - 1
EXACT = 2**53  # from here on, several integers share each float64
SHOWN_IN_FULL = 10**11  # from here on, a spreadsheet saves only a number's first digits
MAX_LENGTH = 400

NO_VALUE = frozenset({
    "", "null", "none", "na", "n/a", "#n/a", "nan", "-nan", "nat", "<na>", "\\n", "-", "(null)",
    "undefined", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!",
})  # fmt: skip
NO_TEXT = "\\N"  # as databases dump a null. The other words are real text often enough.

WHOLE = "0|[1-9][0-9]{0,17}"  # a longer one is an id, and one with a leading zero is a code
GAPS = "' \xa0\u202f"  # between thousands
NUMBERS = {
    "point": rf"(?i)^[+-]?((({WHOLE})(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf(inity)?)$",
    "comma": rf"(?i)^[+-]?({WHOLE}|[1-9]\d?\d?([.{GAPS}]\d\d\d)+)(,\d+)?(e[+-]?\d+)?$",
    "grouped": rf"^[+-]?({WHOLE}|[1-9]\d?\d?([,{GAPS}]\d\d\d)+)(\.\d+)?$",
}
CURRENCY = "[$€£¥₹₩₽₺]"
DECORATIONS = {
    "^\u2212": "-",
    r"^\(([^()]*\.\d+[^()]?)\)$": r"-\1",  # as accountants write a debit
    r"^([\d.,]*[.,]\d+)-$": r"-\1",
    rf"^([+-]?){CURRENCY}[{GAPS}]?([-.\d])|(\d)[{GAPS}]?{CURRENCY}$": r"\1\2\3",
}
"""Replacements that leave a plain number, in order."""

ROUNDED = "may have been rounded, as a float or by a spreadsheet"
WOULD_ROUND = "is an integer that a float would round"

_is_integer = re.compile(r"[+-]?(0|[1-9]\d*)", re.ASCII).fullmatch
_is_pointed, _is_comma, _is_grouped = (re.compile(p, re.ASCII).fullmatch for p in NUMBERS.values())


def is_missing(value: object) -> bool:
    """In a column of anything but text."""
    return value is None or (isinstance(value, str) and value.strip().lower() in NO_VALUE)


def read_integer(value: object) -> int:
    number = _number(value)
    if isinstance(number, float) and number.is_integer():
        is_cut = abs(number) >= SHOWN_IN_FULL and isinstance(value, str) and lacks_digits(value)
        if is_cut or abs(number) >= EXACT:
            raise ValueError(ROUNDED)
        return int(number)
    if not isinstance(number, int):
        raise ValueError("is not an integer")
    if abs(number) > LARGEST:
        raise ValueError("is not an integer of 64 bits")
    return number


def read_float(value: object, may_round: bool = False) -> float:
    if type(value) is float:
        return value
    number = _number(value)
    if number is None or (isinstance(number, int) and abs(number) > 1e308):
        raise ValueError("is not a number")
    # Past 64 bits it is no id, but a float as JavaScript prints one.
    if float(number) != number and abs(number) < 2**64 and not may_round:
        raise ValueError(WOULD_ROUND)
    return float(number)


def lacks_digits(text: str) -> bool:
    """Whether its exponent stands for digits that it does not spell, as in 1.23E+18."""
    mantissa, _, exponent = text.lower().partition("e")
    return bool(exponent) and float(exponent) > len(mantissa.partition(".")[2])


def _number(value: object, strips: bool = True) -> int | float | None:
    """None also for 1,250, which only a file's other values could settle."""
    if not isinstance(value, str):
        return value if isinstance(value, int | float) and not isinstance(value, bool) else None
    if len(text := value.strip()) > MAX_LENGTH:
        return None
    if _is_integer(text):
        return int(text)
    if _is_pointed(text):
        return None if math.isinf(number := float(text)) and text[-1].isdigit() else number
    if _is_grouped(text) and not ("," in text and _is_comma(text)):
        return _number(re.sub(f"[,{GAPS}]", "", text))
    bare = text
    for pattern, replacement in DECORATIONS.items():
        bare = re.sub(pattern, replacement, bare)
    return _number(bare, strips=False) if strips else None
