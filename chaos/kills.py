"""A fleet that loses its processes one by one."""

import asyncio

from benchmarks.traffic.live import workload

from chaos.promise import Promise, Promises
from chaos.stack import Stack, frozen, running, time_until
from chaos.traffic import PICTURE, tally
from mutoscope.bus.connection import open_connection
from mutoscope.protocol.public import AnimateRequest
from mutoscope.tools.load.sender import Sender
from mutoscope.tools.simulation.summary import Fate, summarise
from mutoscope.tools.simulation.workload import Arrival

JOBS, JOB_S, WORKERS, LOADS = 5000, 0.2, 8, {"eu": 0.6, "us": 0.6}
FLEET = dict.fromkeys(LOADS, WORKERS)
FROZEN_S = 10.0


async def trial() -> Promises:
    """At 60% load in two regions: workers, a router and the aggregator die; a worker freezes."""
    flags = ["--regions", ",".join(LOADS), "--workers", str(WORKERS), "--model", f"sleep:{JOB_S}"]
    async with running(*flags) as stack:
        for _ in range(2):  # a worker's first job is slower
            job_s = summarise(
                await send(stack, workload(LOADS, WORKERS, JOB_S, jobs=80)), FLEET
            ).job_s
        arrivals = workload(LOADS, WORKERS, job_s, jobs=JOBS)
        fates, _ = await asyncio.gather(send(stack, arrivals), harm(stack, arrivals[-1].at_s / 7))
        got, deaths = summarise(fates, FLEET), stack.log.count("Restarting it.")
        yield Promise(
            f"At least 99.9% of {JOBS:,} jobs are served, though none is sent twice",
            got.served >= 0.999,
            f"{got.served:.2%} at {got.load:.0%} load, through {deaths} deaths and a freeze; p99 "
            f"{got.latency_s.p99:.2f} s, slowest {got.latency_s.max:.1f} s",
        )
        outcomes = [fate.outcome for fate in fates]
        yield Promise("None is unanswered", "unanswered" not in outcomes, tally(outcomes))
        is_whole = await time_until(stack.is_whole, 10) <= 10
        yield Promise("The fleet is whole afterwards", is_whole, "yes" if is_whole else "no")


async def send(stack: Stack, arrivals: list[Arrival]) -> list[Fate]:
    async with await open_connection(stack.facts.nats_url, "chaos") as nats:
        sender = Sender(nats, AnimateRequest(prompt="", image=PICTURE, timeout_s=30), False)
        await sender.run(arrivals, lambda _: None)
    return sender.fates


async def harm(stack: Stack, gap_s: float) -> None:
    for victims in (
        [("worker", "eu"), ("worker", "us")],
        [("router", "eu")],
        [("aggregator", None)],
        [("worker", "us"), ("worker", "eu")],
    ):
        await asyncio.sleep(gap_s)
        for service, region in victims:
            stack.kill(service, region)
    await asyncio.sleep(gap_s)
    with frozen(stack.pids("worker", "us")[-1]):
        await asyncio.sleep(FROZEN_S)
