"""Makes each job that names a user an event in that user's sequence, and a training row."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice

from mutoscope.bus.link import Link
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.ledger import rows
from mutoscope.ledger.database import Database
from mutoscope.live.publisher import Publisher
from mutoscope.protocol.events import EVENT_ID, Labelled, Labels
from mutoscope.protocol.ids import folded, read_user
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.sequences import Column, Schema

log = logging.getLogger(__name__)

COLUMNS = [
    Column("time", "time"),
    *(Column(name, "text") for name in ("prompt", "model", "job_id")),
    *(Column(name, "integer") for name in ("size", "frames")),
]
ROW_FIELDS = ("entry", "job_id", "caller", "prompt", "model")
BATCH, WRITE_EVERY_S, RETRY_S, LABEL_SEARCH_S = 500, 0.1, 1.0, 1.0
LAST_WRITE_S = 0.5
MAX_UNWRITTEN = 100_000

Token = asyncio.Task[str | None]


class JobHistory:
    """No job waits for this. What cannot be written yet is kept, and tried again."""

    def __init__(
        self, link: Link, table: str, publisher: Publisher, database: Database | None
    ) -> None:
        self._link, self._table, self._publisher, self._database = link, table, publisher, database
        self._jobs: deque[tuple[JobRecord, Token]] = deque()
        self._events: deque[JobRecord] = deque()
        self._rows: deque[rows.Row] = deque(maxlen=MAX_UNWRITTEN)
        self._writing = asyncio.Lock()
        self._has_table = False

    def begin(self) -> Token:
        """The table as it is when a job arrives is what a model that served the job could see."""

        async def token() -> str | None:
            with suppress(JobError):
                return await self._publisher.token(self._table)
            return None

        return self._link.spawn(token())

    def finish(self, record: JobRecord, token: Token) -> None:
        if len(self._jobs) + len(self._events) < MAX_UNWRITTEN:
            self._jobs.append((record, token))
        else:
            log.error("Job %r is left out of %s, as too many wait.", record.job_id, self._table)

    def start(self) -> None:
        """Apart, so that rows and their labels do not wait for a store."""
        self._link.spawn(self._keep_writing(self._write_rows))
        self._link.spawn(self._keep_writing(self._write_events))

    async def close(self) -> None:
        """Events that no store acknowledges in time are at least in the stream."""
        with suppress(TimeoutError, MutoscopeError):
            await asyncio.wait_for(self._write_rows(), LAST_WRITE_S)
        with suppress(TimeoutError, MutoscopeError):
            left = list(self._events)
            sends = [self._send(left[at : at + BATCH]) for at in range(0, len(left), BATCH)]
            await asyncio.wait_for(asyncio.gather(*sends), LAST_WRITE_S)
            self._events.clear()
        if doubted := len(self._jobs) + max(len(self._events), len(self._rows)):
            log.error("%d jobs may not be recorded in %s.", doubted, self._table)

    async def _keep_writing(self, write: Callable[[], Awaitable[None]]) -> None:
        complaint = None
        while True:
            try:
                await write()
                complaint = None
            except MutoscopeError as error:
                self._has_table = False  # it may have been dropped
                if complaint != (complaint := str(error)):
                    log.warning("Jobs wait to be recorded in %s. %s", self._table, complaint)
            await asyncio.sleep(RETRY_S if complaint else WRITE_EVERY_S)

    async def _write_rows(self) -> None:
        async with self._writing:
            try:
                if not self._has_table:
                    await self._publisher.create(self._table, "user", COLUMNS)
                    self._has_table = True
                while self._jobs:
                    record, token = self._jobs[0]
                    self._add(record, await token or await self._publisher.token(self._table))
                    self._jobs.popleft()
            finally:
                while self._database and (some := list(islice(self._rows, BATCH))):
                    await rows.add(self._database, some)
                    for _ in some:
                        self._rows.popleft()

    def _add(self, record: JobRecord, token: str) -> None:
        self._events.append(record)
        if self._database:
            same = {name: getattr(record, name) for name in ROW_FIELDS}
            same["user"] = str(read_user(record.user))
            row = rows.Row(**same, sequences=self._table, time=record.created_at, token=token)
            self._rows.append(row)

    async def _write_events(self) -> None:
        while some := list(islice(self._events, BATCH)):
            await self._send(some)
            for _ in some[: len(self._events)]:  # `close` may have sent them too
                self._events.popleft()

    async def _send(self, records: list[JobRecord]) -> None:
        schema = await self._publisher.schema(self._table)
        await self._publisher.send_patiently(
            self._table, [_event(each, schema) for each in records]
        )


async def label(database: Database, caller: str, job_id: str, labels: Labels) -> Labelled | None:
    """The job's row may be a moment behind its video."""
    until_s = time.monotonic() + LABEL_SEARCH_S
    while (
        not (found := await rows.label(database, caller, job_id, labels))
        and time.monotonic() < until_s
    ):
        await asyncio.sleep(WRITE_EVERY_S)
    return found


def _event(record: JobRecord, schema: Schema) -> dict[str, object]:
    """A table that was made by hand gets those of the columns that it has."""
    has = {(folded(column.name), column.type) for column in schema.columns[1:]}
    event = {c.name: getattr(record, c.name) for c in COLUMNS[1:] if (c.name, c.type) in has}
    when = (record.finished_at or record.created_at).isoformat()
    return event | {schema.user: record.user, schema.columns[0].name: when, EVENT_ID: record.entry}
