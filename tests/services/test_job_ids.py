import asyncio
from base64 import b64encode

import aiohttp
import pytest

import mutoscope
from fleet import Diary, Fleet
from samples import noise, saved

KEY = "a-key-for-the-operator-in-this-test"
WORKER = "worker --model stand_ins:Scripted"


async def test_repeats_join_the_running_job_or_get_its_result_at_any_gateway(fleet, tmp_path):
    fleet.start("gateway", "gateway", "router", WORKER, WORKER)
    diary = Diary(tmp_path)
    request = {"job_id": "once", "params": diary.params(seconds=0.5)}
    replies = await asyncio.gather(*(fleet.send(**request) for _ in range(8)))
    replies.append(await fleet.send(**request, timeout_s=5))
    assert "video" in replies[0] and all(reply == replies[0] for reply in replies)
    assert len(diary.runs) == 1


async def test_a_result_outlives_every_process(fleet):
    fleet.start("gateway", "router", WORKER)
    first = await fleet.send(job_id="kept")
    for process in fleet.processes:
        process.kill()
        process.wait()
    fleet.start_nats()
    fleet.start("gateway")
    assert "video" in first and await fleet.send(job_id="kept") == first


@pytest.mark.parametrize(
    "change", [{"prompt": "other"}, {"seed": 1}, {"image": saved(noise(9, 9))}, {"frames": 3}]
)
async def test_another_request_under_the_same_id_is_invalid(shared_fleet, change):
    first = await shared_fleet.send(job_id="taken")
    error = (await shared_fleet.send(job_id="taken", **change))["error"]
    assert error["code"] == "invalid" and "job_id" in error["message"]
    assert await shared_fleet.send(job_id="taken") == first


async def test_a_refusal_does_not_use_the_id_up(fleet):
    fleet.start("gateway", "router")
    assert (await fleet.send(job_id="again"))["error"]["code"] == "overloaded"
    fleet.start(WORKER)
    assert "video" in await fleet.send(job_id="again")


@pytest.mark.parametrize("job_id", ["a.b *>", "line\r\nPUB x 0", "../../etc", "é🎞"])
async def test_an_id_is_only_text(shared_fleet, job_id):
    reply = await shared_fleet.send(job_id=job_id)
    assert reply["job_id"] == job_id and reply["warnings"] == []
    assert "\nPUB x" not in shared_fleet.log


async def test_without_jetstream_jobs_run_and_the_reply_says_what_is_lost(tmp_path):
    with Fleet(tmp_path, jetstream=False) as fleet:
        fleet.start("gateway", "router", WORKER)
        several_chunks = saved(noise(1200, 1200))
        assert (await fleet.send(image=several_chunks))["warnings"] == []
        (warning,) = (await fleet.send(job_id="mine"))["warnings"]
        assert "repeat" in warning


async def test_without_jetstream_a_large_video_reaches_only_an_http_caller(tmp_path):
    picture, diary = saved(noise(768, 768)), Diary(tmp_path)
    large = {"size": 768, "frames": 12, "format": "gif", "params": diary.params(noise=True)}
    with Fleet(tmp_path, jetstream=False) as fleet:
        fleet.start("gateway", "router --max-wait 3600", WORKER, MUTOSCOPE_OPERATOR_KEY=KEY)
        assert (await fleet.send(image=picture, **large))["error"]["code"] == "too_large"
        async with mutoscope.connect(fleet.url) as client:
            (url,) = [each.http_url for each in await client.status() if each.service == "gateway"]
        body = {"image": b64encode(picture).decode(), "prompt": "", "job_id": "mine", **large}
        async with aiohttp.request(
            "POST", f"{url}/v1/animations", json=body, headers={"Authorization": f"Bearer {KEY}"}
        ) as response:
            reply = await response.json()
    assert len(reply["video"]) > 8 << 20 and "repeat" in reply["warnings"][0]
    assert len(diary.runs) == 2
