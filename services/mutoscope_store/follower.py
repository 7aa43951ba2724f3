"""Does for one table what its Replica decides, and tells the Replica how each step went."""

import asyncio
import logging
import shutil
import time
from contextlib import suppress

import msgspec
from nats.errors import Error as NatsError
from opentelemetry.trace import SpanKind

from mutoscope.bus.tracing import trace_context, tracer
from mutoscope.errors import Behind, Damaged, MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.stream import (
    Batch,
    Extent,
    Growth,
    Listing,
    Order,
    ReceiptId,
    Record,
    Synced,
)
from mutoscope.protocol.tokens import Token
from mutoscope.replication import actions as act
from mutoscope.replication.actions import Action
from mutoscope.replication.replica import Replica
from mutoscope.replication.upkeep import RETRY_S, Upkeep
from mutoscope.sequences.layout.manifest import table_folder
from mutoscope_store import obtaining
from mutoscope_store.compactor import Compactor
from mutoscope_store.folder import TableFolder
from mutoscope_store.surroundings import Surroundings

log = logging.getLogger(__name__)

CATCH_UP_EVERY_S, SALVAGE_S = 0.05, 30.0
READ_REST, MOST_REST_S = 6, 0.2


class Follower:
    def __init__(self, name: str, around: Surroundings) -> None:
        settings = around.settings
        self._name, self._around, self._spawn = name, around, around.link.spawn
        self._folder = TableFolder(table_folder(around.folder.path, name), settings.shard)
        upkeep = Upkeep(
            name, around.roster, settings.fold_events, settings.backlog_bytes, time.monotonic()
        )
        self.replica = Replica(name, around.link.address, settings.shard, around.roster, upkeep)
        self.compactor = Compactor(self._folder.path)
        self._has_moved = asyncio.Event()
        self._has_grown = self._is_unread = self._is_reading = self._has_damage = False
        self._logged: str | None = None

    def grown(self, growth: Growth) -> None:
        self._has_grown = True
        self._do(self.replica.grown(growth))

    def probe(self, receipt: ReceiptId) -> None:
        self._has_grown = True
        self._do(self.replica.probe(receipt))

    async def next_round(self) -> None:
        """Returns after one that began after this call."""
        rounds = self.replica.rounds + self.replica.is_busy
        self._do(self.replica.wake())
        while self.replica.rounds <= rounds:
            self._has_moved.clear()
            await self._has_moved.wait()

    async def catch_up(self) -> None:
        """Until it is level with its replicas, or stuck. A copy or a fold takes several rounds."""
        await self.next_round()
        while self.replica.is_catching_up(time.monotonic()):
            await asyncio.sleep(CATCH_UP_EVERY_S)
            await self.next_round()

    def _do(self, actions: list[Action]) -> None:
        replica = self.replica
        for action in actions:
            self._spawn(self._step(action) if isinstance(action, act.Step) else self._aside(action))
        if replica.trouble and replica.trouble != self._logged:
            log.error("The table %s is stuck. %s", self._name, replica.trouble)
        if replica.has_news:
            self._around.has_news.set()
        self._logged, replica.has_news = replica.trouble, False
        self._has_moved.set()

    async def _step(self, step: act.Step) -> None:
        replica = self.replica
        try:
            actions = await self._take(step)
        except NatsError:
            actions = replica.failed(None, time.monotonic())
        except Exception as error:
            if not isinstance(error, MutoscopeError | OSError):
                log.exception("The table %s met a fault in the store.", self._name)
            is_unreadable = isinstance(step, act.Inspect) and isinstance(error, Damaged)
            tell = replica.unreadable if is_unreadable else replica.failed
            actions = tell(error, time.monotonic())
        self._do(actions)

    async def _take(self, step: act.Step) -> list[Action]:
        replica, around, folder, now = self.replica, self._around, self._folder, time.monotonic
        match step:
            case act.Inspect():
                stored, listing = await self._inspect(), around.listings.get(self._name)
                return replica.inspected(stored, listing.schema.identity if listing else "", now())
            case act.Look():
                return replica.looked(await self._look(), now())
            case act.Fetch(extent, first, last):
                return replica.fetched(step, await around.streams.read(extent, first, last), now())
            case act.Append():
                stored = await asyncio.to_thread(self._append, step)
                self._read_soon()
                return replica.appended(step.entries, stored, now())
            case act.Copy(address):
                log.info("Copying %s from %s. %s", self._name, address, replica.unfit)
                copy = await obtaining.from_replica(address, folder.path, around)
                return replica.copied(copy, now())
            case act.Salvage(since):
                await self._salvage(since)
                return replica.salvaged(now())
            case act.Adopt():
                await obtaining.adopt_copy(folder.path)
            case act.CopyNotes(address):
                await obtaining.notes_from(address, folder.path, around)
            case act.Install():
                await obtaining.from_writer(folder.path, around.listings[self._name], around)
            case act.Truncate():
                await asyncio.to_thread(folder.truncate)
            case act.Renew(old, base):
                assert folder.manifest
                if old:
                    log.warning("The stream of %s has lost records, and is made anew.", self._name)
                    await around.streams.delete(old)
                await around.streams.create(self._name, folder.manifest.identity, base)
        self._has_grown = True
        return replica.done(now())

    async def _aside(self, action: Action) -> None:
        around, manifest = self._around, self._folder.manifest
        match action:
            case act.Acknowledge(receipts, trouble):
                for address in {receipt.address for receipt in receipts}:
                    numbers = [each.number for each in receipts if each.address == address]
                    synced = Synced(*around.settings.shard, numbers, trouble)
                    await around.link.tell(subjects.SYNCED, address, synced)
            case act.Fold():
                await self._fold()
            case act.Purge(extent, before):
                with suppress(NatsError):
                    await around.streams.purge(extent, before)
            case act.Reorder() if manifest and (order := self._folder.last_order()):
                with suppress(NatsError):
                    await self._publish(order)
            case act.Trim() if manifest:
                # If a writer makes a version meanwhile, this one has no effect, and comes again.
                change = manifest.trim(manifest.retention, self.replica.standing.applied)
                with suppress(NatsError, TimeoutError):
                    async with asyncio.timeout(RETRY_S), around.directory.turn(self._name):
                        await self._publish(Order(msgspec.msgpack.encode(change)))

    async def _inspect(self) -> act.Stored | None:
        if (copy := self._folder.path / obtaining.COPY).exists():  # it was not adopted
            await asyncio.to_thread(shutil.rmtree, copy)
        if self._has_damage:
            self._has_damage = False
            self._folder.distrust()
        if self._folder.is_known:
            return self._folder.stored
        self._read_soon()
        return await asyncio.to_thread(self._folder.inspect)

    async def _look(self) -> Extent | None:
        """An idle table needs no more than the store's last look at all the streams."""
        around, manifest, stored = self._around, self._folder.manifest, self._folder.stored
        assert manifest and stored
        schema = manifest.schema(Token(manifest.version, stored.cursor.serial))
        await around.announce(Listing(schema, obtaining.is_blank(manifest)))
        has_grown, self._has_grown = self._has_grown, False
        extent = around.extents.get(manifest.identity)
        if has_grown or not extent or not self.replica.is_level_with(extent):
            return await around.streams.extent(manifest.identity)
        return extent

    def _append(self, append: act.Append) -> act.Stored:
        spans = [
            tracer.start_span("apply events", trace_context(entry.trace), SpanKind.CONSUMER)
            for entry in append.entries
            if isinstance(entry.record, Batch)
        ]
        try:
            return self._folder.append(append)
        finally:
            for span in spans:
                span.end()

    def _read_soon(self) -> None:
        """Reads the tail before a scan has to, while the next records are fetched."""

        async def read() -> None:
            try:
                while self._is_unread:
                    self._is_unread, start_s = False, time.monotonic()
                    state = await asyncio.to_thread(self._around.folder.state, self._name)
                    self._has_damage |= bool(state.damage)
                    # Under a flood, fewer and larger reads leave the GIL to the senders' records.
                    await asyncio.sleep(min(READ_REST * (time.monotonic() - start_s), MOST_REST_S))
            except (MutoscopeError, OSError):
                pass  # the next inspection meets the same
            finally:
                self._is_reading = False

        self._is_unread = True
        if not self._is_reading:
            self._is_reading = True
            self._spawn(read())

    async def _fold(self) -> None:
        folder, failure = self._folder, None
        try:
            if folder.manifest and (stored := folder.stored):
                await self.compactor.fold(folder.manifest, stored.tail_bytes)
        except Exception as error:
            failure = error
        self._has_damage |= isinstance(failure, Damaged)
        self._do(self.replica.folded(failure, time.monotonic()))

    async def _salvage(self, since: int) -> None:
        """Damaged files of our own have nothing to give."""
        assert self._folder.manifest
        identity, shard = self._folder.manifest.identity, self._around.settings.shard
        records = self._folder.salvage(self._folder.path / obtaining.COPY, since)
        try:
            with suppress(Damaged):
                while record := await asyncio.to_thread(next, records, None):
                    async with asyncio.timeout(SALVAGE_S):
                        await self._around.commits.commit(self._name, identity, record, shard[0])
        except TimeoutError:
            raise Behind("No replica took the events that only this one has.") from None

    async def _publish(self, record: Record) -> None:
        assert self._folder.manifest
        await self._around.streams.publish(self._name, self._folder.manifest.identity, record)
