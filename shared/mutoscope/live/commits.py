"""Publishes a record, and waits until stores have synced it. The bus's own word is not enough."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from secrets import randbits

from nats.js.errors import NoStreamResponseError

from mutoscope.bus.link import Link
from mutoscope.live.streams import Streams
from mutoscope.protocol import subjects
from mutoscope.protocol.stream import Probe, ReceiptId, Record, Synced
from mutoscope.replication.quorum import Concerned, Quorum

PROBE_EVERY_S = 0.25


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

    async def _on_synced(self, synced: Synced) -> None:
        for waiting in filter(None, map(self._waiting.get, synced.numbers)):
            if synced.trouble:
                waiting.trouble = synced.trouble
            else:
                waiting.hear(synced.shard, synced.shards)
