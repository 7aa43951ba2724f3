"""What tables keep in JetStream: a stream for each, and a catalog of them all.

A stream's subject has its table's identity. It has no limits and no consumers. Stores fetch records
by number, and purge those that they all hold. A limit of the server's own could drop an
acknowledged record, so gateways keep to one. A stream that is made anew gets a name of its own, so
that no request for the old one reaches it.

The catalog is two buckets: each table's columns, and its writer's lock. Gateways check events
against the first, so they need no store to be running.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from itertools import takewhile

import msgspec
from nats.aio.client import Client as Nats
from nats.errors import Error as NatsError
from nats.js.api import KeyValueConfig, StreamConfig
from nats.js.errors import (
    BadRequestError,
    BucketNotFoundError,
    KeyNotFoundError,
    KeyWrongLastSequenceError,
    NotFoundError,
)
from nats.js.kv import KeyValue

from mutoscope.bus.connection import room_bytes
from mutoscope.bus.link import Link
from mutoscope.bus.tasks import end_task
from mutoscope.bus.tracing import trace_headers
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.stream import FORMAT, Entry, Extent, Growth, Listing, Padding, Record

PREFIX = "mutoscope-events-"
TIMEOUT_S = 5.0
_DECODER = msgspec.msgpack.Decoder(Record)
LOCK_S, RETRY_S = 10.0, 0.1


class _Config(msgspec.Struct):
    name: str
    description: str = ""


class _State(msgspec.Struct):
    first_seq: int
    last_seq: int
    last_ts: str
    bytes: int


class _Info(msgspec.Struct):
    config: _Config | None = None
    state: _State | None = None


class _Page(msgspec.Struct):
    total: int = -1
    streams: list[_Info] | None = None
    missing: list[str] | None = None  # in a cluster: those whose servers did not answer


class Streams:
    """Every call raises a NatsError when JetStream is away."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._nats: Nats = link.nats
        self._jetstream = link.nats.jetstream(timeout=TIMEOUT_S)

    async def survey(self) -> tuple[dict[str, Extent], int]:
        """Every table's stream by identity, and a number that changes when the catalog does."""
        infos = await self._list()
        extents = {each.identity: each for each in map(_extent, infos) if each}
        states = {info.config.name: info.state for info in infos if info.config}
        catalog = states.get(f"KV_{subjects.TABLES_BUCKET}")
        return extents, catalog.last_seq if catalog else 0

    async def extent(self, identity: str) -> Extent | None:
        infos = await self._list(subjects.table_stream(identity))
        return _extent(infos[0]) if infos else None

    async def create(self, table: str, identity: str, base: int) -> None:
        config = StreamConfig(
            name=f"{PREFIX}{identity}-{secrets.token_hex(4)}",
            description=f"{table} {base}",
            subjects=[subjects.table_stream(identity)],
            allow_direct=True,
        )
        with suppress(BadRequestError):  # another store was first, and has the subject
            await self._jetstream.add_stream(config)

    async def delete(self, extent: Extent) -> None:
        with suppress(NotFoundError):
            await self._jetstream.delete_stream(extent.name)

    async def publish(self, table: str, identity: str, record: Record) -> int:
        """Returns the record's size. The server has it then, and may still lose it."""
        if len(body := msgspec.msgpack.encode(record)) > (room := room_bytes(self._nats)):
            raise JobError("too_large", f"This takes {len(body):,} bytes, and a message {room:,}.")
        subject, headers = subjects.table_stream(identity), trace_headers() or None
        taken = await self._jetstream.publish(subject, body, headers=headers)
        growth = Growth(table, taken.stream, taken.seq)
        await self._link.tell(subjects.GROWN, subjects.EVERYWHERE, growth)
        return len(body)

    async def read(self, extent: Extent, first: int, last: int) -> list[Entry]:
        """Up to the first record that the stream does not have."""
        reconnects = self._nats.stats["reconnects"]
        found = await asyncio.gather(*(self._fetch(extent, n) for n in range(first, last + 1)))
        if reconnects != self._nats.stats["reconnects"]:
            raise NatsError("the records may be from before and after a power cut")
        return list(filter(None, takewhile(bool, found)))

    async def purge(self, extent: Extent, before: int) -> None:
        """The last record always stays. Asked for a number of 1, or one past its end, the server
        empties the stream, with whatever has just arrived."""
        if (before := min(before, extent.last)) > extent.first:
            await self._jetstream.purge_stream(extent.name, seq=before - extent.base)

    async def _list(self, subject: str = "") -> list[_Info]:
        # nats-py's `streams_info` leaves out `last_ts` and `missing`. A replica needs the first to
        # see that a stream has lost records, and the second not to take a silent stream for gone.
        infos: list[_Info] = []
        while True:
            asked = msgspec.json.encode({"offset": len(infos), "subject": subject})
            reply = await self._nats.request("$JS.API.STREAM.LIST", asked, TIMEOUT_S)
            page = msgspec.json.decode(reply.data, type=_Page)
            if page.total < 0 or page.missing:
                raise NatsError("JetStream does not list its streams")
            infos += page.streams or []
            if not page.streams or len(infos) >= page.total:
                return infos

    async def _fetch(self, extent: Extent, serial: int) -> Entry | None:
        try:
            message = await self._jetstream.get_msg(extent.name, serial - extent.base, direct=True)
        except NotFoundError:
            return None
        # A client can have JetStream deliver a file of its own here, under the file's subject.
        is_ours = message.subject == subjects.table_stream(extent.identity)
        record, headers = _decode(message.data or b"") if is_ours else Padding(), message.headers
        assert headers
        return Entry(serial, _nanoseconds(headers["Nats-Time-Stamp"]), record, headers)


def _extent(info: _Info) -> Extent | None:
    if not (info.config and info.state and info.config.name.startswith(PREFIX)):
        return None
    name, state = info.config.name, info.state
    table, base = info.config.description.split()
    first, last = (int(base) + number for number in (max(state.first_seq, 1), state.last_seq))
    identity, last_ns = name.removeprefix(PREFIX).partition("-")[0], _nanoseconds(state.last_ts)
    return Extent(name, table, identity, int(base), first, last, last_ns, state.bytes)


def _nanoseconds(stamp: str) -> int:
    """Of a time in UTC as Go writes it. nats-py's datetimes keep only the microseconds."""
    seconds = int(datetime.fromisoformat(stamp[:19]).replace(tzinfo=UTC).timestamp())
    fraction = "".join(takewhile(str.isdigit, stamp[20:])) if stamp[19] == "." else ""
    return seconds * 10**9 + int(fraction.ljust(9, "0"))


def _decode(data: bytes) -> Record:
    """A record that cannot be read stops the table, as skipping it would lose events."""
    try:
        record: Record = _DECODER.decode(data)
        if record.format <= FORMAT:
            return record
    except msgspec.DecodeError:
        pass
    raise MutoscopeError("The stream has a record that this release cannot read. Upgrade it.")


class Catalog:
    """Each table's columns, and its writer's lock. Calls raise NatsError if JetStream is away."""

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
        while True:
            known, revision = await self._read(listing.schema.table)
            if known and not listing.supersedes(known):
                return known
            if await self._write(listing, revision):
                return listing

    async def create(self, listing: Listing) -> None:
        """Unless a table of that name is listed already."""
        known, revision = await self._read(listing.schema.table)
        if known is None or known.schema.dropped:
            await self._write(listing, revision)

    @asynccontextmanager
    async def lock(self, table: str) -> AsyncIterator[asyncio.Task[None]]:
        """Waits for other writers. Yields a task, which ends if the lock is lost."""
        bucket = await self._bucket(KeyValueConfig(subjects.LOCKS_BUCKET, ttl=LOCK_S))
        while True:
            with suppress(KeyWrongLastSequenceError):
                revision = await bucket.create(table, b"taken")
                break
            await asyncio.sleep(RETRY_S)

        async def renew() -> None:
            nonlocal revision
            with suppress(KeyWrongLastSequenceError):
                while True:
                    await asyncio.sleep(LOCK_S / 5)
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

    async def _write(self, listing: Listing, revision: int) -> bool:
        """False if another process has written since that revision."""
        with suppress(KeyWrongLastSequenceError):
            bucket = await self._tables()
            await bucket.update(listing.schema.table, msgspec.msgpack.encode(listing), revision)
            return True
        return False

    async def _tables(self) -> KeyValue:
        return await self._bucket(KeyValueConfig(subjects.TABLES_BUCKET))

    async def _bucket(self, config: KeyValueConfig) -> KeyValue:
        if config.bucket not in self._buckets:
            try:
                self._buckets[config.bucket] = await self._jetstream.key_value(config.bucket)
            except BucketNotFoundError:
                self._buckets[config.bucket] = await self._jetstream.create_key_value(config)
        return self._buckets[config.bucket]
