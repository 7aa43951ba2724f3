"""Changes a served table. Stores first copy the files, and one record in the stream commits them.

Every shard reads that record, so a change comes to all of them or to none.
"""

import asyncio
import secrets
import tempfile
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from nats.errors import Error as NatsError

from mutoscope.bus.connection import check_role, open_connection
from mutoscope.bus.link import Link
from mutoscope.bus.loop_thread import LoopThread
from mutoscope.errors import MutoscopeError
from mutoscope.live.commits import Commits
from mutoscope.live.directory import Directory
from mutoscope.live.stores import Stores, have_stores_look
from mutoscope.live.streams import Streams
from mutoscope.protocol import subjects
from mutoscope.protocol.ids import check_table
from mutoscope.protocol.stream import Extent, Listing, Note, Order, Padding, Record, Stage, Standing
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.layout import manifest as manifests
from mutoscope.sequences.layout import notes
from mutoscope.sequences.layout.barred import listed
from mutoscope.sequences.layout.manifest import Change, Manifest
from mutoscope.sequences.layout.sealed import unseal
from mutoscope.sequences.remote.shelves import Borrowed, Shelves, ask_store
from mutoscope.sequences.writing.build import Progress
from mutoscope.sequences.writing.copying import Files, Snapshot
from mutoscope.sequences.writing.target import Turn, check_won

T = TypeVar("T")

# The server deletes a stream's file only once all its records are purged, and fills one to 8 MiB.
PADDING, PADDINGS = Padding(bytes(500_000)), 18


class BusTarget:
    def __init__(self, url: str, progress: Progress) -> None:
        self.progress = progress
        self._loop, self._exits = LoopThread(), AsyncExitStack()
        try:
            self.run(self._open(url))
        except BaseException:
            self.close()
            raise

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return self._loop.run(work)
        except NatsError as error:
            raise MutoscopeError(f"Changing a served table needs JetStream: {error}.") from error

    def close(self) -> None:
        self._loop.run(self._exits.aclose())
        self._loop.close()

    @contextmanager
    def turn(self, table: str, replaces: bool = False) -> Iterator[Turn]:
        with self._held(table) as hold, tempfile.TemporaryDirectory(prefix="mutoscope-") as scratch:
            yield _BusTurn(self, table, replaces, hold, Path(scratch))

    def tables(self) -> list[str]:
        return self.run(self.stores.tables())

    def manifests(self, table: str) -> list[Manifest]:
        if table not in self.tables():
            raise self.no_table(table)
        stores = self.run(self.stores.until(table, lambda each: bool(each.identity)))
        return self.describe(table, stores)[0]

    def note(self, table: str, note: Note) -> Note:
        extent = self.run(self.extent(table))
        if note != Note():
            extent = self.run(self.commit(extent, note))
        stores = self.run(self.stores.until(table, lambda each: _has_read(each, extent)))
        return self.describe(table, stores[:1])[1]

    @contextmanager
    def snapshots(self, table: str) -> Iterator[list[Files]]:
        with self._held(table):
            if table not in self.tables():
                raise self.no_table(table)
            stores = self.run(self.settled(self.run(self.extent(table))))
            shelves = [self.run(Borrowed.of(self.link, each, table, whole=True)) for each in stores]
        try:
            yield list(shelves)
        finally:
            for shelf in shelves:
                self.run(shelf.give_back())

    def no_table(self, table: str) -> Exception:
        known = ", ".join(listed(self.tables())) or "none"
        return MutoscopeError(f"There is no table {table!r}. The store has: {known}.")

    async def extent(self, table: str) -> Extent:
        if not (identity := await self.stores.identity(check_table(table))):
            raise await asyncio.to_thread(self.no_table, table)
        await self.stores.attend(table, self._commits.level(table))
        if (extent := await self.streams.extent(identity)) is None:
            raise NatsError(f"{table} has no stream")
        return extent

    async def commit(self, extent: Extent, record: Record) -> Extent:
        """Returns the stream as it is once a store of every shard has synced the record."""
        table = extent.table
        await self.stores.attend(table, self._commits.commit(table, extent.identity, record))
        return await self.extent(table)

    async def settled(self, extent: Extent) -> list[str]:
        """Once the stores have read to its end, and have carried out what they read."""
        return await self.stores.until(
            extent.table, lambda s: _has_read(s, extent) and s.is_settled
        )

    def describe(self, table: str, stores: list[str]) -> tuple[list[Manifest], Note]:
        found, noted = [], []
        for address in stores:
            shelf = self.run(Borrowed.of(self.link, address, table, whole=False))
            found.append(unseal(b"".join(shelf.pieces(manifests.NAME)), Manifest, address))
            noted.append(unseal(b"".join(shelf.pieces(notes.NAME)), Note, address))
            self.run(shelf.give_back())
        return found, notes.merged(*noted)

    async def stage(self, table: str, name: str, snapshots: list[Snapshot]) -> None:
        """One replica of each shard must get its files. The others then copy from that one."""

        async def on_shard(shard: int, addresses: list[str]) -> None:
            stage = Stage(table, name, self._shelves.lend(snapshots[shard]))
            asks = (ask_store(self.link, subjects.STAGE, each, stage) for each in addresses)
            results = await asyncio.gather(*asks, return_exceptions=True)
            if all(isinstance(result, BaseException) for result in results):
                raise MutoscopeError(f"Nothing was changed. Shard {shard} failed: {results[0]}")

        if len(shards := await self.stores.all()) != len(snapshots):
            raise MutoscopeError("Nothing was changed, as the number of shards has.")
        addresses = [[report.address for report in replicas] for replicas in shards]
        await asyncio.gather(
            *(on_shard(n, each) for n, each in enumerate(addresses) if snapshots[n].files)
        )

    async def _open(self, url: str) -> None:
        address = f"writer-{secrets.token_hex(4)}"
        self.link = link = Link(
            await open_connection(url, address, subjects.SERVICE_INBOX), address
        )
        self._exits.push_async_callback(link.close)
        self.streams, self.directory = Streams(link), Directory(link.nats)
        self.stores, self._shelves = Stores(link), Shelves(link)
        self._commits = Commits(link)
        await link.open()
        await self._shelves.open()
        await self._commits.open()
        await check_role(link.nats, "change tables", "admin_nats_url")
        await self.stores.open()

    @contextmanager
    def _held(self, table: str) -> Iterator[asyncio.Task[None]]:
        self.progress("wait for another writer", None)
        exits = AsyncExitStack()
        try:
            yield self.run(exits.enter_async_context(self.directory.turn(check_table(table))))
        finally:
            self.run(exits.aclose())


class _BusTurn:
    def __init__(
        self, bus: BusTarget, table: str, replaces: bool, hold: asyncio.Task[None], scratch: Path
    ) -> None:
        self._bus, self._table, self._hold, self.scratch = bus, table, hold, scratch
        self.manifests: list[Manifest] = []
        self.notes, self.serial = Note(), 0
        bus.run(have_stores_look(bus.link))  # the last writer may have finished only just now
        self.shards = len(bus.run(bus.stores.all()))
        held, listing = bus.run(bus.stores.identity(table)), bus.run(bus.directory.get(table))
        self.exists = table in bus.tables()
        self.identity = max(held, listing.schema.identity if listing else "")
        if held and not replaces:
            self._catch_up(bus.run(bus.extent(table)))
        if not self.exists:  # of a tombstone, only the notes count
            self.manifests, self.serial = [], 0

    def commit(self, change: Change | None, compacts: bool = False) -> None:
        bus, extent = self._bus, self._extent
        if change and change.segments:
            snapshots = [Snapshot() for _ in change.segments]
            for snapshot, facts in zip(snapshots, change.segments, strict=True):
                if facts:
                    snapshot.add_segment(self.scratch, facts)
            self._stage(change.staged, snapshots)
        order = Order(msgspec.msgpack.encode(change) if change else None, compacts)
        bus.progress("wait for the stores", None)
        try:
            extent = bus.run(bus.commit(extent, order))
        except MutoscopeError as error:
            raise MutoscopeError(
                f"The change was sent, and not every shard has taken it. Once they are back, "
                f"`events stats` shows whether it took effect. {error}"
            ) from error
        try:
            self._catch_up(extent)
        except MutoscopeError as error:
            raise MutoscopeError(
                f"The change is committed, and not yet on every shard. {error}"
            ) from error
        if change:
            check_won(change, self.manifests[0])
        if compacts and self.notes.forgotten:
            bus.run(self._erase_stream())

    def replace(self, folders: list[Path]) -> None:
        bus, manifest = self._bus, manifests.read_manifest(folders[0])
        assert manifest
        # Under a serial so high that no order for the old table sweeps the new one away.
        name = manifests.staged_name(2**62, manifest.identity)
        self._stage(name, list(map(Snapshot.of, folders)))
        listing = Listing(manifest.schema(Token(manifest.version, manifest.folded)))
        if bus.run(bus.directory.announce(listing)) is not listing:
            raise MutoscopeError(f"Another writer made {self._table} first. Run this again.")
        bus.run(have_stores_look(bus.link))
        bus.run(bus.stores.until(self._table, lambda each: each.identity >= manifest.identity))

    def _stage(self, name: str, snapshots: list[Snapshot]) -> None:
        self._bus.progress("send to the stores", None)
        self._bus.run(self._bus.stage(self._table, name, snapshots))
        if self._hold.done():
            raise MutoscopeError(
                "Nothing was changed, as the bus was away too long. Run this again."
            )

    def _catch_up(self, extent: Extent) -> None:
        self._extent, stores = extent, self._bus.run(self._bus.settled(extent))
        self.manifests, self.notes = self._bus.describe(self._table, stores)
        self.serial = extent.last if extent.last > extent.base else self.manifests[0].folded
        if len({manifest.version for manifest in self.manifests}) > 1:
            raise MutoscopeError(f"The shards of {self._table} are at different versions.")

    async def _erase_stream(self) -> None:
        bus, extent = self._bus, self._extent
        for _ in range(PADDINGS):
            await bus.streams.publish(extent.table, extent.identity, PADDING)
        extent = await bus.commit(extent, Padding())
        await bus.stores.until(self._table, lambda each: each.durable >= extent.last)
        await bus.streams.purge(extent, extent.last)


def _has_read(standing: Standing, extent: Extent) -> bool:
    return standing.identity == extent.identity and standing.applied >= extent.last
