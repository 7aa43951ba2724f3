"""One replica of one shard: it answers readers, and runs a Follower for each table."""

import asyncio
import fcntl
import logging
import os
import re
import time
from contextlib import suppress

from nats.errors import Error as NatsError

from mutoscope.bus.connection import open_connection
from mutoscope.bus.link import Link
from mutoscope.bus.settings import Settings
from mutoscope.errors import Behind, MutoscopeError
from mutoscope.live.stores import DISCOVERY_S
from mutoscope.protocol import subjects
from mutoscope.protocol.limits import MAX_SCAN_VALUES
from mutoscope.protocol.sequences import Join, Read, Scan, Tables, shard_name
from mutoscope.protocol.status import ServiceStatus, StoreStatus
from mutoscope.protocol.stream import CheckpointRequest, Done, Growth, Probe, Stage, StoreReport
from mutoscope.replication.membership import REPORT_EVERY_S
from mutoscope.sequences.checkpoint import Checkpoint
from mutoscope.sequences.history import Arrays
from mutoscope.sequences.manifest import (
    check_shard,
    names_with_dropped,
    read_manifest,
    table_folder,
)
from mutoscope.sequences.remote.server import BulkService
from mutoscope.sequences.remote.transfer import FileServer, RemoteFiles
from mutoscope.sequences.scan.reader import FolderReader
from mutoscope_store.follower import Follower, StoreContext
from mutoscope_store.warm_up import warm_up

log = logging.getLogger(__name__)
STEP_WAIT_S, QUICK_S = 1.0, 0.005


class Replicator:
    """Keeps the folder up to date: finds its tables, reports on them, and shares their files.

    Of several stores on one folder, one writes to it. The others wait for its lock.
    """

    def __init__(self, link: Link, settings: Settings, folder: FolderReader) -> None:
        self._link, self._folder = link, folder
        self._context = StoreContext(link, settings, folder)
        self._file_server = FileServer(link)
        self._followers: dict[str, Follower] = {}
        self._warm: set[str] = set()
        self._lock = os.open(folder.path, os.O_RDONLY)
        self._is_writer = False
        self._looking = asyncio.Lock()
        self._looked_s = 0.0

    async def start(self) -> None:
        """Returns once it has caught up, so that no reader finds it while it is behind or cold."""
        link, everywhere = self._link, subjects.EVERYWHERE
        await link.open()
        await self._file_server.open()
        await self._context.commits.open()
        await link.serve(subjects.STORE_REPORT, everywhere, self._on_report)
        await link.serve(subjects.GROWN, everywhere, self._on_growth)
        await link.serve(subjects.READY, everywhere, self._on_probe)
        await link.serve(subjects.ALIVE, link.address, lambda _: True)
        await link.serve(subjects.CHECKPOINT, link.address, self._on_checkpoint)
        await link.serve(subjects.STAGE, link.address, self._on_stage)
        await link.tell(subjects.LOOK, everywhere, None)
        await asyncio.sleep(DISCOVERY_S)
        await link.serve(subjects.LOOK, everywhere, self._on_look)
        link.spawn(self._keep_reporting())
        await self._look()
        link.spawn(self._keep_looking())
        await asyncio.gather(*(follower.catch_up() for follower in self._followers.values()))
        await self._report()
        await self._warm_up()
        link.spawn(self._keep_warm())

    async def stop(self) -> None:
        await self._link.close()
        for follower in self._followers.values():
            follower.flusher.close()
        os.close(self._lock)

    def status(self) -> StoreStatus:
        replicas = {name: follower.replica for name, follower in self._followers.items()}
        troubles = {name: replica.trouble for name, replica in replicas.items() if replica.trouble}
        behind = sum(replica.behind for replica in replicas.values())
        return StoreStatus(*self._context.settings.shard, behind, troubles)

    def check_fit(self, table: str) -> None:
        """Called from many threads. Raises Behind if another replica should answer."""
        if (follower := self._followers.get(table)) and (cause := follower.replica.unfit):
            raise Behind(cause)

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(REPORT_EVERY_S)
            try:
                await self._look()
            except Exception:
                log.exception("The store failed to look for new tables.")
            self._folder.tidy()
            self._file_server.tidy()

    async def _warm_up(self) -> None:
        """A store that has a replica may get its readers at any moment."""
        me, context = self._link.address, self._context
        for name in self._followers.keys() - self._warm:
            if any(context.membership.replicas(me, context.settings.shard, name, time.monotonic())):
                with suppress(MutoscopeError, OSError):  # its readers will hear of that
                    if await asyncio.to_thread(warm_up, self._folder, name):
                        self._warm.add(name)

    async def _keep_warm(self) -> None:
        while True:
            await asyncio.sleep(REPORT_EVERY_S)
            await self._warm_up()

    async def _keep_reporting(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._context.has_news.wait(), REPORT_EVERY_S)
            self._context.has_news.clear()
            await self._report()

    async def _report(self) -> None:
        if self._is_writer:
            tables = {name: each.replica.status for name, each in self._followers.items()}
            report = StoreReport(self._link.address, *self._context.settings.shard, tables)
            await self._link.tell(subjects.STORE_REPORT, subjects.EVERYWHERE, report)

    async def _look(self) -> None:
        """Callers that come while one look is under way share the next."""
        asked_s, context = time.monotonic(), self._context
        async with self._looking:
            if self._looked_s > asked_s or not self._take_folder():
                return
            began_s = time.monotonic()
            with suppress(NatsError):
                await context.survey()
            for name in {
                *names_with_dropped(self._folder.path),
                *context.listings,
            } - self._followers.keys():
                with suppress(MutoscopeError):  # a folder whose name is no table's
                    self._followers[name] = Follower(name, context)
            self._is_writer = True
            with suppress(TimeoutError):
                async with asyncio.timeout(STEP_WAIT_S):
                    await asyncio.gather(*(each.next_round() for each in self._followers.values()))
            self._looked_s = began_s

    def _take_folder(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    async def _on_look(self, _: None) -> bool:
        await self._report()
        await self._look()
        await self._report()
        if not self._is_writer:
            await asyncio.sleep(STEP_WAIT_S)  # the writer's answer should be the first
        return True

    def _on_report(self, report: StoreReport) -> None:
        self._context.membership.hear(report, time.monotonic())

    def _on_growth(self, growth: Growth) -> None:
        if follower := self._followers.get(growth.table):
            follower.grown(growth)

    def _on_probe(self, probe: Probe) -> None:
        if follower := self._followers.get(probe.table):
            follower.probe(probe.receipt)

    async def _on_checkpoint(self, request: CheckpointRequest) -> Done:
        def checkpoint() -> Checkpoint:
            return Checkpoint.of(table_folder(self._folder.path, request.table), request.whole)

        try:
            return Done(self._file_server.share(await asyncio.to_thread(checkpoint)))
        except (MutoscopeError, OSError) as error:
            return Done(error=str(error))

    async def _on_stage(self, stage: Stage) -> Done:
        try:
            if not re.fullmatch(r"staged-\d+-[0-9a-f]+", stage.name):
                raise MutoscopeError(f"{stage.name!r} is no name for staged files.")
            folder = table_folder(self._folder.path, stage.table) / stage.name
            await asyncio.to_thread(RemoteFiles(self._link, stage.file_set).copy_to, folder)
        except (MutoscopeError, OSError) as error:
            return Done(error=str(error))
        return Done()


class StoreService(BulkService):
    name = "store"

    def __init__(self, link: Link, settings: Settings) -> None:
        super().__init__(link, settings)
        if settings.store is None:
            raise MutoscopeError("The store needs its folder: pass --store DIR.")
        self._folder = FolderReader(settings.store, MAX_SCAN_VALUES, settings.shard)
        self._replicator: Replicator | None = None
        self._in_memory: set[str] = set()  # the tables whose last small scan was quick

    @property
    def found_as(self) -> list[str]:
        return [shard_name(*self.settings.shard), self.name]

    async def start(self) -> None:
        (path := self._folder.path).mkdir(parents=True, exist_ok=True)
        for name in names_with_dropped(path):
            try:
                manifest = read_manifest(path / name)
            except MutoscopeError:
                continue  # its readers will hear of that
            if manifest:
                check_shard(manifest, self.settings.shard)
        # A connection of its own: readers cannot answer on it, and files hold no read up.
        address = f"{self.link.address}-replicator"
        nats = await open_connection(self.settings.nats_url, address, subjects.SERVICE_INBOX)
        self._replicator = Replicator(Link(nats, address), self.settings, self._folder)
        await self._replicator.start()
        await super().start()

    async def stop(self) -> None:
        await super().stop()
        if self._replicator:
            await self._replicator.stop()

    def status(self) -> ServiceStatus:
        status = super().status()
        status.store = self._replicator.status() if self._replicator else None
        return status

    def is_quick(self, request: Read | Join) -> bool:
        return isinstance(request, Scan) and request.table in self._in_memory and request.is_small

    def respond(self, request: Read | Join) -> Arrays:
        if isinstance(request, Join):
            raise MutoscopeError("A join goes to a connector.")
        if self._replicator and not isinstance(request, Tables):
            self._replicator.check_fit(request.table)
        start_s = time.monotonic()
        arrays = self._folder.answer(request)
        if isinstance(request, Scan) and request.is_small:
            # Reads that wait for the disk or the compiler must not do so on the event loop, where
            # they would queue up and make the store seem frozen.
            if time.monotonic() - start_s > QUICK_S:
                self._in_memory.discard(request.table)
            elif request.table not in self._in_memory and arrays["offsets"][-1]:
                self._in_memory.add(request.table)
        return arrays
