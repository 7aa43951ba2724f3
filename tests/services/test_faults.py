import asyncio
import os
import signal

import nats
import pytest

import mutoscope
from fleet import Diary, error_of, until
from mutoscope.bus.link import Link
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import Attempt, JobInput, Offer
from samples import TINY

WORKER = "worker --model stand_ins:Scripted"


@pytest.fixture
def diary(tmp_path):
    return Diary(tmp_path)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_job_outlives_its_worker_and_keeps_its_seed(fleet, diary, fault):
    fleet.start("gateway", "router", WORKER, WORKER)
    job = asyncio.create_task(fleet.send(params=diary.params(seconds=1)))
    first, seed = await diary.run_number(1)
    os.kill(first, fault)
    assert (await job)["seed"] == seed
    assert [(pid == first, each) for pid, each in diary.runs] == [(True, seed), (False, seed)]


async def test_a_worker_frozen_while_idle_never_runs_the_job_that_it_missed(fleet, diary):
    _, _, frozen = fleet.start("gateway", "router --max-wait 20", WORKER)
    (other,) = fleet.start(WORKER)
    frozen.send_signal(signal.SIGSTOP)
    assert "video" in await fleet.send(params=diary.params())
    frozen.send_signal(signal.SIGCONT)
    other.kill()
    await asyncio.sleep(0.5)
    assert "video" in await fleet.send()
    assert [pid for pid, _ in diary.runs] == [other.pid]


async def test_a_poisonous_job_takes_down_three_workers_and_no_more(fleet, diary):
    fleet.start("gateway", "router", *[WORKER] * 4)
    reply = await fleet.send(params=diary.params(kills_worker=True))
    assert reply["error"]["code"] == "failed" and len(diary.runs) == 3
    assert "video" in await fleet.send()


async def test_a_waiting_job_outlives_its_router(fleet, diary):
    _, router, _ = fleet.start("gateway", "router --max-wait 60", WORKER)
    running = asyncio.create_task(fleet.send(params=diary.params(seconds=2)))
    await diary.run_number(1)
    waiting = asyncio.create_task(fleet.send(params=diary.params()))
    await asyncio.sleep(0.5)
    router.kill()
    await asyncio.to_thread(fleet.start, "router --max-wait 60")
    assert "video" in await running and "video" in await waiting
    assert len(diary.runs) == 2


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_the_client_sends_again_when_its_gateway_is_lost(fleet, diary, fault):
    gateway, _, _ = fleet.start("gateway", "router --max-wait 20", WORKER)
    async with mutoscope.connect(fleet.url) as client:
        job = asyncio.create_task(client.animate(TINY, "", params=diary.params(seconds=1)))
        _, seed = await diary.run_number(1)
        gateway.send_signal(fault)
        await asyncio.to_thread(fleet.start, "gateway")
        assert (await job).seed == seed
    assert {each for _, each in diary.runs} == {seed}


async def test_a_job_outlives_a_restart_of_the_bus(fleet, diary):
    fleet.start("gateway", "router --max-wait 20", WORKER)
    async with mutoscope.connect(fleet.url) as client:
        job = asyncio.create_task(client.animate(TINY, "", params=diary.params(seconds=1)))
        _, seed = await diary.run_number(1)
        fleet.nats.kill()
        await asyncio.sleep(1.5)
        await asyncio.to_thread(fleet.start_nats)
        assert (await job).seed == seed
        await client.animate(TINY, "")


async def test_a_worker_sends_its_outcome_again_until_it_is_answered(shared_fleet):
    async def grant(_):
        return JobInput("lost", TINY, "", 1, 32, 2, "mp4", {})

    async def still_wanted(_):
        return True

    async with await nats.connect(shared_fleet.url, inbox_prefix=subjects.SERVICE_INBOX) as bus:
        link = Link(bus, "deaf")
        await link.serve(subjects.START, link.address, grant)
        await link.serve(subjects.PROBE, link.address, still_wanted)
        outcomes = await bus.subscribe(subjects.OUTCOME.subject(link.address))
        offer = Offer(Attempt(link.address, "job", 1), "stand_ins:Scripted")
        await link.ask(subjects.OFFER, "local", offer, 10)
        first, again = [await outcomes.next_msg(10) for _ in range(2)]
    assert first.data == again.data and b"ftyp" in first.data


async def test_a_worker_told_to_stop_finishes_its_job_first(fleet, diary):
    _, _, worker = fleet.start("gateway", "router --max-wait 0", WORKER)
    async with mutoscope.connect(fleet.url) as client:
        job = asyncio.create_task(client.animate(TINY, "", params=diary.params(seconds=1)))
        await diary.run_number(1)
        worker.terminate()
        await job
        await until(lambda: worker.poll() is not None)
        assert worker.returncode == 0 and len(diary.runs) == 1
        assert (await error_of(client.animate(TINY, ""))).code == "overloaded"


async def test_a_link_closes_though_a_task_missed_its_first_cancellation(shared_fleet):
    link, missed = Link(await nats.connect(shared_fleet.url), "closing"), []

    async def deaf_once():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError as error:
            missed.append(error)
        await asyncio.Event().wait()

    task = link.spawn(deaf_once())
    await asyncio.sleep(0)
    await asyncio.wait_for(link.close(), 30)
    assert missed and task.cancelled()
