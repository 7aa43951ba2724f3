"""One router process and a real nats-server, under ever more claimants.

The claimants are the workers' own `Claims`, with no model behind them. They share one connection,
and each has its own address and its own heartbeat. Costs are the router's processor time.
"""

import asyncio
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from itertools import count, cycle
from pathlib import Path

import msgspec
import nats
from nats.aio.msg import Msg

from benchmarks.report import spread
from mutoscope.bus.link import Link
from mutoscope.cli.output import print_table
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import Assignment, Attempt, Offer
from mutoscope.stack.nats_server import choose_port, find_nats_server
from mutoscope.traffic.claims import REPORT_EVERY_S, Claims

SIZES = (100, 1000, 10_000)
REGION, MODEL, JOB_S = "local", "model", 600.0
OFFERS, AT_ONCE, ROUNDS, BEATS_A_ROUND = 4000, 25, 7, 50


class Crowd:
    def __init__(self, link: Link, size: int) -> None:
        self.link, self.matches, self.keeps_jobs = link, 0, False
        self._numbers = count()
        self._claims = {
            subjects.ASSIGN.subject(name): Claims[None](name, MODEL, lambda: secrets.token_hex(8))
            for name in (f"worker-{number}" for number in range(size))
        }

    async def open(self) -> None:
        for subject, claims in self._claims.items():
            await self.link.nats.subscribe(subject, cb=self._on_assignment)
            claims.claim()

    async def beat(self) -> None:
        everyone, start_s = cycle(self._claims.values()), time.monotonic()
        for number in count(1):
            for _ in range(len(self._claims) // BEATS_A_ROUND):
                await self._report(next(everyone))
            due_s = start_s + number * REPORT_EVERY_S / BEATS_A_ROUND
            await asyncio.sleep(due_s - time.monotonic())

    async def offer(self, offers: int) -> int:
        """Gives the number that were refused. One that may wait is left to."""

        async def some() -> int:
            refused = 0
            for _ in range(offers // AT_ONCE):
                offer = Offer(Attempt("gateway", str(next(self._numbers)), 0), MODEL)
                refused += bool((await self.link.ask(subjects.OFFER, REGION, offer, 30)).refusal)
            return refused

        return sum(await asyncio.gather(*(some() for _ in range(AT_ONCE))))

    async def match(self, offers: int) -> None:
        wanted = self.matches + offers
        wanted -= await self.offer(offers)
        while self.matches < wanted:
            await asyncio.sleep(0.005)

    async def _on_assignment(self, message: Msg) -> None:
        claims, now_s = self._claims[message.subject], time.monotonic()
        assignment = msgspec.msgpack.decode(message.data, type=Assignment)
        taken = claims.accept(assignment, None, now_s)
        await message.respond(msgspec.msgpack.encode(taken))
        self.matches += taken
        if taken and not self.keeps_jobs:
            claims.free(assignment.attempt, True, now_s + JOB_S)
            del claims.held[assignment.attempt]
            await self._report(claims)

    async def _report(self, claims: Claims[None]) -> None:
        await self.link.tell(subjects.REPORT, REGION, claims.report(JOB_S, time.monotonic()))


@asynccontextmanager
async def crowded_router(size: int) -> AsyncIterator[tuple[Crowd, int]]:
    url = f"nats://127.0.0.1:{(port := choose_port(0))}"
    server = [find_nats_server(), "--addr", "127.0.0.1", "--port", str(port)]
    router = [sys.executable, "-m", "mutoscope", "run", "router", "--nats-url", url]
    children = [subprocess.Popen(server, stderr=subprocess.DEVNULL)]
    await asyncio.sleep(0.5)
    children.append(subprocess.Popen(router, stderr=subprocess.PIPE))
    link = Link(await nats.connect(url, inbox_prefix=subjects.SERVICE_INBOX), "crowd")
    try:
        await asyncio.to_thread(children[1].stderr.readline)  # it says that it is ready
        await (crowd := Crowd(link, size)).open()
        link.spawn(crowd.beat())
        await asyncio.sleep(3 * REPORT_EVERY_S)
        yield crowd, children[1].pid
    finally:
        await link.close()
        for child in children:
            child.kill()
            child.wait()


async def spent(pid: int, work: Awaitable[object]) -> tuple[float, float]:
    """The process's time on a processor, and the time on the clock."""

    def cpu_s() -> float:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9

    start_cpu_s, start_s = cpu_s(), time.monotonic()
    await work
    return cpu_s() - start_cpu_s, time.monotonic() - start_s


async def row(size: int) -> list[object]:
    async with crowded_router(size) as (crowd, pid):
        beats, matches, refusals = [], [], []

        async def beyond_heartbeats_us(work: Awaitable[object]) -> float:
            cpu_s, took_s = await spent(pid, asyncio.sleep(REPORT_EVERY_S))
            beats.append(cpu_s / took_s)
            cpu_s, took_s = await spent(pid, work)
            return 1e6 * (cpu_s - beats[-1] * took_s) / OFFERS

        for _ in range(ROUNDS):
            matches.append(await beyond_heartbeats_us(crowd.match(OFFERS)))
        matched, crowd.keeps_jobs = crowd.matches, True
        while await crowd.offer(100) < 100:  # until every worker is busy, and no more may wait
            pass
        for _ in range(ROUNDS):
            refusals.append(await beyond_heartbeats_us(crowd.offer(OFFERS)))
    shares = [100 * share for share in beats]
    return [size, matched, spread(matches, ".0f"), spread(refusals, ".0f"), spread(shares, ".1f")]


async def measure() -> None:
    rows = [await row(size) for size in SIZES]
    print(f"\nOne router: {ROUNDS} rounds of {OFFERS:,} offers.")
    columns = ["claimants", "matches", "us a match", "us a refusal", "% of a core in heartbeats"]
    print_table(columns, rows)
