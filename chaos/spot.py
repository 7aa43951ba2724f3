"""Minute-long jobs on spot machines."""

import asyncio
import os
import signal
import tempfile
import time
from collections import Counter
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import aiohttp

from chaos.promise import Promise, Promises
from chaos.stack import Stack, frozen, running, time_until
from chaos.traffic import PICTURE, tally
from mutoscope.models import Clip, Model, Params, Reporter, Task
from mutoscope.protocol.http import ANIMATIONS
from mutoscope.tools.faults import spot
from mutoscope.tools.faults.spot import BUS_AWAY_S, JOB_S, KILL_EVERY_S, STEP_S

JOBS, SEEDS, USEFUL, MINUTE_S = 8, 20, 0.85, 60.0
FLAGS = ("--workers", "2", "--model", "chaos.spot:Stepping")
LATER = {"Prefer": "respond-async"}


class Steps(Params):
    diary: str
    steps: int = round(JOB_S / STEP_S)
    saves: bool = True


class Stepping(Model):
    """It notes the time at which each step begins, so that a trial can count them itself."""

    params, expected_s = Steps, JOB_S

    def animate(self, task: Task, reporter: Reporter) -> Clip:
        with reporter.stage("steps"):
            for step in range(int(task.checkpoint or 0), task.params.steps):
                with Path(task.params.diary).open("a") as diary:
                    print(time.time(), file=diary)
                time.sleep(STEP_S)
                if task.params.saves:
                    reporter.checkpoint(b"%d" % (step + 1))
                reporter.progress((step + 1) / task.params.steps)
        return Clip([task.picture.resize((16, 16))] * 2)


async def trial() -> Promises:
    """Of two workers, one is killed every 30 s, and the gateway and NATS are restarted in turn."""
    outcomes, useful = _simulated(checkpoints=True)
    yield Promise(
        f"In the simulator, every job succeeds and {USEFUL:.0%} of the busy time is useful",
        set(outcomes) == {"served"} and useful >= USEFUL,
        f"{_said(outcomes, useful)}. Without checkpoints: {_said(*_simulated(checkpoints=False))}",
    )
    waits_s = [wait_s for seed in range(SEEDS) for wait_s in spot.interrupt(seed)]
    yield _prompt("In the simulator", waits_s)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        async with running(*FLAGS) as one, running(*FLAGS) as two, running(*FLAGS) as three:
            (outcomes, useful), unsaved, (waits_s, calm) = await asyncio.gather(
                _preempted(one, folder / "saved", saves=True),
                _preempted(two, folder / "unsaved", saves=False),
                _interrupted(three, folder),
            )
    yield Promise(
        f"On real processes, every job succeeds and {USEFUL:.0%} of the busy time is useful",
        set(outcomes) == {"succeeded"} and useful >= USEFUL,
        f"{_said(outcomes, useful)}. Without checkpoints: {_said(*unsaved)}",
    )
    yield _prompt("On real processes", waits_s)
    yield Promise(
        "Jobs that yield, lose their gateway and then NATS for a minute repeat no step",
        calm == (Counter(succeeded=2), 1.0),
        _said(*calm),
    )


def _simulated(*, checkpoints: bool) -> tuple[Counter[str], float]:
    runs = [spot.preempt(seed, checkpoints=checkpoints) for seed in range(SEEDS)]
    outcomes = sum((run.outcomes for run in runs), Counter[str]())
    outcomes.update(each.promise for run in runs for each in run.broken)
    return outcomes, sum(run.useful for run in runs) / SEEDS


async def _preempted(stack: Stack, diary: Path, *, saves: bool) -> tuple[Counter[str], float]:
    """The faults last twice as long as the jobs would alone. What is open by then counts so."""

    async def harm() -> None:
        rng = Random(0)
        for turn in count():
            await asyncio.sleep(pause_s := rng.uniform(0, KILL_EVERY_S - BUS_AWAY_S))
            if turn % 2:
                await _stop_bus(stack, BUS_AWAY_S)
            else:
                stack.kill("gateway", how=signal.SIGTERM if turn % 4 else signal.SIGKILL)
            await asyncio.sleep(KILL_EVERY_S - pause_s - BUS_AWAY_S * (turn % 2))
            os.kill(rng.choice(stack.pids("worker")), signal.SIGKILL)

    for _ in range(JOBS):
        await stack.post(PICTURE, LATER, params={"diary": str(diary), "saves": saves})
    harming = asyncio.create_task(harm())
    try:
        return await _ended(stack, diary, JOB_S, JOBS * JOB_S)
    finally:
        harming.cancel()


async def _interrupted(
    stack: Stack, folder: Path
) -> tuple[list[float], tuple[Counter[str], float]]:
    diary, rng, waits_s = folder / "background", Random(0), []
    for _ in range(2):
        await stack.post(PICTURE, LATER, params={"diary": str(diary), "steps": 3 * int(JOB_S)})
    for number in range(10):
        await asyncio.sleep(rng.uniform(3, 4))
        urgent, sent_s = folder / f"urgent {number}", time.time()
        await stack.post(PICTURE, params={"diary": str(urgent), "steps": 2})
        waits_s.append(float(urgent.read_text().split()[0]) - sent_s)
    await asyncio.sleep(3)
    stack.kill("gateway")
    await asyncio.sleep(15)
    await _stop_bus(stack, MINUTE_S)
    return waits_s, await _ended(stack, diary, 3 * JOB_S, 4 * JOB_S)


async def _stop_bus(stack: Stack, away_s: float) -> None:
    with frozen(stack.launcher_pid):
        stack.kill("nats")
        await asyncio.sleep(away_s)


async def _ended(
    stack: Stack, diary: Path, job_s: float, most_s: float
) -> tuple[Counter[str], float]:
    """The background jobs' statuses, and the share of all steps begun that their videos needed."""
    jobs: list[dict[str, Any]] = []

    async def have_ended() -> bool:
        await asyncio.sleep(1)
        try:
            async with stack.http.get(ANIMATIONS, params={"background": "true"}) as response:
                jobs[:] = (await response.json())["jobs"]
        except (aiohttp.ClientError, KeyError):
            return False
        return all(job["finished_at"] for job in jobs)

    await time_until(have_ended, most_s)
    statuses = Counter(job["status"] for job in jobs)
    return statuses, statuses["succeeded"] * job_s / (STEP_S * len(diary.read_text().split()))


def _prompt(where: str, waits_s: list[float]) -> Promise:
    return Promise(
        f"{where}, an interactive job starts within a step and a second of background work",
        max(waits_s) <= STEP_S + 1,
        f"the longest of {len(waits_s)} waits was {max(waits_s):.2f} s",
    )


def _said(outcomes: Counter[str], useful: float) -> str:
    return f"{tally(outcomes.elements())}, {useful:.1%} useful"
