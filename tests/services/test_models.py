"""A team's own models on a fleet: parameters, faults, rollouts, groups and GPUs."""

import asyncio
import os
from pathlib import Path

import psutil
import pytest
from PIL import Image

import mutoscope
from fleet import Diary, command, error_of, until, wait_for
from samples import TINY, bomb, frames_of, saved
from stacks import JOBS, UnforkedStack

ROOT = Path(__file__).parents[2]
RED = saved(Image.new("RGB", (40, 30), "red"))
WORKER = "worker --model stand_ins:Scripted"
FAULTS = {
    "exit": "exit(3)", "stop": "StopIteration", "interrupt": "KeyboardInterrupt",
    "memory": "Memory", "hang": "hung",
}  # fmt: skip


def is_red(frame):
    return frame.mean((0, 1)) == pytest.approx([255, 0, 0], abs=8)


def test_one_stack_serves_several_models_each_gpu_once_and_a_picture_as_a_parameter(tmp_path):
    flags = ["--model", "fade=examples.crossfade:Crossfade"]
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    with UnforkedStack(tmp_path, *flags, CUDA_VISIBLE_DEVICES="3,4,5,6", PYTHONPATH=paths) as stack:
        workers = [
            psutil.Process(p["pid"]) for p in stack.facts["processes"] if p["service"] == "worker"
        ]
        assert sorted(each.environ()["CUDA_VISIBLE_DEVICES"] for each in workers) == list("3456")
        rows = [line.split() for line in stack.command("status").stdout.splitlines()]
        assert ["fade", "to", "picture", "required"] in rows
        assert ["fade", "ease", "number,", "0.2", "to", "5", "1.0"] in rows

        (tmp_path / "red.png").write_bytes(RED)
        out, red = tmp_path / "out.mp4", tmp_path / "red.png"
        (tmp_path / "a.png").write_bytes(TINY)
        stack.command(
            "animate", tmp_path / "a.png", "", "-o", out, "--model", "fade", "--param", f"to=@{red}"
        )
        form = {"data": {"prompt": "", "model": "fade"}, "files": {"image": TINY, "params.to": RED}}
        videos = [out.read_bytes(), stack.call("POST", JOBS, {"Accept": "video/*"}, **form).content]
        with mutoscope.connect_blocking(stack.facts["nats_url"]) as client:
            large = saved(Image.new("RGB", (1600, 1600), "red"), compress_level=0)
            animation = client.animate(TINY, "", model="fade", params={"to": large})
            assert len(large) > 7e6 and len(frames_of(client.animate(TINY, "").video)) == 2
            for params, code in (
                ({}, "invalid"), ({"to": "red.png"}, "invalid"), ({"to": b"text"}, "invalid"),
                ({"to": bomb(10_000)}, "too_large"), ({"to": RED, "ease": 9}, "invalid"),
            ):  # fmt: skip
                with pytest.raises(mutoscope.JobError) as refused:
                    client.animate(TINY, "", model="fade", params=params)
                assert refused.value.code == code
        for frames in map(frames_of, [*videos, animation.video]):
            assert is_red(frames[-1]) and not is_red(frames[0])
        invalid = "SELECT attempts::text FROM jobs WHERE status = 'failed'"
        wait_for(lambda: stack.sql(invalid) == [("[]",)] * 5)  # none reached a router
        assert stack.sql("SELECT max(length(params::text)) < 3000 FROM jobs") == [(True,)]


async def test_a_gateway_checks_the_parameters_of_a_model_that_only_another_region_has(fleet):
    far = [f"{service} --region far" for service in ("gateway", "router", WORKER)]
    fleet.start("gateway", "aggregator", *far)
    async with mutoscope.connect(fleet.url) as client:
        while not any(p.params for p in await client.status() if p.region == "local"):
            pass
        assert (await client.animate(TINY, "", region="local")).region == "far"
        error = await error_of(client.animate(TINY, "", region="local", params={"secnds": 1}))
    assert error.code == "invalid" and "ended as invalid" not in fleet.log


async def next_served(client, **options):
    while True:
        try:
            return await client.animate(TINY, "", **options)
        except mutoscope.JobError as error:
            assert error.code == "overloaded"
            await asyncio.sleep(0.1)


async def test_a_fault_fails_its_job_alone_and_the_worker_comes_back_by_itself(fleet, tmp_path):
    *_, worker = fleet.start("gateway", "router --max-wait 60", f"{WORKER} --stall 2")
    diary = Diary(tmp_path)
    async with mutoscope.connect(fleet.url) as client:
        for number, (fault, cause) in enumerate(FAULTS.items(), 1):
            doomed = asyncio.create_task(
                error_of(client.animate(TINY, "", params=diary.params(fault=fault)))
            )
            await diary.run_number(number)
            assert (await client.animate(TINY, "")).video  # it waits behind the doomed one
            assert (error := await doomed).code == "failed" and cause in error.message
    assert [pid for pid, _ in diary.runs] == [worker.pid] * len(FAULTS)


@pytest.mark.gpu
async def test_a_job_that_fills_the_gpu_is_followed_by_a_good_one(fleet):
    fleet.start("gateway", "router", WORKER)
    for _ in range(2):
        assert (
            "OutOfMemory" in (await fleet.send(params={"fault": "gpu memory"}))["error"]["message"]
        )
        assert "video" in await fleet.send()


async def test_with_overlap_one_job_runs_while_one_is_encoded_and_no_more(fleet, tmp_path):
    fleet.start("gateway", "router --max-wait 60", f"{WORKER} --overlap")
    diary, gate = Diary(tmp_path), tmp_path / "gate"
    params = diary.params(slow_encoding=True, gate=str(gate))
    jobs = [asyncio.create_task(fleet.send(params=params)) for _ in range(3)]
    await diary.run_number(2)
    await asyncio.sleep(0.5)
    assert len(diary.runs) == 2 and not any(job.done() for job in jobs)
    gate.touch()
    assert all("video" in reply for reply in await asyncio.gather(*jobs))


async def test_with_overlap_frames_stream_intact_and_a_bad_one_fails_its_job_alone(fleet):
    fleet.start("gateway", "router --max-wait 60", "worker --model stand_ins:Cinema --overlap")
    async with mutoscope.connect(fleet.url) as client:
        error = await error_of(client.animate(TINY, "", params={"fails": True}))
        animation = await client.animate(TINY, "")
    assert error.code == "failed" and "A frame is None" in error.message
    assert frames_of(animation.video).mean((1, 2, 3)) == pytest.approx(range(0, 180, 20), abs=3)
    assert animation.warnings == ["no text ?"]


async def test_the_default_model_is_never_whichever_is_warm(fleet, tmp_path):
    async def outcome(region):
        reply = await fleet.send(region=region)
        return reply.get("model") or reply["error"]["code"]

    told = ["gateway --model late", "router", f"{WORKER}"]
    untold = [f"{each} --region b" for each in ("gateway", "router", WORKER)]
    fleet.start(*told, *untold)
    assert await outcome("local") == "overloaded" and await outcome("b") == "stand_ins:Scripted"
    late = [f"worker --model late=stand_ins:Late --region {each}" for each in ("local", "b")]
    loading = asyncio.create_task(
        asyncio.to_thread(fleet.start, *late, GATE=str(tmp_path / "gate"))
    )
    async with asyncio.timeout(60):
        while await outcome("b") != "invalid":  # as soon as it hears of a second model
            await asyncio.sleep(0.1)
    (tmp_path / "gate").touch()
    await loading
    assert await outcome("local") == "late" and await outcome("b") == "invalid"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run worker --model sleep:1 --model sleep:2", "takes one --model"),
        ("up --data {} --model a=sleep:1 --model a=sleep:2", "Two models are named a"),
        ("up --data {} --model a=sleep:1 --model b=sleep:2 --default seconds=1", "for a or b"),
        ("up --data {} --model sleep:1 --default seconds=soon", "The default `seconds`"),
    ],
)
def test_a_flag_that_could_mean_several_models_or_none_is_refused(tmp_path, arguments, cause):
    refused = command(*arguments.format(tmp_path).split())
    assert refused.returncode and cause in refused.stderr


async def test_new_weights_roll_out_with_no_failed_job_and_bad_ones_stop_at_one_worker(
    fleet, tmp_path
):
    (weights := tmp_path / "weights").write_text("old")
    worker = "worker --model ours=stand_ins:Versioned"
    fleet.start("gateway", "router --max-wait 60", worker, worker, WEIGHTS=str(weights))
    seen = []

    def rollout(*flags):
        return asyncio.to_thread(command, "rollout", "ours", *flags, MUTOSCOPE_NATS_URL=fleet.url)

    async def keep_sending(client):
        while True:
            seen.extend((await client.animate(TINY, "", params={"seconds": 0.1})).warnings)

    async with mutoscope.connect(fleet.url) as client:
        senders = [asyncio.create_task(keep_sending(client)) for _ in range(3)]
        await until(lambda: seen)
        weights.write_text("new")
        assert (await rollout()).returncode == 0
        done = len(seen)
        weights.unlink()
        assert "1 workers still serve the old" in (await rollout()).stderr
        weights.write_text("new")
        assert (await rollout()).returncode == 0  # the way back
        assert not any(sender.done() for sender in senders)
        for sender in senders:
            sender.cancel()
        await asyncio.wait(senders)
    assert seen[0] == "old" and set(seen[done:]) == {"new"}


async def test_a_group_claims_as_one_cancels_in_step_and_forms_again_after_a_death(fleet, tmp_path):
    *_, worker = fleet.start(
        "gateway", "router", "worker --model stand_ins:Shared --ranks 2 --device cpu"
    )
    diary = Diary(tmp_path)
    endless, quick = diary.params(gate=str(tmp_path / "never")), {"gate": str(tmp_path)}
    (rank,) = psutil.Process(worker.pid).children()
    sockets = [c for each in (rank, rank.parent()) for c in each.net_connections()]
    assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}
    async with mutoscope.connect(fleet.url) as client:
        assert sum(each.service == "worker" for each in await client.status()) == 1
        job = asyncio.create_task(error_of(client.animate(TINY, "", job_id="1", params=endless)))
        await diary.run_number(2)
        assert await client.cancel("1") and (await job).code == "cancelled"
        assert (await client.animate(TINY, "", params=quick)).warnings == [
            "3"
        ] and rank.is_running()

        job = asyncio.create_task(error_of(client.animate(TINY, "", params=endless)))
        await diary.run_number(4)
        rank.kill()
        assert (error := await job).code == "failed" and "Rank 1" in error.message
        assert (await next_served(client, params=quick)).warnings == ["3"]
    (rank,) = psutil.Process(worker.pid).children()
    worker.kill()
    wait_for(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE)
