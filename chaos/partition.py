"""Regions that lose one another. Each runs in a network namespace of its own."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager
from pathlib import Path

from benchmarks.traffic.supercluster import FAR, FLEET, HOME, NEAR, Supercluster

import mutoscope
from chaos.promise import Promise, Promises
from chaos.stack import frozen
from chaos.traffic import tally
from mutoscope.tools.simulation.summary import SERVED, Fate, summarise

LEANING = {HOME: 1.3, NEAR: 0.3, FAR: 0.2}  # so that the first leans on the second
EVEN = dict.fromkeys(FLEET, 0.4)
CUT_S, HEALED_S, SETTLED_S, END_S = 4, 16, 24, 32


async def trial() -> Promises:
    """One of a supercluster's three regions loses its router and workers, and later its wires."""
    async with AsyncExitStack() as exits:
        cluster = Supercluster()
        await cluster.start(Path(exits.enter_context(tempfile.TemporaryDirectory())), exits)
        for _ in range(2):  # a worker's first job is slower
            job_s = summarise(await cluster.send(EVEN, 0.5, duration_s=3), FLEET).job_s
        async with mutoscope.connect(cluster.urls[NEAR]) as client:
            there = [process for process in await client.status() if process.region == NEAR]
        pids = [process.pid for process in there if process.service in ("router", "worker")]

        async def send_through(
            fault: AbstractContextManager, loads: dict[str, float]
        ) -> list[Fate]:
            sending = asyncio.create_task(cluster.send(loads, job_s, duration_s=END_S))
            await asyncio.sleep(CUT_S)
            with fault:
                await asyncio.sleep(HEALED_S - CUT_S)
            return await sending

        halved = await send_through(frozen(*pids), EVEN)
        yield serves("Without its workers, its callers are served elsewhere", halved, NEAR)
        ran = afterwards(halved, NEAR)
        yield Promise(
            f"{SETTLED_S - HEALED_S} s after they return, at least 90% of its jobs run at home",
            ran.count(NEAR) >= 0.9 * len(ran),
            tally(f"in {region}" for region in ran),
        )
        severed = await send_through(cut_off(cluster), LEANING)
        yield serves("With its wires cut, the others serve on", severed, HOME, FAR)
        yield serves("So does the region itself", severed, NEAR)
        ran = afterwards(severed, HOME)
        yield Promise(
            f"{SETTLED_S - HEALED_S} s after the healing, its hot neighbour leans on it again",
            ran.count(NEAR) > ran.count(FAR),
            tally(f"in {region}" for region in ran),
        )
        outcomes = [fate.outcome for fate in halved + severed]
        yield Promise("None is unanswered", "unanswered" not in outcomes, tally(outcomes))


@contextmanager
def cut_off(cluster: Supercluster) -> Iterator[None]:
    cluster.connect(NEAR, False)
    yield
    cluster.connect(NEAR, True)


def serves(text: str, fates: list[Fate], *homes: str) -> Promise:
    during = [f for f in fates if CUT_S <= f.arrival.at_s < HEALED_S and f.arrival.region in homes]
    served = sum(fate.outcome == SERVED for fate in during) / len(during)
    slowest_s = max(fate.latency_s for fate in during)
    figure = f"{served:.1%} of {len(during)}, the slowest in {slowest_s:.1f} s"
    return Promise(f"{text}, at least 95%", served >= 0.95, figure)


def afterwards(fates: list[Fate], home: str) -> list[str]:
    """Where the jobs ran that came from `home` once things had settled."""
    later = [fate for fate in fates if fate.arrival.at_s >= SETTLED_S]
    return [fate.region or "no region" for fate in later if fate.arrival.region == home]
