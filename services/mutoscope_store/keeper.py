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
from mutoscope.live.roster import REPORT_EVERY_S
from mutoscope.live.stores import ROLL_CALL_S
from mutoscope.protocol import subjects
from mutoscope.protocol.public import StoreStatus
from mutoscope.protocol.stream import Borrow, Done, Stage, StoreReport
from mutoscope.sequences.layout.manifest import table_folder, table_names
from mutoscope.sequences.reading.folder import Folder
from mutoscope.sequences.remote.shelves import Borrowed, Shelves
from mutoscope.sequences.writing.copying import Snapshot
from mutoscope_store.replica import Replica
from mutoscope_store.surroundings import Surroundings

log = logging.getLogger(__name__)

STEP_WAIT_S = 1.0


class Keeper:
    """Of several stores on one folder, one writes to it. The others wait for its lock."""

    def __init__(self, link: Link, settings: Settings, folder: Folder) -> None:
        self._link, self._folder = link, folder
        self._around = Surroundings(link, settings, folder)
        self._shelves = Shelves(link)
        self._replicas: dict[str, Replica] = {}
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
        await link.serve(subjects.STANDING, everywhere, self._on_report)
        await link.serve(subjects.APPENDED, everywhere, self._on_appended)
        await link.serve(subjects.ALIVE, link.address, on_alive)
        await link.serve(subjects.BORROW, link.address, self._on_borrow)
        await link.serve(subjects.STAGE, link.address, self._on_stage)
        await link.tell(subjects.LOOK, everywhere, None)
        await asyncio.sleep(ROLL_CALL_S)
        await link.serve(subjects.LOOK, everywhere, self._on_look)
        link.spawn(self._keep_reporting())
        await self._look()
        link.spawn(self._keep_looking())
        await asyncio.gather(*(replica.catch_up() for replica in self._replicas.values()))
        await self._report()

    async def stop(self) -> None:
        await self._link.close()
        os.close(self._lock)

    def status(self) -> StoreStatus:
        troubles = {name: r.trouble for name, r in self._replicas.items() if r.trouble}
        behind = sum(replica.behind for replica in self._replicas.values())
        return StoreStatus(*self._around.settings.shard, behind, troubles)

    def check_fit(self, table: str) -> None:
        """Called from many threads. Raises Behind if another replica should answer."""
        if (replica := self._replicas.get(table)) and (cause := replica.unfit):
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
            tables = {name: replica.standing for name, replica in self._replicas.items()}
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
            for name in {*table_names(self._folder.path), *around.listings} - self._replicas.keys():
                with suppress(MutoscopeError):  # a folder whose name is no table's
                    self._replicas[name] = Replica(name, around)
            self._is_writer = True
            if steps := [replica.next_step() for replica in self._replicas.values()]:
                await asyncio.wait(steps, timeout=STEP_WAIT_S)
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

    async def _on_appended(self, table: str) -> None:
        if replica := self._replicas.get(table):
            replica.nudge()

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
