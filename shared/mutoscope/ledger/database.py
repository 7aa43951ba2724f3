"""Connections to PostgreSQL, made when they are needed, and the migrations that come first."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import asyncpg
import msgspec

from mutoscope.errors import JobError

SCHEMA = "mutoscope"
CONNECTIONS = 8
CONNECT_TIMEOUT_S, TIMEOUT_S = 3.0, 30.0
RETRY_S, LONG_TIMEOUT_S = 2.0, 86_400.0
MIGRATION_LOCK = 0x6D75746F
FAULTS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)


class LedgerDown(JobError):
    def __init__(self, cause: str) -> None:
        super().__init__("overloaded", f"The ledger is unavailable: {cause}", RETRY_S)


class LaterLedger(LedgerDown):
    """It was migrated by a later release, and no waiting will help."""


class Database:
    """Each call raises LedgerDown if PostgreSQL fails it, and the next tries again."""

    def __init__(self, url: str) -> None:
        self.is_up = True
        self._url = url
        self._is_migrated = False
        self._pool: asyncpg.Pool | None = None

    def close(self) -> None:
        if self._pool:
            self._pool.terminate()

    async def fetch(self, query: str, *arguments: object) -> list[asyncpg.Record]:
        async with self._connection() as connection:
            return await connection.fetch(query, *arguments)

    async def run_long(self, query: str, *arguments: object) -> list[asyncpg.Record]:
        async with self._connection() as connection:
            return await connection.fetch(query, *arguments, timeout=LONG_TIMEOUT_S)

    async def value(self, query: str, *arguments: object) -> Any:
        rows = await self.fetch(query, *arguments)
        return rows[0][0] if rows else None

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[Any]:
        try:
            self._pool = self._pool or await asyncpg.create_pool(
                self._url,
                min_size=0,
                max_size=CONNECTIONS,
                timeout=CONNECT_TIMEOUT_S,
                command_timeout=TIMEOUT_S,
                reset=_keep_session,
                server_settings={"search_path": SCHEMA, "timezone": "UTC"},
            )
            async with self._pool.acquire(timeout=CONNECT_TIMEOUT_S) as connection:
                if not self._is_migrated:
                    await migrate(connection)
                    self._is_migrated = True
                yield connection
        except LaterLedger:
            self.is_up = False
            raise
        except ValueError:
            self.is_up = False  # asyncpg's own message would quote the URL, password and all
            raise LedgerDown("its URL, or a value sent to it, is not valid.") from None
        except FAULTS as error:
            self.is_up = False
            cause = str(error).partition("\n")[0] or "it does not answer"
            raise LedgerDown(f"{cause}.") from error
        self.is_up = True


async def migrate(connection: Any) -> None:
    """All or nothing, and one process at a time. A ledger from a later release is left alone."""
    scripts = sorted(Path(__file__).with_name("migrations").glob("[0-9]*.sql"))
    async with connection.transaction():
        await connection.execute("SELECT pg_advisory_xact_lock($1)", MIGRATION_LOCK)
        if not await connection.fetchval("SELECT to_regnamespace($1)", SCHEMA):
            await connection.execute(f"CREATE SCHEMA {SCHEMA}")
        await connection.execute(
            "CREATE TABLE IF NOT EXISTS migrations "
            "(number integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
        )
        applied = await connection.fetchval("SELECT coalesce(max(number), 0) FROM migrations")
        if applied > len(scripts):
            raise LaterLedger(
                f"it has migration {applied}, and this Mutoscope knows {len(scripts)}. Upgrade it."
            )
        for number, script in enumerate(scripts[applied:], applied + 1):
            await connection.execute(script.read_text())
            await connection.execute("INSERT INTO migrations VALUES ($1)", number)


def as_json(value: object) -> str:
    """PostgreSQL's text cannot hold NUL, so that one character becomes U+FFFD."""
    escaped = msgspec.json.encode(value).replace(rb"\\", rb"\u005c")
    return escaped.replace(rb"\u0000", rb"\ufffd").decode()


async def _keep_session(_: object) -> None:
    """No query leaves anything in its session, so the pool's reset would be a wasted trip."""
