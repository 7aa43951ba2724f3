"""Connections to PostgreSQL, made when they are needed, and the migrations that come first.

Behind a pooler, each transaction may get another session, which strangers share. So every
transaction brings its own settings, and nothing is left in a session.
"""

import asyncio
import select
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import psycopg
from psycopg import AsyncConnection, pq

from mutoscope.errors import JobError, MutoscopeError
from mutoscope.ledger.postgres_url import CONNECT_TIMEOUT_S, connection_arguments
from mutoscope.ledger.round_trip import Row, Statement, round_trip

SCHEMA = "mutoscope"
CONNECTIONS = 8
TIMEOUT_S, LONG_TIMEOUT_S = 30.0, 86_400.0
RETRY_S = 2.0
MIGRATION_LOCK = 0x6D75746F
_SETTINGS = (
    f"SELECT set_config('search_path', '{SCHEMA}', true), set_config('timezone', 'UTC', true)"
)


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
        self._is_migrated = self._is_closed = False
        # psycopg's pool connects in the background, and so cannot tell a caller why that fails.
        self._idle: list[AsyncConnection] = []
        self._places = asyncio.Semaphore(CONNECTIONS)
        self._cancelling: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop().pgconn.finish()

    async def fetch(self, query: str, *arguments: object) -> list[Row]:
        return await self._run([(_SETTINGS, ()), (query, arguments)], TIMEOUT_S)

    async def run_long(self, query: str, *arguments: object) -> list[Row]:
        return await self._run([(_SETTINGS, ()), (query, arguments)], LONG_TIMEOUT_S)

    async def rewrite(self, *tables: str) -> None:
        """Without their deleted rows. VACUUM can share no transaction with the settings."""
        names = ", ".join(f"{SCHEMA}.{table}" for table in tables)
        await self._run([(f"VACUUM FULL {names}", ())], LONG_TIMEOUT_S)

    async def value(self, query: str, *arguments: object) -> Any:
        rows = await self.fetch(query, *arguments)
        return rows[0][0] if rows else None

    async def _run(self, statements: list[Statement], timeout_s: float) -> list[Row]:
        try:
            async with self._connection() as connection, asyncio.timeout(timeout_s):
                if not self._is_migrated:
                    await migrate(connection)
                    self._is_migrated = True
                rows = await round_trip(connection.pgconn, *statements)
        except LaterLedger:
            self.is_up = False
            raise
        except (MutoscopeError, OSError, UnicodeError, psycopg.Error) as error:
            self.is_up = False
            raise LedgerDown(cause_of(error)) from error
        self.is_up = True
        return rows

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[AsyncConnection]:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            await self._places.acquire()
        try:
            connection = self._take_idle() or await AsyncConnection.connect(
                **connection_arguments(self._url), autocommit=True
            )
            try:
                yield connection
            finally:
                self._put_back(connection)
        finally:
            self._places.release()

    def _take_idle(self) -> AsyncConnection | None:
        """A server speaks to an idle connection only to end it."""
        while self._idle:
            connection, poll = self._idle.pop(), select.poll()
            poll.register(connection.fileno(), select.POLLIN)
            if not poll.poll(0):
                return connection
            connection.pgconn.finish()
        return None

    def _put_back(self, connection: AsyncConnection) -> None:
        state = connection.pgconn.transaction_status
        is_clean = state == pq.TransactionStatus.IDLE and not connection.pgconn.pipeline_status
        if is_clean and not self._is_closed:
            self._idle.append(connection)
        elif state == pq.TransactionStatus.ACTIVE:
            # Or a query that waits for a lock would keep its backend, and the next take another.
            self._cancelling.add(task := asyncio.create_task(_cancel_query(connection)))
            task.add_done_callback(self._cancelling.discard)
            task.add_done_callback(lambda _: connection.pgconn.finish())
        else:
            connection.pgconn.finish()


async def _cancel_query(connection: AsyncConnection) -> None:
    with suppress(psycopg.Error):
        await connection.cancel_safe(timeout=CONNECT_TIMEOUT_S)


async def migrate(connection: AsyncConnection) -> None:
    """All or nothing, and one process at a time. A ledger from a later release is left alone."""

    async def value(query: str) -> Any:
        return (await (await connection.execute(query)).fetchall())[0][0]

    scripts = sorted(Path(__file__).with_name("migrations").glob("[0-9]*.sql"))
    async with connection.transaction():
        await connection.execute(f"{_SETTINGS}, pg_advisory_xact_lock({MIGRATION_LOCK})")
        if not await value(f"SELECT to_regnamespace('{SCHEMA}')"):
            await connection.execute(f"CREATE SCHEMA {SCHEMA}")
        await connection.execute(
            "CREATE TABLE IF NOT EXISTS migrations "
            "(number integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
        )
        applied = await value("SELECT coalesce(max(number), 0) FROM migrations")
        if applied > len(scripts):
            raise LaterLedger(
                f"it has migration {applied}, and this Mutoscope knows {len(scripts)}. Upgrade it."
            )
        for number, script in enumerate(scripts[applied:], applied + 1):
            await connection.execute(script.read_text())
            await connection.execute("INSERT INTO migrations VALUES (%s)", [number])


def cause_of(error: Exception) -> str:
    """One sentence. The lines after a server's first may quote a row."""
    first_line = " ".join(str(error).partition("\n")[0].split())
    return f"{first_line.removesuffix('.') or 'it does not answer'}."


def as_json(value: object) -> str:
    """PostgreSQL's text cannot hold NUL, so that one character becomes U+FFFD."""
    escaped = msgspec.json.encode(value).replace(rb"\\", rb"\u005c")
    return escaped.replace(rb"\u0000", rb"\ufffd").decode()
