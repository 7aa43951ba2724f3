"""The names of tables and columns, and the 64-bit ids of users and of text."""

import re
import secrets
import time
import unicodedata

from xxhash import xxh3_64_intdigest

from mutoscope.errors import JobError
from mutoscope.protocol.spellings import LARGEST, NO_VALUE, ROUNDED, lacks_digits, read_integer

SCRAMBLE, SHUFFLE = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9  # hash an id to its key and its shard
PLAIN_INTEGER = r"^(0|-?[1-9][0-9]{0,18})$"
NO_ID = NO_VALUE | {"true", "false", "inf", "-inf", "infinity", "-infinity", "[object object]"}
NAMES = frozenset({"Na", "na", "Nan", "Nat", "nat", "NAT", "Null"})  # no program writes a gap so
# 12e3 is left out, as a hexadecimal id can look so.
AS_FLOAT = r"-?((0|[1-9]\d*)(\.\d+|,00?)|\d([.,]\d+)?e[+-]\d+|\d\.\d+e\d+)"
SUSPECT = rf"(?i)^\s*({'|'.join(map(re.escape, sorted(NO_ID)))}|{AS_FLOAT})\s*$"
"""A text that this does not match is a user just as it is written."""

_is_plain = re.compile(PLAIN_INTEGER).fullmatch
_is_suspect = re.compile(SUSPECT, re.ASCII).match
_is_two_numbers = re.compile(r"\d{4,}\.(?!0+$)\d{6,}").fullmatch  # as Google Analytics' ids are
_may_be_thousands = re.compile(r"-?[1-9]\d?\d?\.000").fullmatch


def check_table(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII)):
        raise JobError(
            "invalid", f"{name!r:.100} is no table name: use up to 64 letters, digits, - and _."
        )
    return name


def folded(name: str) -> str:
    """Columns are matched in any letter case."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def new_identity(replaced: str = "", after: str = "") -> str:
    """Of two tables that have had one name, the later has the greater identity.

    One that takes another's place keeps its ending. It also sorts behind the identity `after`.
    """
    made_ns = max(time.time_ns(), int(max(replaced, after)[:16] or "0", 16) + 1)
    return f"{made_ns:016x}{replaced[16:] or secrets.token_hex(4)}"


def are_related(identity: str, other: str) -> bool:
    """Whether one of two tables was made to take the other's place, at once or in several steps."""
    return identity[16:] == other[16:]


def read_user(value: object) -> int | str:
    """Whom an event names. Raises ValueError, with a message that follows the quoted value."""
    if isinstance(value, str):
        if value.isdigit() or not _is_suspect(value) or value in NAMES or _is_two_numbers(value):
            return plain_user(value)
        if (text := value.strip()).lower() in NO_ID:
            raise ValueError("is no user's id")
        if _may_be_thousands(text):
            raise ValueError("could have decimals or thousands")
        # R writes 100000 as 1e+05. Any other short form may hide digits.
        if lacks_digits(value := text.replace(",", ".")) and not re.fullmatch(r"\de\+0\d", text):
            raise ValueError(ROUNDED)
    elif type(value) is int:
        return plain_user(value)
    try:
        return read_integer(value)
    except ValueError as error:
        raise ValueError(ROUNDED if str(error) == ROUNDED else "is no user's id") from None


def is_user(value: object) -> bool:
    try:
        read_user(value)
    except ValueError:
        return False
    return True


def ids_of(user: int | str) -> list[int]:
    """The id of a name as written and then, for one such as 17.0, that of the user it stands for.

    A table holds the first if it was loaded with its users as text.
    """
    if not (isinstance(user, str) and _is_suspect(user) and is_user(user)):
        return [user_id(user)]
    return list(dict.fromkeys([user_id(user), user_id(read_user(user))]))


def plain_user(user: int | str) -> int | str:
    """As an integer if it is the one plain spelling of a storable integer, and else as text."""
    number = user if isinstance(user, int) else int(user) if _is_plain(user) else None
    return str(user) if number is None or abs(number) > LARGEST else number


def user_id(user: int | str) -> int:
    """Of a name as it is stored."""
    if isinstance(user := plain_user(user), int):
        return user
    return (xxh3_64_intdigest(user.encode(errors="replace")) ^ 2**63) - 2**63
