"""Publishes records to a table's stream, and waits until stores have synced them.

The bus's own acknowledgement is not enough, as it does not sync its files.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from secrets import randbits

from nats.errors import Error as NatsError
from nats.js.errors import NoStreamResponseError

from mutoscope.bus.link import Link
from mutoscope.errors import JobError
from mutoscope.live.jetstream import Catalog, Streams
from mutoscope.live.stores import Stores, refresh_stores
from mutoscope.live.validation import Event, check_events, read_events
from mutoscope.protocol import subjects
from mutoscope.protocol.ids import check_table, new_identity
from mutoscope.protocol.sequences import Column, Schema
from mutoscope.protocol.stream import (
    Batch,
    Extent,
    Listing,
    Padding,
    Probe,
    ReceiptId,
    Record,
    Synced,
)
from mutoscope.protocol.tokens import Token, write_token
from mutoscope.replication.membership import Concerned, Quorum

PROBE_EVERY_S = 0.25
LOOK_EVERY_S, WHEN_FULL_S, RETRY_S = 1.0, 0.1, 1.0
UNSEEN_SHARE = 1 / 16  # of the backlog: what one gateway sends between two looks at a stream
RECORD_BYTES = 200  # what the server adds to each
PROBE_S, ANSWER_S = 1.2, 1.8
PROMPT_S, TRUST_S = 0.5, 0.05  # a store that was so prompt is sent more, unasked, for so long


class Waiting:
    """For a store of each shard that is concerned. `trouble` is the last that one told of."""

    def __init__(self, receipt: ReceiptId, of: Concerned) -> None:
        self.receipt, self.quorum, self.met = receipt, Quorum(of), asyncio.Event()
        self.heard: set[tuple[int, int]] = set()
        self.trouble: str | None = None

    def hear(self, shard: int, shards: int) -> None:
        self.heard.add((shard, shards))
        self.quorum.hear(shard, shards)
        if self.quorum.is_met:
            self.met.set()

    async def within(self, timeout_s: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.met.wait()
        return self.met.is_set()


class Commits:
    def __init__(self, link: Link) -> None:
        self._link, self._streams = link, Streams(link)
        self._numbers = count(randbits(62))  # a record may outlast the process that sent it
        self._waiting: dict[int, Waiting] = {}

    async def open(self) -> None:
        await self._link.serve(subjects.SYNCED, self._link.address, self._on_synced)

    @property
    def awaited(self) -> int:
        return len(self._waiting)

    @contextmanager
    def waiting(self, of: Concerned) -> Iterator[Waiting]:
        number = next(self._numbers)
        self._waiting[number] = Waiting(ReceiptId(self._link.address, number), of)
        try:
            yield self._waiting[number]
        finally:
            del self._waiting[number]

    async def probe(self, table: str, waiting: Waiting) -> None:
        """Returns once the stores have all that the table's stream holds now."""
        while not waiting.met.is_set():
            probe = Probe(table, waiting.receipt)
            await self._link.tell(subjects.READY, subjects.EVERYWHERE, probe)
            await waiting.within(PROBE_EVERY_S)

    async def level(self, table: str, of: Concerned = None) -> None:
        with self.waiting(of) as waiting:
            await self.probe(table, waiting)

    async def commit(self, table: str, identity: str, record: Record, of: Concerned = None) -> None:
        """Goes on until it is cancelled, for a record that does no harm if it comes twice.

        It publishes again only when stores that are level with the stream have not acknowledged.
        """
        with self.waiting(of) as synced:
            record.receipt = synced.receipt
            while not synced.met.is_set():
                try:
                    await self._streams.publish(table, identity, record)
                except NoStreamResponseError:  # stores make it anew before they answer a probe
                    await self.level(table, of)
                    await self._streams.publish(table, identity, record)
                if not await synced.within(PROBE_EVERY_S):
                    await self.level(table, of)

    def _on_synced(self, synced: Synced) -> None:
        for waiting in filter(None, map(self._waiting.get, synced.numbers)):
            if synced.trouble:
                waiting.trouble = synced.trouble
            else:
                waiting.hear(synced.shard, synced.shards)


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
        self._streams, self._catalog = Streams(link), Catalog(link.nats)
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
                if not await refresh_stores(self._link, PROBE_S) and name not in self._tables:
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
                    await self._catalog.create(Listing(schema, blank=True))
                    await refresh_stores(self._link)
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
        if (listing := await self._catalog.get(name)) is None or listing.schema.dropped:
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
