"""Each table's JetStream stream, which is named for the table's identity.

A stream has no limits and no consumers. Stores fetch records by number, and purge those that they
all hold. A limit of the server's own could drop an acknowledged record, so gateways keep to one.
"""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
from nats.aio.client import Client as Nats
from nats.errors import Error as NatsError
from nats.js.api import StreamConfig
from nats.js.errors import BadRequestError, NotFoundError

from mutoscope.bus.connection import room_bytes
from mutoscope.bus.link import Link
from mutoscope.bus.tracing import trace_headers
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.stream import FORMAT, Entry, Padding, Record

PREFIX = "mutoscope-events-"
TIMEOUT_S = 5.0
READ_BYTES, READ_RECORDS = 4_000_000, 256
LOST_MARGIN = 1_000_000  # more records than one shard can have been ahead of another


class Extent(NamedTuple):
    """A stream holds the serials from `first` to `last`. Its own numbers count from `base`."""

    table: str
    identity: str
    base: int
    first: int
    last: int
    size_bytes: int


class _Config(msgspec.Struct):
    name: str
    description: str = ""


class _State(msgspec.Struct):
    first_seq: int
    last_seq: int
    bytes: int


class _Info(msgspec.Struct):
    config: _Config | None = None
    state: _State | None = None
    error: dict[str, object] = {}


class _Page(msgspec.Struct):
    total: int = -1
    streams: list[_Info] | None = None


class Streams:
    """Every call raises a NatsError when JetStream is away."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._nats: Nats = link.nats
        self._jetstream = link.nats.jetstream(timeout=TIMEOUT_S)

    async def survey(self) -> tuple[dict[str, Extent], int]:
        """Every table's stream by identity, and a number that changes when the directory does."""
        infos: list[_Info] = []
        while True:
            asked = msgspec.json.encode({"offset": len(infos)})
            reply = await self._nats.request("$JS.API.STREAM.LIST", asked, TIMEOUT_S)
            if (page := msgspec.json.decode(reply.data, type=_Page)).total < 0:
                raise NatsError("JetStream does not list its streams")
            infos += page.streams or []
            if not page.streams or len(infos) >= page.total:
                break
        extents = {each.identity: each for each in map(_extent, infos) if each}
        states = {info.config.name: info.state for info in infos if info.config}
        directory = states.get(f"KV_{subjects.TABLES_BUCKET}")
        return extents, directory.last_seq if directory else 0

    async def extent(self, identity: str) -> Extent | None:
        reply = await self._nats.request(f"$JS.API.STREAM.INFO.{PREFIX}{identity}", b"", TIMEOUT_S)
        info = msgspec.json.decode(reply.data, type=_Info)
        if info.error and info.error.get("code") != 404:
            raise NatsError(info.error.get("description"))
        return _extent(info)

    async def create(self, table: str, identity: str, reached: int) -> None:
        """A table that has `reached` a serial in a stream that is gone goes on well past that."""
        base = reached and (reached // LOST_MARGIN + 2) * LOST_MARGIN
        config = StreamConfig(
            name=PREFIX + identity,
            description=f"{table} {base}",
            subjects=[subjects.table_stream(identity)],
            allow_direct=True,
        )
        with suppress(BadRequestError):  # another store was first
            await self._jetstream.add_stream(config)

    async def delete(self, identity: str) -> None:
        with suppress(NotFoundError):
            await self._jetstream.delete_stream(PREFIX + identity)

    async def publish(self, extent: Extent, record: Record) -> tuple[int, int]:
        """Returns the record's serial and its size, once the server has written it."""
        if len(body := msgspec.msgpack.encode(record)) > (room := room_bytes(self._nats)):
            raise JobError("too_large", f"This takes {len(body):,} bytes, and a message {room:,}.")
        subject, headers = subjects.table_stream(extent.identity), trace_headers() or None
        receipt = await self._jetstream.publish(subject, body, headers=headers)
        await self._link.tell(subjects.APPENDED, subjects.EVERYWHERE, extent.table)
        return extent.base + receipt.seq, len(body)

    async def read(self, extent: Extent, after: int) -> list[Entry]:
        """Some of the records that follow a serial."""
        first, held = max(after, extent.base) + 1, extent.last - extent.first + 1
        count = min(READ_BYTES * held // max(extent.size_bytes, 1) + 1, READ_RECORDS)
        serials = range(first, min(first + count, extent.last + 1))
        return await asyncio.gather(*(self._fetch(extent, serial) for serial in serials))

    async def purge(self, extent: Extent, before: int) -> None:
        """The last record always stays. Asked for a number of 1, or one past its end, the server
        empties the stream, with whatever has just arrived."""
        if (before := min(before, extent.last)) > extent.first:
            await self._jetstream.purge_stream(PREFIX + extent.identity, seq=before - extent.base)

    async def _fetch(self, extent: Extent, serial: int) -> Entry:
        asked = b'{"seq":%d}' % (serial - extent.base)
        subject = f"$JS.API.DIRECT.GET.{PREFIX}{extent.identity}"
        message = await self._nats.request(subject, asked, TIMEOUT_S)
        if "Nats-Time-Stamp" not in (headers := message.headers or {}):
            raise NatsError(f"the stream does not give its record {serial}")
        at = datetime.fromisoformat(headers["Nats-Time-Stamp"][:19]).replace(tzinfo=UTC)
        # A client can have JetStream deliver a file of its own here, under the file's subject.
        is_ours = headers["Nats-Subject"] == subjects.table_stream(extent.identity)
        return Entry(
            serial, at.timestamp(), _decode(message.data) if is_ours else Padding(), headers
        )


def _extent(info: _Info) -> Extent | None:
    if not (info.config and info.state and info.config.name.startswith(PREFIX)):
        return None
    (table, base), state = info.config.description.split(), info.state
    first, last = (int(base) + number for number in (max(state.first_seq, 1), state.last_seq))
    return Extent(table, info.config.name.removeprefix(PREFIX), int(base), first, last, state.bytes)


def _decode(data: bytes) -> Record:
    """A record that cannot be read stops the table, as skipping it would lose events."""
    try:
        record: Record = _DECODER.decode(data)
        if record.format <= FORMAT:
            return record
    except msgspec.DecodeError:
        pass
    raise MutoscopeError("The stream has a record that this release cannot read. Upgrade it.")


_DECODER = msgspec.msgpack.Decoder(Record)
