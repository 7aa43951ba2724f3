"""Two buckets on the bus: each table's columns, and whose turn it is to change a table.

Gateways check events against the first, so they need no store to be running.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec
from nats.aio.client import Client as Nats
from nats.errors import Error as NatsError
from nats.js.api import KeyValueConfig
from nats.js.errors import BucketNotFoundError, KeyNotFoundError, KeyWrongLastSequenceError
from nats.js.kv import KeyValue

from mutoscope.bus.tasks import end_task
from mutoscope.live.streams import TIMEOUT_S
from mutoscope.protocol import subjects
from mutoscope.protocol.stream import Listing

TURN_S, RETRY_S = 10.0, 0.1


class Directory:
    """Every call raises a NatsError when JetStream is away."""

    def __init__(self, nats: Nats) -> None:
        self._jetstream = nats.jetstream(timeout=TIMEOUT_S)
        self._buckets: dict[str, KeyValue] = {}

    async def get(self, table: str) -> Listing | None:
        return (await self._read(table))[0]

    async def all(self) -> dict[str, Listing]:
        self._buckets.clear()  # a server that lost its data has lost these too
        await self._tables()
        info = await self._jetstream.stream_info(f"KV_{subjects.TABLES_BUCKET}", ">")
        names = [subject.rpartition(".")[2] for subject in info.state.subjects or {}]
        found = await asyncio.gather(*map(self.get, names))
        return {name: each for name, each in zip(names, found, strict=True) if each}

    async def announce(self, listing: Listing) -> Listing:
        """Returns what is listed afterwards: a later table or version is never overwritten."""
        ours = listing.schema
        while True:
            known, revision = await self._read(ours.table)
            if known and (known.schema.identity, known.schema.version) >= (
                ours.identity,
                ours.version,
            ):
                return known
            with suppress(KeyWrongLastSequenceError):
                await (await self._tables()).update(
                    ours.table, msgspec.msgpack.encode(listing), revision
                )
                return listing

    async def create(self, listing: Listing) -> None:
        """Unless a table of that name is listed already."""
        known, revision = await self._read(table := listing.schema.table)
        if known is None or known.schema.dropped:
            with suppress(KeyWrongLastSequenceError):
                await (await self._tables()).update(
                    table, msgspec.msgpack.encode(listing), revision
                )

    @asynccontextmanager
    async def turn(self, table: str) -> AsyncIterator[asyncio.Task[None]]:
        """Waits for other writers. Yields a task, which ends if the turn is lost."""
        bucket = await self._bucket(KeyValueConfig(subjects.TURNS_BUCKET, ttl=TURN_S))
        while True:
            with suppress(KeyWrongLastSequenceError):
                revision = await bucket.create(table, b"taken")
                break
            await asyncio.sleep(RETRY_S)

        async def renew() -> None:
            nonlocal revision
            with suppress(KeyWrongLastSequenceError):
                while True:
                    await asyncio.sleep(TURN_S / 5)
                    with suppress(TimeoutError):
                        revision = await bucket.update(table, b"taken", revision)

        renewing = asyncio.create_task(renew())
        try:
            yield renewing
        finally:
            end_task(renewing)
            with suppress(NatsError):
                await bucket.delete(table, last=revision)

    async def _read(self, table: str) -> tuple[Listing | None, int]:
        try:
            entry = await (await self._tables()).get(table)
        except KeyNotFoundError:
            return None, 0
        except NatsError:
            self._buckets.clear()
            raise
        return msgspec.msgpack.decode(entry.value or b"", type=Listing), entry.revision or 0

    async def _tables(self) -> KeyValue:
        return await self._bucket(KeyValueConfig(subjects.TABLES_BUCKET))

    async def _bucket(self, config: KeyValueConfig) -> KeyValue:
        if config.bucket not in self._buckets:
            try:
                self._buckets[config.bucket] = await self._jetstream.key_value(config.bucket)
            except BucketNotFoundError:
                self._buckets[config.bucket] = await self._jetstream.create_key_value(config)
        return self._buckets[config.bucket]
