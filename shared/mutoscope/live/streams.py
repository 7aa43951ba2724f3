"""Each table's JetStream stream, whose subject has the table's identity.

A stream has no limits and no consumers. Stores fetch records by number, and purge those that they
all hold. A limit of the server's own could drop an acknowledged record, so gateways keep to one.

A stream that is made anew gets a name of its own, so that no request for the old one reaches it.
"""

import asyncio
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from itertools import takewhile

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
from mutoscope.protocol.stream import FORMAT, Entry, Extent, Growth, Padding, Record

PREFIX = "mutoscope-events-"
TIMEOUT_S = 5.0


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
        """Every table's stream by identity, and a number that changes when the directory does."""
        infos = await self._list()
        extents = {each.identity: each for each in map(_extent, infos) if each}
        states = {info.config.name: info.state for info in infos if info.config}
        directory = states.get(f"KV_{subjects.TABLES_BUCKET}")
        return extents, directory.last_seq if directory else 0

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
        asked = b'{"seq":%d}' % (serial - extent.base)
        message = await self._nats.request(f"$JS.API.DIRECT.GET.{extent.name}", asked, TIMEOUT_S)
        if (headers := message.headers or {}).get("Status") == "404":
            return None
        if "Nats-Time-Stamp" not in headers:
            raise NatsError(f"the stream does not give its record {serial}")
        # A client can have JetStream deliver a file of its own here, under the file's subject.
        is_ours = headers["Nats-Subject"] == subjects.table_stream(extent.identity)
        record = _decode(message.data) if is_ours else Padding()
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
    """Of a time in UTC as Go writes it. A datetime would keep only its microseconds."""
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


_DECODER = msgspec.msgpack.Decoder(Record)
