"""A writer's watch on the stores: it waits until they have come as far as it needs."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from nats.errors import Error as NatsError

from mutoscope.bus.link import Link
from mutoscope.bus.tasks import end_task
from mutoscope.errors import MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.stream import ReplicaStatus, StoreReport
from mutoscope.replication.membership import Membership

DISCOVERY_S, POLL_S, LOOK_S = 0.1, 0.01, 3.0
PATIENCE_S = 15.0


async def refresh_stores(link: Link, timeout_s: float = LOOK_S) -> bool:
    """They list what is new in their folders, and report. False if none answers."""
    with suppress(NatsError):
        return await link.ask(subjects.LOOK, subjects.EVERYWHERE, None, timeout_s)
    return False


class Stores:
    def __init__(self, link: Link) -> None:
        self.membership = Membership()
        self._link = link

    async def open(self) -> None:
        def on_report(report: StoreReport) -> None:
            self.membership.hear(report, time.monotonic())

        self._reports = await self._link.serve(
            subjects.STORE_REPORT, subjects.EVERYWHERE, on_report
        )
        await refresh_stores(self._link)
        await asyncio.sleep(DISCOVERY_S)

    async def close(self) -> None:
        await self._reports.unsubscribe()

    async def all(self) -> list[list[StoreReport]]:
        """The replicas of each shard, once every shard has one."""
        until_s = time.monotonic() + PATIENCE_S
        while not (shards := self.membership.by_shard(now_s := time.monotonic())) or not all(
            shards
        ):
            if now_s > until_s:
                which = f" of shard {shards.index([])} of {len(shards)}" if shards else ""
                raise MutoscopeError(
                    f"No store{which} answers. `mutoscope status` shows what is running."
                )
            await asyncio.sleep(POLL_S)
        return shards

    async def identity(self, table: str) -> str:
        """That of the latest table of this name that a store has, or "" if none has one."""
        return latest.identity if (latest := (await self.latest()).get(table)) else ""

    async def tables(self) -> list[str]:
        return sorted(name for name, latest in (await self.latest()).items() if not latest.dropped)

    async def latest(self) -> dict[str, ReplicaStatus]:
        """For each name, how some store stands with the latest table that has had it."""
        reports = (report for replicas in await self.all() for report in replicas)
        pairs = (pair for report in reports for pair in report.tables.items() if pair[1].identity)
        return dict(sorted(pairs, key=lambda pair: pair[1].identity))

    async def attend(self, table: str, work: Coroutine[Any, Any, None]) -> None:
        """Waits for work that needs a store of each shard, while each has a healthy one."""
        working = asyncio.create_task(work)
        watching = asyncio.create_task(self.until(table, lambda _: False))
        try:
            done, _ = await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
            (working if working in done else watching).result()
        finally:
            end_task(working)
            end_task(watching)

    async def until(self, table: str, is_there: Callable[[ReplicaStatus], bool]) -> list[str]:
        """Waits for every replica that is not stuck. Returns the address of one for each shard."""
        hopeful_s = time.monotonic()
        while True:
            shards = await self.all()
            healthy = [
                [r for r in replicas if table in r.tables and not r.tables[table].trouble]
                for replicas in shards
            ]
            if all(healthy):
                if all(is_there(r.tables[table]) for replicas in healthy for r in replicas):
                    return [replicas[0].address for replicas in healthy]
                hopeful_s = time.monotonic()
            elif time.monotonic() - hopeful_s > PATIENCE_S / 3:
                status = shards[shard := healthy.index([])][0].tables.get(table)
                cause = status.trouble if status else "It lacks the table."
                raise MutoscopeError(f"Shard {shard} of {len(shards)} is stuck on {table}. {cause}")
            await asyncio.sleep(POLL_S)
