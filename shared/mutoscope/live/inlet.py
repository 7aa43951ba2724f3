"""A gateway's way into tables: it checks events, and writes them to the table's stream."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nats.errors import Error as NatsError
from nats.js.errors import NoStreamResponseError

from mutoscope.bus.link import Link
from mutoscope.errors import JobError
from mutoscope.live.checking import Event, check_events
from mutoscope.live.directory import Directory
from mutoscope.live.stores import Stores, have_stores_look
from mutoscope.live.streams import Extent, Streams
from mutoscope.protocol.ids import check_table, new_identity
from mutoscope.protocol.sequences import Column, Schema
from mutoscope.protocol.stream import Listing
from mutoscope.protocol.tokens import Token, write_token

LOOK_EVERY_S, WHEN_FULL_S, RETRY_S = 1.0, 0.1, 1.0
UNSEEN_SHARE = 1 / 16  # of the backlog: what one gateway sends between two looks at a stream
RECORD_BYTES = 200  # what the server adds to each


@dataclass
class _Table:
    schema: Schema
    extent: Extent
    looked_s: float
    sent_bytes: int = 0


class Inlet:
    """Its calls raise JobError."""

    def __init__(self, link: Link, backlog_bytes: int) -> None:
        self._link, self._backlog_bytes = link, backlog_bytes
        self._streams, self._directory = Streams(link), Directory(link.nats)
        self._tables: dict[str, _Table] = {}

    async def send(self, name: str, events: list[Event]) -> None:
        """Returns once the events are durable."""
        with _needing_jetstream():
            try:
                await self._send(await self._table(check_table(name)), events)
                return
            except JobError as error:
                if error.code != "invalid":
                    raise
            except NoStreamResponseError:
                pass
            # A load may just have made the table, or changed its columns.
            await have_stores_look(self._link)
            await self._send(await self._look(check_table(name)), events)

    async def schema(self, name: str) -> Schema:
        with _needing_jetstream():
            return (await self._table(name)).schema

    async def token(self, name: str) -> str:
        """For all that has been acknowledged so far. It needs no store."""
        with _needing_jetstream():
            table = await self._look(name)
        serial = table.extent.last if table.extent.last > table.extent.base else table.schema.serial
        return write_token(table.schema.identity, Token(table.schema.version, serial))

    async def create(self, name: str, user: str, columns: list[Column]) -> None:
        """Unless a store has such a table. Raises MutoscopeError if some shard cannot say."""
        with _needing_jetstream():
            await (stores := Stores(self._link)).open()
            try:
                if not await stores.identity(name) and not await self._directory.get(name):
                    schema = Schema(name, new_identity(), 1, user, columns)
                    await self._directory.create(Listing(schema, blank=True))
                    await have_stores_look(self._link)
            finally:
                await stores.close()

    async def _send(self, table: _Table, events: list[Event]) -> None:
        batch = check_events(events, table.schema)
        if self._is_full(table):
            raise JobError(
                "overloaded",
                f"The stores are {self._backlog_bytes // 10**6:,} MB behind with "
                f"{table.schema.table}, which is the limit. Send again.",
                RETRY_S,
            )
        if events:
            table.sent_bytes += 8 * len(events)  # until it is known, for batches sent at once
            _, size_bytes = await self._streams.publish(table.extent, batch)
            table.sent_bytes += size_bytes + RECORD_BYTES - 8 * len(events)

    def _is_full(self, table: _Table) -> bool:
        is_only_the_last = table.extent.first >= table.extent.last  # which is never purged
        held_bytes = 0 if is_only_the_last else table.extent.size_bytes
        return held_bytes + table.sent_bytes >= self._backlog_bytes

    async def _table(self, name: str) -> _Table:
        if table := self._tables.get(name):
            age_s = time.monotonic() - table.looked_s
            is_fresh = age_s < (WHEN_FULL_S if self._is_full(table) else LOOK_EVERY_S)
            if is_fresh and table.sent_bytes < self._backlog_bytes * UNSEEN_SHARE:
                return table
        return await self._look(name)

    async def _look(self, name: str) -> _Table:
        if (listing := await self._directory.get(name)) is None:
            raise JobError(
                "invalid",
                f"There is no table {name!r}. `mutoscope events create` or `load` makes one.",
            )
        if (extent := await self._streams.extent(listing.schema.identity)) is None:
            raise NoStreamResponseError
        table = self._tables[name] = _Table(listing.schema, extent, time.monotonic())
        return table


@contextmanager
def _needing_jetstream() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise JobError(
            "overloaded",
            "JetStream did not answer, so it is not known whether it took the events. Send them "
            "again, with the same event ids.",
            RETRY_S,
        ) from error
    except NatsError as error:
        raise JobError("overloaded", f"JetStream is unavailable: {error}.", RETRY_S) from error
