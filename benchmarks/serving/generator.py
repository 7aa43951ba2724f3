"""The one load generator: at given times, or from callers who each wait for their answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from benchmarks.serving.systems import System
from mutoscope.protocol.http import ANIMATIONS
from mutoscope.protocol.public import AnimateRequest
from mutoscope.tools.load.target import Target
from mutoscope.tools.simulation.summary import SERVED, Fate
from mutoscope.tools.simulation.workload import Arrival

PICTURE = Target("sleep:0", {}, [], 0).picture()
BODY = msgspec.json.encode(AnimateRequest(prompt="", image=PICTURE, format="webp"))  # the cheapest
PATIENCE_S = 10.0
OUTCOMES = {200: SERVED, 503: "overloaded", 504: "overloaded"}


class Reply(msgspec.Struct):
    timings: dict[str, float] = {}


@asynccontextmanager
async def sender(system: System) -> AsyncIterator[Callable[[Arrival], Awaitable[Fate]]]:
    async with aiohttp.ClientSession(
        system.url,
        headers=system.headers | {"Content-Type": "application/json"},
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(PATIENCE_S),
    ) as session:

        async def send(arrival: Arrival) -> Fate:
            start_s = time.perf_counter()
            try:
                async with session.post(ANIMATIONS, data=BODY) as response:
                    body, outcome = await response.read(), OUTCOMES.get(response.status, "failed")
            except (TimeoutError, aiohttp.ClientError):
                return Fate(arrival, "unanswered", PATIENCE_S)
            took_s = time.perf_counter() - start_s
            timings = msgspec.json.decode(body, type=Reply).timings if outcome == SERVED else {}
            return Fate(arrival, outcome, took_s, arrival.region, timings.get("work_s", 0.0))

        yield send


async def on_time(system: System, arrivals: list[Arrival]) -> list[Fate]:
    async with sender(system) as send:
        start_s, calls = time.monotonic(), []
        for arrival in arrivals:
            await asyncio.sleep(start_s + arrival.at_s - time.monotonic())
            calls.append(asyncio.create_task(send(arrival)))
        return await asyncio.gather(*calls)


async def throughput(system: System, callers: int, seconds: float) -> float:
    """Jobs served in a second."""
    async with sender(system) as send:
        start_s = time.monotonic()

        async def call() -> int:
            served = 0
            while time.monotonic() < start_s + seconds:
                served += (await send(Arrival(0, "", 0))).outcome == SERVED
            return served

        served = sum(await asyncio.gather(*(call() for _ in range(callers))))
        return served / (time.monotonic() - start_s)
