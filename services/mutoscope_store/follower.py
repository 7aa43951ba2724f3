"""Does for one table what its Replica decides, and tells the Replica how each step went."""

import asyncio
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from nats.errors import Error as NatsError
from opentelemetry.trace import SpanKind

from mutoscope.bus.link import Link
from mutoscope.bus.settings import Settings
from mutoscope.bus.tracing import trace_context, tracer
from mutoscope.errors import Behind, Damaged, MutoscopeError
from mutoscope.live.jetstream import Catalog, Streams
from mutoscope.live.publisher import Commits
from mutoscope.protocol import subjects
from mutoscope.protocol.stream import (
    Batch,
    Command,
    Extent,
    Growth,
    Listing,
    ReceiptId,
    Record,
    Salvaged,
    Synced,
    Tombstones,
)
from mutoscope.protocol.tokens import Token
from mutoscope.replication import actions as act
from mutoscope.replication.actions import Action, Append, Stored
from mutoscope.replication.membership import Membership
from mutoscope.replication.replica import RETRY_S, Maintenance, Replica
from mutoscope.sequences.files import Stamp, read_envelope, stamp_of
from mutoscope.sequences.log.format import LAST_COMMAND
from mutoscope.sequences.log.writer import LogWriter
from mutoscope.sequences.manifest import (
    MANIFEST,
    Manifest,
    check_shard,
    is_blank,
    needs_trim,
    read_manifest,
    table_folder,
)
from mutoscope.sequences.salvage import are_surplus, lacking_in
from mutoscope.sequences.scan.reader import FolderReader
from mutoscope.sequences.scan.snapshot import TableCache
from mutoscope.sequences.tombstones import TOMBSTONES, read_tombstones
from mutoscope.sequences.values import NOTHING, among, ints_of
from mutoscope_store import bootstrap
from mutoscope_store.flusher import Flusher

log = logging.getLogger(__name__)
CATCH_UP_EVERY_S, SALVAGE_S = 0.05, 30.0
READ_REST, MOST_REST_S = 6, 0.2
HASHES_A_RECORD = 10_000


class StoreContext:
    """What a store's followers share: the bus, the folder, and the last survey of the bus."""

    def __init__(self, link: Link, settings: Settings, folder: FolderReader) -> None:
        self.link, self.settings, self.folder = link, settings, folder
        self.streams, self.catalog, self.membership = (
            Streams(link),
            Catalog(link.nats),
            Membership(),
        )
        self.commits = Commits(link)
        self.extents: dict[str, Extent] = {}
        self.listings: dict[str, Listing] = {}
        self.has_news = asyncio.Event()
        self._revision = -1

    async def survey(self) -> None:
        self.extents, revision = await self.streams.survey()
        if revision != self._revision:
            self.listings, self._revision = await self.catalog.all(), revision

    async def announce(self, listing: Listing) -> None:
        """Lists the table's columns, and drops its forerunners' streams."""
        schema = listing.schema
        if listing.supersedes(self.listings.get(schema.table)):
            self.listings[schema.table] = await self.catalog.announce(listing)
        for old in list(self.extents.values()):
            if old.table == schema.table and old.identity < schema.identity:
                await self.streams.delete(old)


class TableFolder:
    """One table's folder, as its replica sees and changes it. Its calls block."""

    def __init__(self, path: Path, shard: tuple[int, int]) -> None:
        self.path, self._shard = path, shard
        self.manifest: Manifest | None = None
        self._writer: LogWriter | None = None
        self._stamps: list[Stamp] = []
        self._changes: frozenset[int] = frozenset()
        self._forgotten = 0

    @property
    def is_known(self) -> bool:
        """Whether `stored` is true still, as no other writer has been at the folder."""
        return self._stamps == self._stamp()

    @property
    def stored(self) -> Stored | None:
        manifest, writer = self.manifest, self._writer
        if not (manifest and writer):
            return None
        return Stored(
            writer.cursor,
            manifest.version,
            self._changes,
            manifest.flushed,
            max(writer.last_command, manifest.last_command),
            self._forgotten,
            *writer.size(manifest),
            unstaged=next((n for n in writer.unstaged if n > manifest.flushed), None),
            damaged_to=writer.damaged_to,
            needs_trim=needs_trim(manifest),
            dropped=manifest.dropped,
        )

    def inspect(self) -> Stored | None:
        stamps, self._stamps = self._stamp(), []
        self.manifest = manifest = read_manifest(self.path)
        if manifest:
            check_shard(manifest, self._shard)
            if not self._writer or self._writer.live.name != manifest.live:
                self._writer = LogWriter(self.path, partial(are_surplus, TableCache(self.path)))
            self._forgotten = len(read_tombstones(self.path).forgotten) // 8
            self._changes = _changes_of(manifest)
        self._stamps = stamps
        return self.stored

    def distrust(self) -> None:
        """The next inspection reads the log again."""
        self._writer, self._stamps = None, []

    def append(self, append: Append) -> Stored:
        assert self._writer
        try:
            self._writer.append(append.entries, append.cursor)
        except BaseException:
            self.distrust()
            raise
        stored = self.stored if self.is_known else self.inspect()
        assert stored
        return stored

    def truncate(self) -> None:
        assert self._writer
        self._writer.cut()

    def version_command(self) -> Command | None:
        assert self.manifest
        return read_envelope(self.path / self.manifest.live / LAST_COMMAND, Command)

    def salvage(self, copy: Path, since: int) -> Iterator[Record]:
        """Event ids go first, so that a sender who tries again meanwhile doubles nothing.

        The latest also go with each batch, as the bus may lose the records before it.
        """
        assert self._writer
        forgotten = ints_of(read_tombstones(self.path).forgotten)
        forgotten = forgotten[~among(forgotten, ints_of(read_tombstones(copy).forgotten))]
        for start in range(0, len(forgotten), HASHES_A_RECORD):
            yield Tombstones(forgotten[start : start + HASHES_A_RECORD].tobytes())
        theirs, ours = TableCache(copy).state(), TableCache(self.path).state()
        assert theirs and ours
        latest = None
        for batch in lacking_in(theirs, ours, since):
            if latest is None:
                hashes = np.concatenate([NOTHING, *self._writer.seen()])
                older, latest = hashes[:-HASHES_A_RECORD], hashes[-HASHES_A_RECORD:].tobytes()
                for start in range(0, len(older), HASHES_A_RECORD):
                    yield Salvaged(seen=older[start : start + HASHES_A_RECORD].tobytes())
            yield Salvaged(batch, latest)

    def _stamp(self) -> list[Stamp]:
        return [stamp_of(f"{self.path}/{name}") for name in (MANIFEST, TOMBSTONES)]


def _changes_of(manifest: Manifest) -> frozenset[int]:
    """A trim that repeats the retention before it will come again by itself."""
    found, retention = set(), None
    for version in manifest.versions:
        if version.retention is None or version.retention != retention:
            found.add(version.made_us)
        retention = version.retention or retention
    return frozenset(found)


class Follower:
    def __init__(self, name: str, context: StoreContext) -> None:
        settings = context.settings
        self._name, self._context, self._spawn = name, context, context.link.spawn
        self._folder = TableFolder(table_folder(context.folder.path, name), settings.shard)
        maintenance = Maintenance(
            name,
            context.membership,
            settings.flush_events,
            settings.backlog_bytes,
            time.monotonic(),
        )
        self.replica = Replica(
            name, context.link.address, settings.shard, context.membership, maintenance
        )
        self.flusher = Flusher(self._folder.path)
        self._has_moved = asyncio.Event()
        self._is_unread = self._is_reading = self._has_damage = False
        self._logged: str | None = None

    def grown(self, growth: Growth) -> None:
        self._do(self.replica.grown(growth))

    def probe(self, receipt: ReceiptId) -> None:
        self._do(self.replica.probe(receipt))

    async def next_round(self) -> None:
        """Returns after one that began after this call."""
        rounds = self.replica.rounds + self.replica.is_busy
        self._do(self.replica.wake())
        while self.replica.rounds <= rounds:
            self._has_moved.clear()
            await self._has_moved.wait()

    async def catch_up(self) -> None:
        """Until it is level with its replicas, or stuck. A copy or a flush takes several rounds."""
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
            self._context.has_news.set()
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
        replica, context, folder, now = self.replica, self._context, self._folder, time.monotonic
        match step:
            case act.Inspect():
                stored, listing = await self._inspect(), context.listings.get(self._name)
                return replica.inspected(stored, listing.schema.identity if listing else "", now())
            case act.Look(known):
                return replica.looked(await self._look(known), now())
            case act.Fetch(extent, first, last):
                return replica.fetched(step, await context.streams.read(extent, first, last), now())
            case act.Append():
                stored = await asyncio.to_thread(self._append, step)
                self._read_soon()
                return replica.appended(step.entries, stored, now())
            case act.Copy(address):
                log.info("Copying %s from %s. %s", self._name, address, replica.unfit)
                copied = await bootstrap.from_replica(context.link, address, folder.path)
                copy = await asyncio.to_thread(TableFolder(copied, context.settings.shard).inspect)
                assert copy
                return replica.copied(copy, now())
            case act.Salvage(since):
                await self._salvage(since)
                return replica.salvaged(now())
            case act.Adopt():
                await bootstrap.adopt_copy(folder.path)
            case act.CopyTombstones(address):
                await bootstrap.tombstones_from(context.link, address, folder.path)
            case act.Install():
                listing = context.listings[self._name]
                stream = context.extents.get(listing.schema.identity)
                await bootstrap.from_writer(folder.path, listing, stream, context.settings.shard)
            case act.Truncate():
                await asyncio.to_thread(folder.truncate)
            case act.Renew(old, base):
                assert folder.manifest
                if old:
                    log.warning("The stream of %s has lost records, and is made anew.", self._name)
                    await context.streams.delete(old)
                await context.streams.create(self._name, folder.manifest.identity, base)
        return replica.done(now())

    async def _aside(self, action: Action) -> None:
        context, manifest = self._context, self._folder.manifest
        match action:
            case act.Acknowledge(receipts, trouble):
                for address in {receipt.address for receipt in receipts}:
                    numbers = [each.number for each in receipts if each.address == address]
                    synced = Synced(*context.settings.shard, numbers, trouble)
                    await context.link.tell(subjects.SYNCED, address, synced)
            case act.Flush():
                await self._flush()
            case act.Purge(extent, before):
                with suppress(NatsError):
                    await context.streams.purge(extent, before)
            case act.RepeatCommand() if manifest and (command := self._folder.version_command()):
                with suppress(NatsError):
                    await self._publish(command)
            case act.Trim() if manifest:
                # If a writer makes a version meanwhile, this one has no effect, and comes again.
                change = manifest.trim(manifest.retention, self.replica.status.applied)
                with suppress(NatsError, TimeoutError):
                    async with asyncio.timeout(RETRY_S), context.catalog.lock(self._name):
                        await self._publish(Command(msgspec.msgpack.encode(change)))

    async def _inspect(self) -> act.Stored | None:
        if (copy := self._folder.path / bootstrap.COPY).exists():  # it was not adopted
            await asyncio.to_thread(shutil.rmtree, copy)
        if self._has_damage:
            self._has_damage = False
            self._folder.distrust()
        if self._folder.is_known:
            return self._folder.stored
        self._read_soon()
        return await asyncio.to_thread(self._folder.inspect)

    async def _look(self, known: Extent | None) -> Extent | None:
        """An idle table needs no more than the store's last look at all the streams."""
        context, manifest, stored = self._context, self._folder.manifest, self._folder.stored
        assert manifest and stored
        schema = manifest.schema(Token(manifest.version, stored.cursor.serial))
        await context.announce(Listing(schema, is_blank(manifest)))
        surveyed = context.extents.get(manifest.identity)
        if known and surveyed and known.end == surveyed.end:
            return surveyed
        return await context.streams.extent(manifest.identity)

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
        """Reads the log before a scan has to, while the next records are fetched."""

        async def read() -> None:
            try:
                while self._is_unread:
                    self._is_unread, start_s = False, time.monotonic()
                    state = await asyncio.to_thread(self._context.folder.state, self._name)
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

    async def _flush(self) -> None:
        folder, failure = self._folder, None
        try:
            if folder.manifest and (stored := folder.stored):
                await self.flusher.flush(folder.manifest, stored.log_bytes)
        except Exception as error:
            failure = error
        self._has_damage |= isinstance(failure, Damaged)
        self._do(self.replica.flushed(failure, time.monotonic()))

    async def _salvage(self, since: int) -> None:
        """Damaged files of our own have nothing to give."""
        assert self._folder.manifest
        identity, shard = self._folder.manifest.identity, self._context.settings.shard
        records = self._folder.salvage(self._folder.path / bootstrap.COPY, since)
        try:
            with suppress(Damaged):
                while record := await asyncio.to_thread(next, records, None):
                    async with asyncio.timeout(SALVAGE_S):
                        await self._context.commits.commit(self._name, identity, record, shard[0])
        except TimeoutError:
            raise Behind("No replica took the events that only this one has.") from None

    async def _publish(self, record: Record) -> None:
        assert self._folder.manifest
        await self._context.streams.publish(self._name, self._folder.manifest.identity, record)
