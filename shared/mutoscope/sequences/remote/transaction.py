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
from mutoscope.live.jetstream import Catalog, Streams
from mutoscope.live.publisher import Commits
from mutoscope.live.stores import Stores, refresh_stores
from mutoscope.protocol import subjects
from mutoscope.protocol.ids import check_table
from mutoscope.protocol.stream import (
    Command,
    Extent,
    Listing,
    Padding,
    Record,
    ReplicaStatus,
    Stage,
    Tombstones,
)
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.checkpoint import Checkpoint, Files
from mutoscope.sequences.manifest import MANIFEST, Change, Manifest, read_manifest, staged_name
from mutoscope.sequences.progress import Progress
from mutoscope.sequences.remote.transfer import FileServer, RemoteFiles, ask_store
from mutoscope.sequences.tombstones import TOMBSTONES, listed, union
from mutoscope.sequences.transaction import Transaction, check_won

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
    def transaction(self, table: str, replaces: bool = False) -> Iterator[Transaction]:
        with self._held(table) as hold, tempfile.TemporaryDirectory(prefix="mutoscope-") as scratch:
            yield _BusTransaction(self, table, replaces, hold, Path(scratch))

    def tables(self) -> list[str]:
        return self.run(self.stores.tables())

    def manifests(self, table: str) -> list[Manifest]:
        if table not in self.tables():
            raise self.no_table(table)
        stores = self.run(self.stores.until(table, lambda each: bool(each.identity)))
        return self.describe(table, stores)[0]

    def tombstones(self, table: str) -> Tombstones:
        return self.add_tombstones(table, Tombstones())

    def add_tombstones(self, table: str, added: Tombstones) -> Tombstones:
        extent = self.run(self.extent(table))
        if added != Tombstones():
            extent = self.run(self.commit(extent, added))
        stores = self.run(self.stores.until(table, lambda each: _has_read(each, extent)))
        return self.describe(table, stores[:1])[1]

    @contextmanager
    def checkpoints(self, table: str) -> Iterator[list[Files]]:
        with self._held(table):
            if table not in self.tables():
                raise self.no_table(table)
            stores = self.run(self.caught_up(self.run(self.extent(table))))
            file_sets = [
                self.run(RemoteFiles.of(self.link, each, table, whole=True)) for each in stores
            ]
        try:
            yield list(file_sets)
        finally:
            for file_set in file_sets:
                self.run(file_set.release())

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

    async def caught_up(self, extent: Extent) -> list[str]:
        """Once the stores have read to its end, and have carried out what they read."""
        return await self.stores.until(
            extent.table, lambda s: _has_read(s, extent) and s.has_run_commands
        )

    def describe(self, table: str, stores: list[str]) -> tuple[list[Manifest], Tombstones]:
        found, of_each = [], []
        for address in stores:
            file_set = self.run(RemoteFiles.of(self.link, address, table, whole=False))
            found.append(file_set.decode(MANIFEST, Manifest))
            of_each.append(file_set.decode(TOMBSTONES, Tombstones))
            self.run(file_set.release())
        return found, union(*of_each)

    async def stage(self, table: str, name: str, checkpoints: list[Checkpoint]) -> None:
        """One replica of each shard must get its files. The others then copy from that one."""

        async def on_shard(shard: int, addresses: list[str]) -> None:
            stage = Stage(table, name, self._file_server.share(checkpoints[shard]))
            asks = (ask_store(self.link, subjects.STAGE, each, stage) for each in addresses)
            results = await asyncio.gather(*asks, return_exceptions=True)
            if all(isinstance(result, BaseException) for result in results):
                raise MutoscopeError(f"Nothing was changed. Shard {shard} failed: {results[0]}")

        if len(shards := await self.stores.all()) != len(checkpoints):
            raise MutoscopeError("Nothing was changed, as the number of shards has.")
        addresses = [[report.address for report in replicas] for replicas in shards]
        await asyncio.gather(
            *(on_shard(n, each) for n, each in enumerate(addresses) if checkpoints[n].files)
        )

    async def _open(self, url: str) -> None:
        address = f"writer-{secrets.token_hex(4)}"
        self.link = link = Link(
            await open_connection(url, address, subjects.SERVICE_INBOX), address
        )
        self._exits.push_async_callback(link.close)
        self.streams, self.catalog = Streams(link), Catalog(link.nats)
        self.stores, self._file_server = Stores(link), FileServer(link)
        self._commits = Commits(link)
        await link.open()
        await self._file_server.open()
        await self._commits.open()
        await check_role(link.nats, "change tables", "admin_nats_url")
        await self.stores.open()

    @contextmanager
    def _held(self, table: str) -> Iterator[asyncio.Task[None]]:
        self.progress("wait for another writer", None)
        exits = AsyncExitStack()
        try:
            yield self.run(exits.enter_async_context(self.catalog.lock(check_table(table))))
        finally:
            self.run(exits.aclose())


class _BusTransaction:
    def __init__(
        self, bus: BusTarget, table: str, replaces: bool, hold: asyncio.Task[None], scratch: Path
    ) -> None:
        self._bus, self._table, self._hold, self.scratch = bus, table, hold, scratch
        self.manifests: list[Manifest] = []
        self.tombstones, self.serial = Tombstones(), 0
        bus.run(refresh_stores(bus.link))  # the last writer may have finished only just now
        self.shards = len(bus.run(bus.stores.all()))
        held, listing = bus.run(bus.stores.identity(table)), bus.run(bus.catalog.get(table))
        self.exists = table in bus.tables()
        self.identity = max(held, listing.schema.identity if listing else "")
        if held and not replaces:
            self._catch_up(bus.run(bus.extent(table)))
        if not self.exists:  # of a dropped table, only the tombstones count
            self.manifests, self.serial = [], 0

    def commit(self, change: Change | None, compacts: bool = False) -> None:
        bus, extent = self._bus, self._extent
        if change and change.segments:
            checkpoints = [Checkpoint() for _ in change.segments]
            for checkpoint, meta in zip(checkpoints, change.segments, strict=True):
                if meta:
                    checkpoint.add_segment(self.scratch, meta)
            self._stage(change.staged, checkpoints)
        command = Command(msgspec.msgpack.encode(change) if change else None, compacts)
        bus.progress("wait for the stores", None)
        try:
            extent = bus.run(bus.commit(extent, command))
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
        if compacts and self.tombstones.forgotten:
            bus.run(self._erase_stream())

    def replace(self, folders: list[Path]) -> None:
        bus, manifest = self._bus, read_manifest(folders[0])
        assert manifest
        # Under a serial so high that no command for the old table sweeps the new one away.
        name = staged_name(2**62, manifest.identity)
        self._stage(name, list(map(Checkpoint.of, folders)))
        listing = Listing(manifest.schema(Token(manifest.version, manifest.flushed)))
        if bus.run(bus.catalog.announce(listing)) is not listing:
            raise MutoscopeError(f"Another writer made {self._table} first. Run this again.")
        bus.run(refresh_stores(bus.link))
        bus.run(bus.stores.until(self._table, lambda each: each.identity >= manifest.identity))

    def _stage(self, name: str, checkpoints: list[Checkpoint]) -> None:
        self._bus.progress("send to the stores", None)
        self._bus.run(self._bus.stage(self._table, name, checkpoints))
        if self._hold.done():
            raise MutoscopeError(
                "Nothing was changed, as the bus was away too long. Run this again."
            )

    def _catch_up(self, extent: Extent) -> None:
        self._extent, stores = extent, self._bus.run(self._bus.caught_up(extent))
        self.manifests, self.tombstones = self._bus.describe(self._table, stores)
        self.serial = extent.last if extent.last > extent.base else self.manifests[0].flushed
        if len({manifest.version for manifest in self.manifests}) > 1:
            raise MutoscopeError(f"The shards of {self._table} are at different versions.")

    async def _erase_stream(self) -> None:
        bus, extent = self._bus, self._extent
        for _ in range(PADDINGS):
            await bus.streams.publish(extent.table, extent.identity, PADDING)
        extent = await bus.commit(extent, Padding())
        await bus.stores.until(self._table, lambda each: each.durable >= extent.last)
        await bus.streams.purge(extent, extent.last)


def _has_read(status: ReplicaStatus, extent: Extent) -> bool:
    return status.identity == extent.identity and status.applied >= extent.last
