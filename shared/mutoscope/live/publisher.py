"""A gateway's way into tables: it checks events, and commits them through the table's stream."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from nats.errors import Error as NatsError
from nats.js.errors import NoStreamResponseError

from mutoscope.bus.link import Link
from mutoscope.errors import JobError
from mutoscope.live.checking import Event, check_events, read_events
from mutoscope.live.commits import Commits, Waiting
from mutoscope.live.directory import Directory
from mutoscope.live.stores import Stores, have_stores_look
from mutoscope.live.streams import Streams
from mutoscope.protocol.ids import check_table, new_identity
from mutoscope.protocol.sequences import Column, Schema
from mutoscope.protocol.stream import Batch, Extent, Listing, Padding
from mutoscope.protocol.tokens import Token, write_token

LOOK_EVERY_S, WHEN_FULL_S, RETRY_S = 1.0, 0.1, 1.0
UNSEEN_SHARE = 1 / 16  # of the backlog: what one gateway sends between two looks at a stream
RECORD_BYTES = 200  # what the server adds to each
PROBE_S, ANSWER_S = 1.2, 1.8
PROMPT_S, TRUST_S = 0.5, 0.05  # a store that was so prompt is sent more, unasked, for so long


@dataclass
class _Table:
    """`prompt_s` has when a store of each shard was last prompt."""

    schema: Schema
    extent: Extent | None
    looked_s: float
    prompt_s: dict[tuple[int, int], float] = field(default_factory=dict)
    sent_bytes: int = 0


class Publisher:
    """Its calls raise JobError."""

    def __init__(self, link: Link, backlog_bytes: int) -> None:
        self._link, self._backlog_bytes = link, backlog_bytes
        self._streams, self._directory = Streams(link), Directory(link.nats)
        self._commits = Commits(link)
        self._tables: dict[str, _Table] = {}

    async def open(self) -> None:
        await self._commits.open()

    async def send(self, name: str, body: bytes) -> int:
        """Takes a caller's JSON. Returns the number of events once they are on stores' disks."""
        check_table(name)
        with _needing_jetstream():
            try:
                async with asyncio.timeout(ANSWER_S):
                    return await self._send(await self._table(name), body)
            except JobError as error:
                if error.code != "invalid":
                    raise
                # A load may just have changed the table, or the bus have lost its listing.
                if not await have_stores_look(self._link, PROBE_S) and name not in self._tables:
                    cause = f"No store answers, so no event was taken for {name}."
                    raise JobError("overloaded", cause, RETRY_S) from None
            except NoStreamResponseError:
                pass  # the table was replaced, or its stream is being made anew
            async with asyncio.timeout(ANSWER_S):
                return await self._send(await self._look(name), body)

    async def send_patiently(self, name: str, events: list[Event]) -> None:
        """For events with ids. They wait in the stream for as long as a store is away."""
        with _needing_jetstream():
            schema = (await self._table(name)).schema
            batch = check_events(events, schema)
            await self._commits.commit(name, schema.identity, batch, batch.users)

    async def schema(self, name: str) -> Schema:
        with _needing_jetstream():
            return (await self._table(name)).schema

    async def token(self, name: str) -> str:
        """For all that has been acknowledged so far. It needs no store."""
        with _needing_jetstream():
            table = await self._look(name)
            if table.extent and 0 < table.extent.base == table.extent.last:
                # No store has reached a new stream's serials before it has read a record there.
                await self._streams.publish(name, table.schema.identity, Padding())
                table = await self._look(name)
            if table.extent is None:
                raise NoStreamResponseError
        return write_token(table.schema.identity, Token(table.schema.version, table.extent.last))

    async def create(self, name: str, user: str, columns: list[Column]) -> None:
        """Unless a store has such a table. Raises MutoscopeError if some shard cannot say."""
        with _needing_jetstream():
            await (stores := Stores(self._link)).open()
            try:
                if name not in await stores.tables():
                    schema = Schema(
                        name, new_identity(await stores.identity(name)), 1, user, columns
                    )
                    await self._directory.create(Listing(schema, blank=True))
                    await have_stores_look(self._link)
            finally:
                await stores.close()

    async def _send(self, table: _Table, body: bytes) -> int:
        batch = read_events(body, table.schema)
        if self._is_full(table):
            raise JobError(
                "overloaded",
                f"The stores are {self._backlog_bytes // 10**6:,} MB behind with "
                f"{table.schema.table}, which is the limit. Send again.",
                RETRY_S,
            )
        if batch.users:
            await self._check_stores(table, batch)
            await self._commit(table, batch)
        return len(batch.users)

    async def _check_stores(self, table: _Table, batch: Batch) -> None:
        """A batch is refused before it is published, so that one without ids can be sent again."""
        with self._commits.waiting(batch.users) as ready:
            for shard, prompt_s in table.prompt_s.items():
                if time.monotonic() - prompt_s < TRUST_S:
                    ready.hear(*shard)
            try:
                async with asyncio.timeout(PROBE_S):
                    await self._commits.probe(table.schema.table, ready)
            except TimeoutError:
                raise JobError("overloaded", _unready(table.schema.table, ready), RETRY_S) from None

    async def _commit(self, table: _Table, batch: Batch) -> None:
        schema, start_s = table.schema, time.monotonic()
        with self._commits.waiting(batch.users) as synced:
            has_company = self._commits.awaited > 1
            batch.receipt = synced.receipt
            table.sent_bytes += 8 * len(batch.users)  # until it is known, for batches sent at once
            size_bytes = await self._streams.publish(schema.table, schema.identity, batch)
            table.sent_bytes += size_bytes + RECORD_BYTES - 8 * len(batch.users)
            if not await synced.within(ANSWER_S):  # a request to NATS can swallow our own timeout
                raise TimeoutError
            has_company |= self._commits.awaited > 1
        # A lone sender can afford a probe each time, and so is never left in doubt between calls.
        if has_company and (now_s := time.monotonic()) - start_s < PROMPT_S:
            table.prompt_s |= dict.fromkeys(synced.heard, now_s)

    def _is_full(self, table: _Table) -> bool:
        extent = table.extent
        # A stream's last record is never purged.
        held_bytes = extent.size_bytes if extent and extent.first < extent.last else 0
        return held_bytes + table.sent_bytes >= self._backlog_bytes

    async def _table(self, name: str) -> _Table:
        if table := self._tables.get(name):
            age_s = time.monotonic() - table.looked_s
            is_fresh = age_s < (WHEN_FULL_S if self._is_full(table) else LOOK_EVERY_S)
            if is_fresh and table.sent_bytes < self._backlog_bytes * UNSEEN_SHARE:
                return table
        return await self._look(name)

    async def _look(self, name: str) -> _Table:
        if (listing := await self._directory.get(name)) is None or listing.schema.dropped:
            self._tables.pop(name, None)
            raise JobError(
                "invalid",
                f"There is no table {name!r}. `mutoscope events create` or `load` makes one.",
            )
        extent = await self._streams.extent(listing.schema.identity)
        table = self._tables[name] = _Table(listing.schema, extent, time.monotonic())
        return table


def _unready(table: str, ready: Waiting) -> str:
    quorum = ready.quorum
    which = f" of shard {quorum.lacking} of {quorum.shards}" if quorum.shards > 1 else ""
    cause = ready.trouble or "`mutoscope status` shows what is running."
    return f"No store{which} can write {table} to its disk now, so no event was taken. {cause}"


@contextmanager
def _needing_jetstream() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise JobError(
            "overloaded",
            "JetStream or a store did not answer in time, so it is not known whether the events "
            "were taken. Send them again, with the same event ids.",
            RETRY_S,
        ) from error
    except NatsError as error:
        raise JobError("overloaded", f"JetStream is unavailable: {error}.", RETRY_S) from error
