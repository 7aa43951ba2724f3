"""The load that goes on while a trial does its harm."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from mutoscope.tools.load.target import Target
from mutoscope.tools.simulation.workload import Workload

PICTURE = Target("sleep:0", {}, [], 0).picture()

T = TypeVar("T")


async def steadily(send: Callable[[int], Awaitable[T]], per_s: float, duration_s: float) -> list[T]:
    """Calls `send(number)` at random times, whatever became of the earlier calls."""
    arrivals = Workload(rates={"": per_s}, seconds=[0], duration_s=duration_s).arrivals()
    started_s, calls = time.monotonic(), []
    for number, arrival in enumerate(arrivals):
        await asyncio.sleep(started_s + arrival.at_s - time.monotonic())
        calls.append(asyncio.ensure_future(send(number)))
    return await asyncio.gather(*calls)


def tally(outcomes: Iterable[object]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(outcomes).most_common())
