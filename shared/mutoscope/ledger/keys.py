"""API keys. One has 256 random bits, so a plain hash is as good as a slow one."""

import hashlib
import re
import secrets
from datetime import datetime

from msgspec import Struct

from mutoscope.errors import MutoscopeError
from mutoscope.ledger.database import Database
from mutoscope.protocol.jobs import BUS_CALLER, OPERATOR
from mutoscope.protocol.public import Priority

_COLUMNS = "name, rate_per_s, priority, created_at, revoked_at"


class Key(Struct, frozen=True):
    """`name` is the caller's, and `priority` the highest that it may ask for."""

    name: str
    rate_per_s: float
    priority: Priority
    created_at: datetime | None = None
    revoked_at: datetime | None = None


def new_secret() -> str:
    """It starts with a letter, as nats-server would read a leading digit as a number."""
    return f"m{secrets.token_hex(32)}"


def hashed(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


async def create(database: Database, key: Key) -> str:
    """Gives the secret, which is not stored."""
    _check_name(key.name)
    secret = new_secret()
    if not await database.value(
        """INSERT INTO keys (sha256, name, rate_per_s, priority) VALUES ($1, $2, $3, $4)
        ON CONFLICT DO NOTHING RETURNING true""",
        hashed(secret), key.name, key.rate_per_s, key.priority,
    ):  # fmt: skip
        raise MutoscopeError(f"{key.name} has a key already. To replace it, revoke it first.")
    return secret


async def revoke(database: Database, name: str) -> None:
    _check_name(name)
    query = "UPDATE keys SET revoked_at = now() WHERE name = $1 AND revoked_at IS NULL RETURNING 1"
    if not await database.value(query, name):
        raise MutoscopeError(f"{name} has no key in use. `mutoscope keys list` shows them.")


async def listed(database: Database) -> list[Key]:
    rows = await database.fetch(f"SELECT {_COLUMNS} FROM keys ORDER BY name, created_at")
    return [Key(*row) for row in rows]


async def in_use(database: Database) -> dict[str, Key]:
    """By their hashes."""
    rows = await database.fetch(f"SELECT sha256, {_COLUMNS} FROM keys WHERE revoked_at IS NULL")
    return {sha256: Key(*rest) for sha256, *rest in rows}


def _check_name(name: str) -> None:
    if name in (OPERATOR, BUS_CALLER):
        raise MutoscopeError(f"The name {name} is the stack's own. Choose another.")
    if not re.fullmatch(r"[\w.@+-]{1,64}", name):
        raise MutoscopeError(f"{name!r} is no key name: use up to 64 letters, digits and _.@+-")
