import asyncio
import base64
import json
from math import isqrt

import msgspec
import nats
import pytest
from jsonschema import validate

import mutoscope
from fleet import Diary, error_of, until
from mutoscope.protocol.internal import Report
from mutoscope.protocol.schemas import documents
from samples import TINY, frames_of


async def test_a_bare_client_gets_the_reply_that_the_schema_describes(shared_fleet):
    reply = await shared_fleet.send(seed=7)
    validate(reply, json.loads(documents()["AnimateResult.json"]))
    assert set(reply) == {
        "job_id", "region", "worker", "video", "format", "seed", "warnings", "timings",
        "model", "model_version", "quality", "width", "height", "frames", "fps",
    }  # fmt: skip
    assert (reply["region"], reply["format"], reply["seed"]) == ("local", "mp4", 7)
    assert frames_of(base64.b64decode(reply["video"])).shape == (2, 32, 32, 3)


async def test_a_waiting_job_goes_to_the_worker_that_frees_first(fleet, tmp_path):
    fleet.start("gateway", "router --max-wait 60", *["worker --model stand_ins:Scripted"] * 2)
    diary = Diary(tmp_path)
    async with mutoscope.connect(fleet.url) as client:
        long = asyncio.create_task(client.animate(TINY, "", params=diary.params(seconds=60)))
        await diary.run_number(1)
        short = await asyncio.gather(*(client.animate(TINY, "") for _ in range(6)))
        assert len({animation.worker for animation in short}) == 1
        assert not long.done()
        long.cancel()


async def test_with_max_wait_zero_nothing_waits_and_an_idle_worker_is_never_missed(fleet, tmp_path):
    fleet.start("gateway", "router --max-wait 0", "worker --model stand_ins:Scripted")
    diary = Diary(tmp_path)
    async with mutoscope.connect(fleet.url) as client:
        for _ in range(30):
            await client.animate(TINY, "")
        held = client.animate(TINY, "", job_id="held", params=diary.params(seconds=60))
        held = asyncio.create_task(error_of(held))
        await diary.run_number(1)
        others = [client.animate(TINY, "", params=diary.params()) for _ in range(10)]
        errors = await asyncio.gather(*map(error_of, others))
        assert all(error.code == "overloaded" and error.retry_after_s > 0 for error in errors)
        assert sum(p.jobs for p in await client.status() if p.service == "router") == 0

        assert await client.cancel("held")
        assert (await held).code == "cancelled"
        await client.animate(TINY, "")  # the cancellation really freed the one worker
    assert len(diary.runs) == 1


async def test_a_burst_is_served_up_to_two_job_times_and_the_rest_refused_at_once(fleet):
    fleet.start("gateway", "router", "worker --model sleep:1")
    async with mutoscope.connect(fleet.url) as client:
        jobs = [asyncio.create_task(client.animate(TINY, "")) for _ in range(12)]
        in_order = [
            await asyncio.gather(job, return_exceptions=True) for job in asyncio.as_completed(jobs)
        ]
    codes = [getattr(result, "code", "served") for (result,) in in_order]
    assert codes[:9] == ["overloaded"] * 9
    assert codes.count("served") in (2, 3)


async def test_each_model_has_its_own_workers_and_job_time(fleet):
    fleet.start("gateway", "router", "worker --model sleep:0", "worker --model sleep:60")
    async with mutoscope.connect(fleet.url) as client:
        slow = asyncio.create_task(client.animate(TINY, "", model="sleep:60"))
        for _ in range(3):
            await client.animate(TINY, "", model="sleep:0")
        (router,) = (p for p in await client.status() if p.service == "router")
        load = {each.model: each for each in router.load}
        assert (load["sleep:60"].busy, load["sleep:0"].idle) == (1, 1)
        assert load["sleep:0"].job_s < 30 < load["sleep:60"].job_s
        slow.cancel()


async def test_a_worker_reports_the_shape_that_its_job_time_belongs_to(shared_fleet):
    async with await nats.connect(shared_fleet.url) as bus:
        await shared_fleet.send(size=64, frames=5, params={"seconds": 0.01})
        reports = await bus.subscribe("mutoscope.v1.internal.report.local")
        report = msgspec.msgpack.decode((await reports.next_msg(10)).data, type=Report)
    assert report.last_job_s and (report.shape.size, report.shape.frames) == (isqrt(64 * 42), 5)
    assert ("seconds", 0.01) in report.shape.settings


async def test_two_routers_never_run_a_job_twice(fleet, tmp_path):
    fleet.start(*["gateway", "router --max-wait 60", "worker --model stand_ins:Scripted"] * 2)
    diary = Diary(tmp_path)
    async with mutoscope.connect(fleet.url) as client:
        params = diary.params(seconds=0.02)
        await asyncio.gather(*(client.animate(TINY, "", seed=n, params=params) for n in range(40)))
    assert sorted(seed for _, seed in diary.runs) == list(range(40))


async def test_progress_names_each_stage_and_rises(client):
    seen = []
    await client.animate(TINY, "", params={"seconds": 0.6}, on_progress=seen.append)
    stages = list(dict.fromkeys(progress.stage for progress in seen))
    assert stages[:3] == ["wait", "decode", "wait_around"]
    fractions = [progress.fraction for progress in seen if progress.stage == "wait_around"]
    assert fractions == sorted(fractions) and fractions[-1] > fractions[0]


@pytest.mark.parametrize("ending", ["cancelled", "timeout"])
async def test_a_job_that_ends_while_waiting_never_runs(client, tmp_path, ending):
    diary, seen = Diary(tmp_path), []
    running = client.animate(TINY, "", job_id=f"a-{ending}", params=diary.params(seconds=60))
    running = asyncio.create_task(error_of(running))
    await diary.run_number(1)
    waiting = client.animate(
        TINY, "", job_id=f"b-{ending}", params=diary.params(), on_progress=seen.append,
        timeout_s=0.3 if ending == "timeout" else 60,
    )  # fmt: skip
    waiting = asyncio.create_task(error_of(waiting))
    if ending == "cancelled":
        await until(lambda: seen)
        assert await client.cancel("b-cancelled")
    assert (await waiting).code == ending
    await client.cancel(f"a-{ending}")
    await running
    await client.animate(TINY, "")
    assert len(diary.runs) == 1


async def test_a_deadline_frees_the_worker(client):
    error = await error_of(client.animate(TINY, "", params={"seconds": 600}, timeout_s=0.3))
    assert error.code == "timeout"
    await client.animate(TINY, "")


async def test_cancelling_an_unknown_job_says_so(client):
    assert await client.cancel("no such job") is False


async def test_a_model_that_raises_fails_one_job_only(client):
    error = await error_of(client.animate(TINY, "", params={"raises": "out of ideas"}))
    assert error.code == "failed" and "RuntimeError: out of ideas" in error.message
    await client.animate(TINY, "")


async def test_services_publish_to_a_client_only_under_its_inbox(shared_fleet):
    async with await nats.connect(shared_fleet.url) as bus:
        elsewhere = await bus.subscribe("elsewhere.>")
        await bus.publish("mutoscope.v1.animate.local", b"{}", reply="elsewhere.reply")
        await bus.publish("mutoscope.v1.status", reply="elsewhere.status")
        await bus.flush()
        assert "video" in await shared_fleet.send(headers={"Mutoscope-Progress-To": "elsewhere.p"})
        await bus.flush()
        assert elsewhere.pending_msgs == 0


async def test_each_missing_service_is_named(fleet):
    async with mutoscope.connect(fleet.url) as client:
        for missing in ("gateway", "worker", "router"):
            error = await error_of(client.animate(TINY, ""))
            assert error.code == "overloaded" and f"No {missing}" in error.message
            await asyncio.to_thread(fleet.start, f"{missing} --model sleep:0")
        await client.animate(TINY, "")


async def test_a_caller_can_ask_for_the_heartbeat_alone(shared_fleet):
    async with await nats.connect(shared_fleet.url) as bus:
        beats = await bus.subscribe("_INBOX.beats")
        await bus.flush()
        headers = {"Mutoscope-Progress-To": "_INBOX.beats", "Mutoscope-Heartbeat-Only": "1"}
        reply = await shared_fleet.send(headers=headers, params={"seconds": 0.5})
        await beats.next_msg(30)
        assert beats.pending_msgs < reply["timings"]["total_s"]
