"""A job's work outlives its worker, its gateway and the bus."""

import asyncio
import os
import signal

import pytest

import mutoscope
from fleet import Diary, error_of, until
from samples import TINY

WORKER = "worker --model stand_ins:Stepping"
ROUTER = "router --max-wait 60"
LATE_S = 3  # the longest that a checkpoint may take to leave its worker


class Steps(Diary):
    """A job of four steps, each of which ends when it is let."""

    def params(self, **more):
        return super().params(gates=str(self.path.parent), steps=4, step_s=0, **more)

    def let(self, *steps):
        for step in steps:
            self.path.with_name(str(step)).touch()

    async def reach(self, step):
        """Lets the earlier steps end, and gives the pid of the worker that is at this one."""
        self.let(*range(step))
        return await until(lambda: next((p for p, at in self.runs[::-1] if at == step), None))

    @property
    def begun(self):
        return [step for _, step in self.runs]


@pytest.fixture
def steps(tmp_path):
    return Steps(tmp_path)


async def test_a_job_that_makes_progress_resumes_however_many_workers_it_loses(fleet, steps):
    fleet.start("gateway", ROUTER, *[WORKER] * 4)
    job = asyncio.create_task(fleet.send(params=steps.params(padding=9_000_000)))
    for step in (1, 2, 3):
        pid = await steps.reach(step)
        await asyncio.sleep(LATE_S)
        os.kill(pid, signal.SIGKILL)
        await until(lambda: steps.begun.count(step) == 2)  # noqa: B023
    steps.let(3)
    reply = await job
    assert steps.begun == [0, 1, 1, 2, 2, 3, 3]
    assert (reply["model_version"], reply["quality"]) == ("1", "best")


@pytest.mark.parametrize(("version", "begun"), [("1", [2, 3]), ("2", [0, 1, 2, 3])])
async def test_a_stopped_worker_hands_over_but_only_to_the_same_version(
    fleet, steps, version, begun
):
    fleet.start("gateway", ROUTER, f"{WORKER} --grace 0")
    job = asyncio.create_task(fleet.send(params=steps.params()))
    pid = await steps.reach(2)
    os.kill(pid, signal.SIGTERM)
    await asyncio.to_thread(fleet.start, WORKER, VERSION=version)
    await until(lambda: len(steps.runs) > 3)
    steps.let(2, 3)
    assert (await job)["model_version"] == version
    assert steps.begun == [0, 1, 2, *begun]


async def test_a_stopping_gateway_finishes_the_job_of_a_caller_that_cannot_come_again(fleet, steps):
    gateway, _, _ = fleet.start("gateway", ROUTER, WORKER)
    job = asyncio.create_task(fleet.send(params=steps.params()))
    await steps.reach(1)
    gateway.terminate()
    await asyncio.sleep(7)
    steps.let(1, 2, 3)
    assert "video" in await job and steps.begun == [0, 1, 2, 3]
    await until(lambda: gateway.poll() == 0)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
async def test_another_gateway_adopts_a_running_job(fleet, steps, fault):
    gateway, _, _ = fleet.start("gateway --grace 0", ROUTER, WORKER)
    async with mutoscope.connect(fleet.url) as client:
        job = asyncio.create_task(client.animate(TINY, "", params=steps.params()))
        await steps.reach(1)
        await asyncio.to_thread(fleet.start, "gateway")
        gateway.send_signal(fault)
        if fault == signal.SIGKILL:  # and the video is made while no gateway has the job
            steps.let(1, 2, 3)
        await until(lambda: "has adopted a job" in fleet.log)
        steps.let(1, 2, 3)
        assert (await job).video and steps.begun == [0, 1, 2, 3]


async def test_a_job_that_nobody_adopts_stops_once_the_outage_is_over(fleet, steps):
    gateway, _, _ = fleet.start("gateway", ROUTER, f"{WORKER} --outage 1")
    job = asyncio.create_task(fleet.send(params=steps.params(), job_id="orphan"))
    await steps.reach(1)
    gateway.kill()
    await until(lambda: "Job 'orphan' ended as cancelled" in fleet.log)
    job.cancel()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_job_runs_on_while_the_bus_is_away(fleet, steps, fault):
    fleet.start("gateway", ROUTER, WORKER)
    async with mutoscope.connect(fleet.url) as client:
        job = asyncio.create_task(client.animate(TINY, "", params=steps.params()))
        await steps.reach(1)
        fleet.nats.send_signal(fault)
        await steps.reach(3)
        await asyncio.sleep(8)
        if fault == signal.SIGKILL:
            await asyncio.to_thread(fleet.start_nats)
        else:
            fleet.nats.send_signal(signal.SIGCONT)
        await asyncio.sleep(4)
        steps.let(3)
        assert (await job).video and steps.begun == [0, 1, 2, 3]
    assert "Lost worker" not in fleet.log


async def test_cancelling_within_a_long_step_leaves_the_worker_loaded(fleet, tmp_path):
    fleet.start("gateway", ROUTER, WORKER)
    short, long = Diary(tmp_path), {"steps": 2, "step_s": 12}
    async with mutoscope.connect(fleet.url) as client:
        for _ in range(10):
            await client.animate(TINY, "", params=short.params(steps=1, step_s=0))
        job = asyncio.create_task(client.animate(TINY, "", job_id="a", params=short.params(**long)))
        await short.run_number(11)
        await client.cancel("a")
        assert (await error_of(job)).code == "cancelled"
        await client.animate(TINY, "", params=short.params(steps=1, step_s=0))
    assert "afresh" not in fleet.log


async def test_progress_says_how_long_is_left(fleet, tmp_path):
    fleet.start("gateway", ROUTER, WORKER)
    seen = []
    async with mutoscope.connect(fleet.url) as client:
        params = Diary(tmp_path).params(steps=10, step_s=0.3)
        await client.animate(TINY, "", params=params, on_progress=seen.append)
    left = {each.fraction: each.remaining_s for each in seen[::-1] if each.stage == "steps"}
    assert seen[0].remaining_s is None and left[0.5] >= 1.4 and left[0.9] < left[0.5]
