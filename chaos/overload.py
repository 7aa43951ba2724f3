"""A fleet with more long jobs than it can do. CHAOS_SPEED divides every job's time."""

import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import fmean

from benchmarks.traffic.live import workload

from chaos.promise import Promise, Promises
from chaos.stack import Stack, running
from chaos.traffic import PICTURE
from mutoscope.bus.connection import open_connection
from mutoscope.protocol.public import AnimateRequest
from mutoscope.tools.load.sender import Sender
from mutoscope.tools.simulation.summary import Summary, summarise
from mutoscope.tools.simulation.workload import Arrival, Workload

SPEED = float(os.environ.get("CHAOS_SPEED", 10))
REGION, WORKERS = "local", 8
JOB_S, QUICK_S, QUICK_JOBS = 60 / SPEED, 15 / SPEED, 600
MIX_S, MIX_JOBS = (10 / SPEED, 120 / SPEED), 600


async def trial() -> Promises:
    """Eight workers get 60 s jobs at 150% load, then 10 s and 120 s jobs at 110%, all sped up."""
    async with fleet() as stack:
        for _ in range(2):  # a worker's first job is slower, and each takes a little over its sleep
            job_s = (await send(stack, [Arrival(0, REGION, JOB_S)] * WORKERS, "best")).job_s
        got = await send(stack, workload({REGION: 1.5}, WORKERS, job_s, jobs=QUICK_JOBS), "any")
    yield Promise(
        "With a quick tier of a quarter the cost, 99.9% are served, and half at full quality",
        got.served >= 0.999 and got.full_quality >= 0.5,
        f"{got.served:.2%} of {got.jobs:,} jobs of {got.job_s:.2f} s at {got.load:.0%} load, "
        f"{got.full_quality:.1%} at full quality; median {got.latency_s.p50:.1f} s",
    )
    mix = Workload(rates={REGION: 1.1 * WORKERS / fmean(MIX_S)}, seconds=MIX_S, jobs=MIX_JOBS)
    async with fleet() as stack:
        got = await send(stack, list(mix.arrivals()), "best", is_timed=True)
    late = got.refusal_s
    yield Promise(
        "With mixed jobs, nine refusals in ten come within 2 s",
        got.refused >= 10 and late.p90 <= 2 and not got.errors,
        f"{got.refused} of {got.jobs} refused and {got.served:.1%} served at {got.load:.0%} load"
        + (f"; refusal p90 {late.p90:.2f} s, slowest {late.max:.2f} s" if late else ""),
    )
    yield Promise(
        "No job that asks for the best runs quick", got.full_quality == 1, f"{got.full_quality:.0%}"
    )


@asynccontextmanager
async def fleet() -> AsyncIterator[Stack]:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "tiered.toml"
        model.write_text(f'model = "sleep:{JOB_S}"\n[quick]\nseconds = {QUICK_S}\n')
        async with running("--workers", str(WORKERS), "--model", str(model)) as stack:
            yield stack


async def send(
    stack: Stack, arrivals: list[Arrival], quality: str, *, is_timed: bool = False
) -> Summary:
    async with await open_connection(stack.facts.nats_url, "chaos") as nats:
        sender = Sender(nats, AnimateRequest(prompt="", image=PICTURE, quality=quality), is_timed)
        await sender.run(arrivals, lambda _: None)
    return summarise(sender.fates, {REGION: WORKERS})
