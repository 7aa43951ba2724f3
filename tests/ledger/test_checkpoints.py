"""Background jobs keep their work through the loss of a gateway, a worker or their turn."""

import json
import os
import signal
import time

import pytest

from fleet import Diary, wait_for
from stacks import Stack


class Stepping(Stack):
    model = "stand_ins:Stepping"

    def pids(self, service):
        processes = json.loads((self.folder / "stack.json").read_text())["processes"]
        return [each["pid"] for each in processes if each["service"] == service]

    def saved(self):
        return self.sql("SELECT count(*) FROM checkpoints")[0][0]

    def is_up(self):
        try:
            return self.call("GET", "/readyz").ok
        except OSError:
            return False


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stepping(tmp_path_factory.mktemp("checkpoints") / "data", "--workers", "1") as started:
        yield started


def gated(folder):
    """Two steps that end at once, and a third that ends when the file `2` is there."""
    for step in "01":
        (folder / step).touch()
    return (diary := Diary(folder)), diary.params(steps=3, step_s=0, gates=str(folder))


def begun(diary):
    return [step for _, step in diary.runs]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM])
def test_a_background_job_runs_on_through_its_gateways_end(stack, tmp_path, fault):
    diary, params = gated(tmp_path)
    job, adoptions = stack.background(params=params), stack.log.count("has adopted")
    wait_for(stack.saved)
    os.kill(stack.pids("gateway")[0], fault)
    wait_for(lambda: stack.log.count("has adopted") > adoptions and stack.is_up())
    (tmp_path / "2").touch()
    record = stack.until(job, "succeeded")
    assert begun(diary) == [0, 1, 2] and record["attempts"][-1]["result"] == "succeeded"
    assert record["model_version"] == "1" and stack.job(job, then="/video").content
    assert record["gpu_s"] == record["timings"]["work_s"] and not stack.saved()


def test_a_background_job_resumes_when_its_worker_and_its_gateway_die_together(stack, tmp_path):
    diary, params = gated(tmp_path)
    job = stack.background(params=params)
    wait_for(lambda: stack.sql("SELECT 1 FROM checkpoints WHERE checkpoint LIKE '%latents 2%'"))
    for service in ("gateway", "worker"):
        os.kill(stack.pids(service)[0], signal.SIGKILL)
    wait_for(lambda: len(diary.runs) == 4 and stack.is_up())
    (tmp_path / "2").touch()
    stack.until(job, "succeeded")
    assert begun(diary) == [0, 1, 2, 2]


def test_a_background_job_yields_at_a_step_and_loses_none(stack, tmp_path):
    diary = Diary(tmp_path)
    job = stack.background(params=diary.params(steps=20, step_s=0.3))
    wait_for(stack.saved)
    assert stack.post(params={"diary": os.devnull, "steps": 1}).ok
    record = stack.until(job, "succeeded")
    assert [each["result"] for each in record["attempts"]] == ["handed back", "succeeded"]
    assert begun(diary) == list(range(20))


def test_a_job_goes_on_when_its_checkpoints_cannot_be_stored(stack, tmp_path):
    stack.sql("ALTER TABLE checkpoints ADD CONSTRAINT is_full CHECK (false)")
    diary = Diary(tmp_path)
    stack.until(stack.background(params=diary.params(steps=8, step_s=0.2)), "succeeded")
    stack.sql("ALTER TABLE checkpoints DROP CONSTRAINT is_full")
    assert begun(diary) == list(range(8))


@pytest.mark.parametrize("how", ["cancel", "forget"])
def test_a_checkpoint_goes_with_its_job_or_its_user(stack, tmp_path, how):
    _, params = gated(tmp_path)
    job = stack.background(params=params, user="ada")
    wait_for(stack.saved)
    if how == "cancel":
        assert stack.job(job, "DELETE").json() == {"cancelled": True}
    else:
        done = stack.command("events", "forget", "ada")
        assert done.returncode == 0, done.stderr
    wait_for(lambda: f"Job '{job}' ended as cancelled" in stack.log)
    time.sleep(1)
    assert not stack.saved()
