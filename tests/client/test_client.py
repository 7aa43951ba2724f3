import asyncio
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import mutoscope
from fleet import MUTOSCOPE, Diary, environment, error_of, until, wait_for
from samples import PHOTO, TINY


def test_the_blocking_twin_animates_a_path_and_saves(shared_fleet, tmp_path):
    with mutoscope.connect_blocking(shared_fleet.url) as client:
        animation = client.animate(str(PHOTO), "slow zoom in", seed=1)
        assert client.cancel(animation.job_id) is False and len(client.status()) == 3
    assert animation.save(tmp_path / "a.mp4").read_bytes() == animation.video
    with pytest.raises(mutoscope.MutoscopeError, match="format='gif'"):
        animation.save(tmp_path / "a.gif")


async def test_cancelling_the_task_frees_the_worker(client, tmp_path):
    diary = Diary(tmp_path)
    job = asyncio.create_task(client.animate(TINY, "", params=diary.params(seconds=600)))
    await diary.run_number(1)
    job.cancel()
    assert (await client.animate(TINY, "")).video


async def test_ctrl_c_frees_the_worker(shared_fleet, client, tmp_path):
    diary = Diary(tmp_path)
    params = ["--param", "seconds=600", "--param", f"diary={diary.path}"]
    process = subprocess.Popen(
        [*MUTOSCOPE, "animate", PHOTO, "", "-o", tmp_path / "a.mp4", *params],
        env=environment(MUTOSCOPE_NATS_URL=shared_fleet.url),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    await diary.run_number(1)
    process.send_signal(signal.SIGINT)
    await until(process.poll)
    assert b"Traceback" not in process.communicate()[1]
    assert (await client.animate(TINY, "")).video


async def test_a_job_longer_than_the_clients_patience_for_silence_runs_once(client, tmp_path):
    diary = Diary(tmp_path)
    await client.animate(TINY, "", params=diary.params(seconds=3.5))
    assert len(diary.runs) == 1


async def test_an_error_carries_its_code_and_the_jobs_id(client):
    error = await error_of(client.animate(b"text", "", job_id="bad picture"))
    assert (error.code, error.job_id, error.retry_after_s) == ("invalid", "bad picture", None)
    assert "region" in (await error_of(client.animate(TINY, "", region="a.>"))).message


def test_closing_a_blocking_client_ends_the_calls_of_other_threads(fleet):
    fleet.start("gateway", "router", "worker --model sleep:600")
    with ThreadPoolExecutor() as pool:
        with mutoscope.connect_blocking(fleet.url) as client:
            seen = []
            job = pool.submit(client.animate, TINY, "", on_progress=seen.append)
            wait_for(lambda: seen)
        assert isinstance(job.exception(timeout=10), mutoscope.MutoscopeError)
    with pytest.raises(mutoscope.MutoscopeError, match="closed"):
        client.status()
