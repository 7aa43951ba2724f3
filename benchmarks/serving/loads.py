"""Both systems at once, on the same arrivals: at 90% and 150% load, and as workers are killed."""

import asyncio
import os
import signal
from random import Random

from benchmarks.report import spread
from benchmarks.serving.generator import on_time
from benchmarks.serving.systems import JOB_S, WAIT_S, WORKERS, System
from benchmarks.traffic.live import ideal_queue, workload
from mutoscope.cli.output import print_table
from mutoscope.tools.simulation.summary import Summary, summarise
from mutoscope.tools.simulation.workload import Arrival

IDEAL = "Ideal queue"
APART_S = 0.1  # so that the systems do not want the processor at the same moments
KILL_EVERY_S = 20 * JOB_S


async def send(systems: dict[str, System], arrivals: list[Arrival]) -> dict[str, Summary]:
    async def one(number: int, system: System) -> Summary:
        await asyncio.sleep(number * APART_S)
        return summarise(await on_time(system, arrivals), {"": WORKERS})

    done = await asyncio.gather(*(one(*each) for each in enumerate(systems.values())))
    return dict(zip(systems, done, strict=True))


async def job_time_s(systems: dict[str, System]) -> float:
    """Of the work alone, which is the same in both. It warms them up, too."""
    for _ in range(2):
        got = await send(systems, workload({"": 0.7}, WORKERS, JOB_S, jobs=6 * WORKERS))
    return min(each.job_s for each in got.values())


async def at_load(
    systems: dict[str, System], load: float, jobs: int, rounds: int
) -> dict[str, list[Summary]]:
    job_s, results = await job_time_s(systems), {name: [] for name in (*systems, IDEAL)}
    for seed in range(rounds):
        arrivals = workload({"": load}, WORKERS, job_s, jobs=jobs, seed=seed)
        got = await send(systems, arrivals) | {IDEAL: ideal_queue(arrivals, WORKERS, job_s, WAIT_S)}
        for name, summary in got.items():
            results[name].append(summary)
    print(f"\n{load:.0%} load: {rounds} rounds of {jobs:,} jobs of {job_s:.3f} s. Times are in ms.")
    print_table(
        ["", "% served", "% use", "median", "p99", "p99 / ideal", "median refusal", "errors"],
        [[name, *describe(each, results[IDEAL])] for name, each in results.items()],
    )
    return results


def describe(got: list[Summary], ideal: list[Summary]) -> list[str]:
    refusals = [1000 * each.refusal_s.p50 for each in got if each.refusal_s]
    return [
        spread([100 * each.served for each in got], ".2f"),
        spread([100 * each.utilisation for each in got], ".1f"),
        spread([1000 * each.latency_s.p50 for each in got], ",.0f"),
        spread([1000 * each.latency_s.p99 for each in got], ",.0f"),
        spread([a.latency_s.p99 / b.latency_s.p99 for a, b in zip(got, ideal, strict=True)], ".3f"),
        spread(refusals, ",.1f") if len(refusals) > 1 else "-",
        str(sum(sum(each.errors.values()) for each in got)),
    ]


async def with_kills(systems: dict[str, System], jobs: int) -> None:
    arrivals = workload({"": 0.6}, WORKERS, await job_time_s(systems), jobs=jobs)
    sending, rng = asyncio.create_task(send(systems, arrivals)), Random(0)
    for _ in range(kills := int(arrivals[-1].at_s / KILL_EVERY_S)):
        await asyncio.sleep(KILL_EVERY_S)
        for system in systems.values():
            os.kill(rng.choice(system.workers()), signal.SIGKILL)
    results = await sending
    print(f"\n60% load: {jobs:,} jobs, and {kills} workers killed in each system.")
    print_table(
        ["", "% served", "refused", "lost"],
        [
            [name, f"{100 * got.served:.2f}", got.refused, got.errors or 0]
            for name, got in results.items()
        ],
    )
