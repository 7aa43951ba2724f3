"""Makes each job that names a user an event in that user's sequence, and a training row."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from itertools import islice

from mutoscope.bus.link import Link
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.ledger import rows
from mutoscope.ledger.database import Database
from mutoscope.live.inlet import Inlet
from mutoscope.protocol.events import EVENT_ID, Labelled, Labels
from mutoscope.protocol.ids import folded
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.sequences import Column, Schema

log = logging.getLogger(__name__)

COLUMNS = [
    Column("time", "time"),
    *(Column(name, "text") for name in ("prompt", "model", "job_id")),
    *(Column(name, "integer") for name in ("size", "frames")),
]
BATCH, WRITE_EVERY_S, RETRY_S, LABEL_SEARCH_S = 500, 0.1, 1.0, 1.0
LAST_WRITE_S = 0.5
MAX_UNWRITTEN = 100_000

Token = asyncio.Task[str | None]


class JobHistory:
    """No job waits for this. What cannot be written yet is kept, and tried again."""

    def __init__(self, link: Link, table: str, inlet: Inlet, database: Database | None) -> None:
        self._link, self._table, self._inlet, self._database = link, table, inlet, database
        self._events: deque[tuple[JobRecord, Token]] = deque()
        self._rows: deque[rows.Row] = deque(maxlen=MAX_UNWRITTEN)
        self._writing = asyncio.Lock()
        self._has_table = False

    def begin(self) -> Token:
        """The table as it is when a job arrives is what a model that served the job could see."""

        async def token() -> str | None:
            with suppress(JobError):
                return await self._inlet.token(self._table)
            return None

        return self._link.spawn(token())

    def finish(self, record: JobRecord, token: Token) -> None:
        if len(self._events) < MAX_UNWRITTEN:
            self._events.append((record, token))
        else:
            log.error("Job %r is left out of %s, as too many wait.", record.job_id, self._table)

    async def keep_writing(self) -> None:
        complaint = None
        while True:
            try:
                await self._flush()
                complaint = None
            except MutoscopeError as error:
                if complaint != (complaint := str(error)):
                    log.warning("Jobs wait to be recorded in %s. %s", self._table, complaint)
            await asyncio.sleep(RETRY_S if complaint else WRITE_EVERY_S)

    async def close(self) -> None:
        with suppress(TimeoutError, MutoscopeError):
            await asyncio.wait_for(self._flush(), LAST_WRITE_S)
        if lost := len(self._events) + len(self._rows):
            log.error("%d jobs could not be recorded in %s.", lost, self._table)

    async def _flush(self) -> None:
        async with self._writing:
            try:
                if not self._has_table:
                    await self._inlet.create(self._table, "user", COLUMNS)
                    self._has_table = True
                while self._events:
                    await self._write_events(list(islice(self._events, BATCH)))
            finally:
                while self._database and (some := list(islice(self._rows, BATCH))):
                    await rows.add(self._database, some)
                    for _ in some:
                        self._rows.popleft()

    async def _write_events(self, jobs: list[tuple[JobRecord, Token]]) -> None:
        schema = await self._inlet.schema(self._table)
        tokens = [await token or await self._inlet.token(self._table) for _, token in jobs]
        await self._inlet.send(self._table, [_event(record, schema) for record, _ in jobs])
        for (record, _), token in zip(jobs, tokens, strict=True):
            self._events.popleft()
            if self._database:
                same = {
                    k: getattr(record, k)
                    for k in ("entry", "job_id", "caller", "user", "prompt", "model")
                }
                self._rows.append(
                    rows.Row(**same, sequences=self._table, time=record.created_at, token=token)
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
