"""Two ways to a live table that start and restart in no time, as the test's process hosts them."""

import asyncio
import time
from types import SimpleNamespace

import msgspec

from histories import CROWD
from mutoscope.bus.connection import open_connection
from mutoscope.bus.link import Link
from mutoscope.bus.loop_thread import LoopThread
from mutoscope.live.publisher import Publisher
from mutoscope.live.validation import check_events, parse_events
from mutoscope.protocol import subjects
from mutoscope.protocol.stream import Entry
from mutoscope.replication.membership import shard_of
from mutoscope.sequences import Store
from mutoscope.sequences.compaction.flush import flush_folder
from mutoscope.sequences.log.writer import LogWriter
from mutoscope.sequences.operations.targets import open_target
from mutoscope.sequences.progress import quietly
from mutoscope_store.store import StoreService


def as_sent(events):
    return parse_events(msgspec.json.encode({"events": events}))


def of_shard(shard, shards=2):
    return [user for user in CROWD if shard_of(user, shards) == shard]


class InFolder:
    """What a store does with a stream's records, with no stream."""

    def __init__(self, folder):
        self.writable = folder
        self.restart()

    def restart(self):
        self.store, self._writers = Store.open(self.writable), {}

    def send(self, table, events, at_s=None):
        schema = self.store.table(table)._schema
        if schema.identity not in self._writers:
            self._writers[schema.identity] = LogWriter(self.writable / table)
        writer, batch = self._writers[schema.identity], check_events(as_sent(events), schema)
        at_ns = int(at_s * 1e9) if at_s else time.time_ns()
        writer.append([Entry(writer.cursor.serial + 1, at_ns, batch, {})])

    def flush(self, table):
        flush_folder(self.writable / table)


class OnBus:
    """The real stores, and a gateway's publisher, on a fleet's nats-server."""

    def __init__(self, fleet, shards=1, replicas=1, **settings):
        self.writable, self.folder, self._settings = fleet.url, fleet.folder, settings
        self.shards, self.replicas, self.services = shards, replicas, {}

    def __enter__(self):
        self._loop = LoopThread()
        self.link = self._loop.run(self._connect("gateway", subjects.SERVICE_INBOX))
        self.publisher = Publisher(self.link, self._settings.get("backlog_bytes", 10**8))
        self._loop.run(self.publisher.open())
        self.start(*((n, r) for n in range(self.shards) for r in range(self.replicas)))
        self.store = Store.connect(self.writable, patience_s=5)
        return self

    def __exit__(self, *_):
        self.store.close()
        self.stop(*self.services)
        self._loop.run(self.link.close())
        self._loop.close()

    def run(self, work):
        return self._loop.run(work)

    def path(self, shard, replica=0):
        return self.folder / f"{shard}-of-{self.shards}.{replica}"

    def start(self, *which):
        async def one(shard, replica):
            link = await self._connect(f"store-{shard}-{replica}", subjects.BULK_INBOX)
            usual = {
                "backlog_bytes": 10**8,
                "flush_events": 30,
                "flight_host": None,
                "ticket_s": 30,
            }
            settings = SimpleNamespace(
                nats_url=self.writable, region="local", store=self.path(shard, replica),
                shard=(shard, self.shards), **usual | self._settings,
            )  # fmt: skip
            self.services[shard, replica] = service = StoreService(link, settings)
            await service.start()
            for _ in range(2):  # until the server has its subscriptions, which one ping may pass
                await link.nats.flush()

        async def together():
            await asyncio.gather(*(one(*each) for each in which))

        self._loop.run(together())

    def stop(self, *which):
        for each in which:
            self._loop.run((service := self.services.pop(each)).stop())
            self._loop.run(service.link.close())

    def restart(self):
        self.stop(*(which := list(self.services)))
        self.start(*which)

    def send(self, table, events):
        self._loop.run(self.publisher.send(table, msgspec.json.encode({"events": events})))

    def flush(self, table):
        with (
            open_target(self.writable, quietly) as target,
            target.transaction(table) as transaction,
        ):
            transaction.commit(None)

    async def _connect(self, address, inbox):
        await (link := Link(await open_connection(self.writable, address, inbox), address)).open()
        return link
