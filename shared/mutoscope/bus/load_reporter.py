"""A gateway's or a router's load reports, which go to aggregators and to its own region."""

import asyncio
import time
from collections.abc import Callable

from mutoscope.bus.link import Link
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import Drain, Load
from mutoscope.traffic.aggregation import SILENT_INTERVALS


class LoadReporter:
    """`measure` fills in a report. Each report repeats whether the region is drained, so that
    a drain lasts as long as any one gateway or router of the region does.
    """

    def __init__(
        self, link: Link, region: str, interval_s: float, measure: Callable[[Load], None]
    ) -> None:
        self.drain = Drain()
        self._link = link
        self._region = region
        self._interval_s = interval_s
        self._measure = measure
        self._routers_heard_s: dict[str, float] = {}

    @property
    def other_routers(self) -> int:
        since_s = time.monotonic() - SILENT_INTERVALS * self._interval_s
        self._routers_heard_s = {k: s for k, s in self._routers_heard_s.items() if s >= since_s}
        return len(self._routers_heard_s)

    async def start(self) -> None:
        await self._link.serve(subjects.LOAD, self._region, self._on_load)
        self._link.spawn(self._keep_reporting())

    async def report(self) -> None:
        self._measure(load := Load(self._link.address, self._region, drain=self.drain))
        await self._link.tell(subjects.LOAD, self._region, load)

    async def set_drain(self, on: bool) -> None:
        self.drain = Drain(self.drain.number + 1, on)
        await self.report()

    async def _keep_reporting(self) -> None:
        while True:
            await self.report()
            await asyncio.sleep(self._interval_s)

    async def _on_load(self, load: Load) -> None:
        if load.process == self._link.address:
            return
        if load.routers:
            self._routers_heard_s[load.process] = time.monotonic()
        if load.drain < self.drain:
            await self.report()  # it has just started, and should know before it takes a job
        self.drain = max(self.drain, load.drain)
