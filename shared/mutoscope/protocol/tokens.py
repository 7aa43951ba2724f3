"""A token says how much of a table a scan saw.

    token = "mt1" hex(era:u32 version:u24 serial:u48 check:u16), big-endian

The era is a hash of the table's identity, and the check is the low half of the rest's CRC-32.
"""

import re
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Schema

PREFIX = "mt1"


class Token(NamedTuple):
    """The loads up to `version`, and the live events up to the stream's record `serial`."""

    version: int
    serial: int


@lru_cache(256)  # every scan writes one, and most the same as the last
def write_token(identity: str, token: Token) -> str:
    body = _era(identity) + token.version.to_bytes(3) + token.serial.to_bytes(6)
    return PREFIX + (body + _check(body)).hex()


def read_token(text: object, schema: Schema) -> Token:
    """Raises unless the table that `schema` describes issued it, and still keeps what it saw."""
    plain = text.strip().lower() if isinstance(text, str) else ""
    packed = bytes.fromhex(plain[3:]) if re.fullmatch(PREFIX + "[0-9a-f]{30}", plain) else b""
    if packed[-2:] != _check(packed[:-2]):
        raise MutoscopeError(f"{text!r:.80} is no token, or was changed on its way here.")
    token = Token(int.from_bytes(packed[4:7]), int.from_bytes(packed[7:13]))
    if packed[:4] != _era(schema.identity) and not any(
        packed[:4] == _era(identity) and token.version <= version and token.serial <= serial
        for identity, version, serial in schema.ancestors
    ):
        raise MutoscopeError(
            f"The token {plain} is not of the table {schema.table}, or is newer than the backup "
            "that the table was restored from."
        )
    if token.version < schema.oldest:
        raise expired(schema.table, plain, token.version, schema.oldest)
    if token.version > schema.version:
        raise MutoscopeError(
            f"The token {plain} saw version {token.version} of {schema.table}, and this is version "
            f"{schema.version}. Open the table again."
        )
    return token


def expired(table: str, token: str, version: int, oldest: int) -> MutoscopeError:
    return MutoscopeError(
        f"The token {token} has expired: it saw version {version} of {table}, whose retention "
        f"keeps only those from {oldest} on."
    )


def _era(identity: str) -> bytes:
    return crc32(identity.encode()).to_bytes(4)


def _check(body: bytes) -> bytes:
    return crc32(body).to_bytes(4)[2:]
