import json
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from fleet import command, environment
from mutoscope.models.builtin import encoders
from mutoscope.stack.nats_server import choose_port
from samples import PHOTO, frames_of

SLEEP = ["--local", "--model", "sleep:0"]


def test_the_bus_and_local_make_the_same_video(fleet, tmp_path):
    fleet.start("gateway", "router", "worker --no-compile", OMP_NUM_THREADS="1")
    job = ["animate", PHOTO, "sway", "--seed", 3, "--size", 128, "--frames", 8, "--json", "-o"]
    over_bus = command(*job, tmp_path / "new" / "bus.WEBM", MUTOSCOPE_NATS_URL=fleet.url)
    local = command(*job, tmp_path / "local.webm", "--local", "--no-compile")
    for done in (over_bus, local):
        assert done.returncode == 0, done.stderr
    assert json.loads(over_bus.stdout).keys() == json.loads(local.stdout).keys()
    tiers = [
        (each["model_version"], each["quality"])
        for each in map(json.loads, (over_bus.stdout, local.stdout))
    ]
    assert tiers[0] == tiers[1] and len(tiers[0][0]) == 12 and tiers[0][1] == "best"
    video = (tmp_path / "local.webm").read_bytes()
    assert video == (tmp_path / "new" / "bus.WEBM").read_bytes()
    assert frames_of(video).shape == (8, 128, 128, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.jpg", "zoom", "-o", "a.mp4", *SLEEP], "missing.jpg"),
        ([__file__, "zoom", "-o", "a.mp4", "--local"], "not a JPEG"),
        ([PHOTO, "zoom", "-o", "a.avi", *SLEEP], ".mp4"),
        ([PHOTO, "zoom", "-o", PHOTO / "a.mp4", *SLEEP], "Cannot write"),
        (["same.gif", "zoom", "-o", "same.gif", *SLEEP], "overwrite"),
        ([PHOTO, "zoom", "-o", "a.mp4", "--size", 99999, *SLEEP], "limit"),
        ([PHOTO, "zoom", "-o", "a.mp4", "--param", "steps", *SLEEP], "K=V"),
        ([PHOTO, "zoom", "-o", "a.mp4", "--param", "stepz=3", "--local"], "takes: loop, steps"),
        ([PHOTO, "zoom", "-o", "a.mp4", "--model", "sleep:soon", "--local"], "seconds"),
        ([PHOTO, "zoom", "-o", "a.mp4", "--model", "sora", "--local"], "Unknown model"),
        ([PHOTO, "zoom", "-o", "a.mp4", "--model", "os:system", "--local"], "subclass"),
        (
            [PHOTO, "zoom", "-o", "a.mp4", "--param", "seconds=60", "--timeout", 0.1, *SLEEP],
            "finish",
        ),
        ([PHOTO, "zoom", "-o", "a.mp4", "--data", "nowhere"], "mutoscope up"),
        ([PHOTO, "zoom", "-o", "a.mp4"], "--local"),
    ],
)
def test_a_mistake_gets_one_message_that_names_it(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("same.gif").write_text("kept")
    done = command(
        "animate", *arguments, "--json", MUTOSCOPE_NATS_URL=f"nats://127.0.0.1:{choose_port(0)}"
    )
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and cause in done.stderr
    assert cause in json.loads(done.stdout)["error"]["message"]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_an_encoder_that_is_only_partly_cached_and_cannot_be_fetched_is_named(tmp_path):
    whole = encoders.fetch(encoders.TEXT_ENCODER)
    partial = tmp_path / whole.relative_to(constants.HF_HUB_CACHE)
    partial.mkdir(parents=True)
    (partial.parents[1] / "refs").symlink_to(whole.parents[1] / "refs")
    for name in ("config.json", "model.safetensors"):
        (partial / name).symlink_to(whole / name)
    done = command(
        "animate", PHOTO, "zoom", "-o", tmp_path / "a.mp4", "--local",
        HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1",
    )  # fmt: skip
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"needs {encoders.TEXT_ENCODER}" in done.stderr


def test_the_sleep_model_and_the_services_load_no_torch(tmp_path):
    script = (
        "import sys, atexit, mutoscope_gateway, mutoscope_router, mutoscope_worker, mutoscope.cli;"
        "atexit.register(lambda: print('torch' in sys.modules)); mutoscope.cli.main()"
    )
    arguments = ["animate", PHOTO, "zoom", "-o", tmp_path / "a.gif", *SLEEP]
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment())
    assert printed.startswith(b"Wrote") and printed.endswith(b"False\n")


def test_status_lists_every_process(shared_fleet):
    listed = json.loads(command("status", "--json", MUTOSCOPE_NATS_URL=shared_fleet.url).stdout)
    assert {p["pid"] for p in listed["processes"]} == {p.pid for p in shared_fleet.processes[1:]}
    assert "stand_ins:Scripted" in command("status", MUTOSCOPE_NATS_URL=shared_fleet.url).stdout


def test_the_bare_nats_example_works(shared_fleet, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "bare_nats.py"
    subprocess.check_call(
        [sys.executable, example, shared_fleet.url, PHOTO, "hi", tmp_path / "a.mp4"]
    )
    assert len(frames_of((tmp_path / "a.mp4").read_bytes())) == 2
