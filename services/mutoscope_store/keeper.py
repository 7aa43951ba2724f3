"""Keeps a store's folder up to date: finds its tables, reports on them, and lends their files."""

import asyncio
import fcntl
import logging
import os
import re
import time
from contextlib import suppress

from nats.errors import Error as NatsError

from mutoscope.bus.link import Link
from mutoscope.bus.settings import Settings
from mutoscope.errors import Behind, MutoscopeError
from mutoscope.live.stores import ROLL_CALL_S
from mutoscope.protocol import subjects
from mutoscope.protocol.public import StoreStatus
from mutoscope.protocol.stream import Borrow, Done, Growth, Probe, Stage, StoreReport
from mutoscope.replication.roster import REPORT_EVERY_S
from mutoscope.sequences.layout.manifest import names_with_tombstones, table_folder
from mutoscope.sequences.reading.folder import Folder
from mutoscope.sequences.remote.shelves import Borrowed, Shelves
from mutoscope.sequences.writing.copying import Snapshot
from mutoscope_store.follower import Follower
from mutoscope_store.surroundings import Surroundings

log = logging.getLogger(__name__)

STEP_WAIT_S = 1.0


class Keeper:
    """Of several stores on one folder, one writes to it. The others wait for its lock."""

    def __init__(self, link: Link, settings: Settings, folder: Folder) -> None:
        self._link, self._folder = link, folder
        self._around = Surroundings(link, settings, folder)
        self._shelves = Shelves(link)
        self._followers: dict[str, Follower] = {}
        self._lock = os.open(folder.path, os.O_RDONLY)
        self._is_writer = False
        self._looking = asyncio.Lock()
        self._looked_s = 0.0

    async def start(self) -> None:
        """Returns once it has caught up, so that no reader finds it while it is behind."""
        link, everywhere = self._link, subjects.EVERYWHERE

        async def on_alive(_: None) -> bool:
            return True

        await link.open()
        await self._shelves.open()
        await self._around.commits.open()
        await link.serve(subjects.STANDING, everywhere, self._on_report)
        await link.serve(subjects.GROWN, everywhere, self._on_growth)
        await link.serve(subjects.READY, everywhere, self._on_probe)
        await link.serve(subjects.ALIVE, link.address, on_alive)
        await link.serve(subjects.BORROW, link.address, self._on_borrow)
        await link.serve(subjects.STAGE, link.address, self._on_stage)
        await link.tell(subjects.LOOK, everywhere, None)
        await asyncio.sleep(ROLL_CALL_S)
        await link.serve(subjects.LOOK, everywhere, self._on_look)
        link.spawn(self._keep_reporting())
        await self._look()
        link.spawn(self._keep_looking())
        await asyncio.gather(*(follower.catch_up() for follower in self._followers.values()))
        await self._report()

    async def stop(self) -> None:
        await self._link.close()
        for follower in self._followers.values():
            follower.compactor.close()
        os.close(self._lock)

    def status(self) -> StoreStatus:
        replicas = {name: follower.replica for name, follower in self._followers.items()}
        troubles = {name: replica.trouble for name, replica in replicas.items() if replica.trouble}
        behind = sum(replica.behind for replica in replicas.values())
        return StoreStatus(*self._around.settings.shard, behind, troubles)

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
            self._shelves.tidy()

    async def _keep_reporting(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._around.has_news.wait(), REPORT_EVERY_S)
            self._around.has_news.clear()
            await self._report()

    async def _report(self) -> None:
        if self._is_writer:
            tables = {name: each.replica.standing for name, each in self._followers.items()}
            report = StoreReport(self._link.address, *self._around.settings.shard, tables)
            await self._link.tell(subjects.STANDING, subjects.EVERYWHERE, report)

    async def _look(self) -> None:
        """Callers that come while one look is under way share the next."""
        asked_s, around = time.monotonic(), self._around
        async with self._looking:
            if self._looked_s > asked_s or not self._take_folder():
                return
            began_s = time.monotonic()
            with suppress(NatsError):
                await around.survey()
            for name in {
                *names_with_tombstones(self._folder.path),
                *around.listings,
            } - self._followers.keys():
                with suppress(MutoscopeError):  # a folder whose name is no table's
                    self._followers[name] = Follower(name, around)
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

    async def _on_report(self, report: StoreReport) -> None:
        self._around.roster.hear(report, time.monotonic())

    async def _on_growth(self, growth: Growth) -> None:
        if follower := self._followers.get(growth.table):
            follower.grown(growth)

    async def _on_probe(self, probe: Probe) -> None:
        if follower := self._followers.get(probe.table):
            follower.probe(probe.receipt)

    async def _on_borrow(self, borrow: Borrow) -> Done:
        def snapshot() -> Snapshot:
            return Snapshot.of(table_folder(self._folder.path, borrow.table), borrow.whole)

        try:
            return Done(self._shelves.lend(await asyncio.to_thread(snapshot)))
        except (MutoscopeError, OSError) as error:
            return Done(error=str(error))

    async def _on_stage(self, stage: Stage) -> Done:
        try:
            if not re.fullmatch(r"staged-\d+-[0-9a-f]+", stage.name):
                raise MutoscopeError(f"{stage.name!r} is no name for staged files.")
            folder = table_folder(self._folder.path, stage.table) / stage.name
            await asyncio.to_thread(Borrowed(self._link, stage.shelf).copy_to, folder)
        except (MutoscopeError, OSError) as error:
            return Done(error=str(error))
        return Done()
