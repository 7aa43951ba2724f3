"""The names of tables and columns, and the 64-bit ids of users and of text."""

import re
import secrets
import time
import unicodedata

from xxhash import xxh3_64_intdigest

from mutoscope.errors import JobError

LARGEST = 2**63 - 1
PLAIN_INTEGER = r"^(0|-?[1-9][0-9]{0,18})$"
_is_plain = re.compile(PLAIN_INTEGER).fullmatch


def check_table(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII)):
        raise JobError(
            "invalid", f"{name!r:.100} is no table name: use up to 64 letters, digits, - and _."
        )
    return name


def folded(name: str) -> str:
    """Columns are matched in any letter case."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def new_identity(after: str = "") -> str:
    """Of two tables that have had one name, the later has the greater identity."""
    return f"{max(time.time_ns(), int(after[:16] or '0', 16) + 1):016x}{secrets.token_hex(4)}"


def plain_user(user: int | str) -> int | str:
    """As an integer if it is the one plain spelling of a storable integer, and else as text."""
    number = user if isinstance(user, int) else int(user) if _is_plain(user) else None
    return str(user) if number is None or abs(number) > LARGEST else number


def user_id(user: int | str) -> int:
    if isinstance(user := plain_user(user), int):
        return user
    return (xxh3_64_intdigest(user.encode(errors="replace")) ^ 2**63) - 2**63
