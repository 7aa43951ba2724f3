import json
import os
import signal
import socket
import stat
import subprocess
from contextlib import contextmanager

import psutil
import pytest

import mutoscope
from fleet import MUTOSCOPE, command, environment, wait_for
from samples import PHOTO, TINY


@contextmanager
def stack(folder, *flags):
    arguments = ["up", "--data", folder, "--port", "0", "--model", "sleep:0", *flags]
    launcher = subprocess.Popen([*MUTOSCOPE, *arguments], env=environment())
    try:
        wait_for(lambda: (folder / "stack.json").exists() or launcher.poll() is not None)
        yield launcher
    finally:
        launcher.kill()
        launcher.wait()


def described(folder):
    return json.loads((folder / "stack.json").read_text())


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_stack_describes_itself_and_serves_each_region(tmp_path):
    folder = tmp_path / 'my "data" $HOME'
    with stack(folder, "--regions", "west, east", "--workers", "2"):
        facts = described(folder)
        assert stat.S_IMODE((folder / "stack.json").stat().st_mode) == 0o600
        assert facts["nats_url"] == facts["reader_nats_url"] == facts["admin_nats_url"]
        assert facts["http_url"] is facts["api_key"] is None
        east = [each["service"] for each in facts["processes"] if each["region"] == "east"]
        assert east == ["gateway", "router", "worker", "worker"] and len(facts["processes"]) == 12
        sockets = [
            c for p in facts["processes"] for c in psutil.Process(p["pid"]).net_connections()
        ]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets if c.status == "LISTEN"} == {
            "127.0.0.1"
        }

        job = ["animate", PHOTO, "hi", "-o", tmp_path / "a.mp4", "--data", folder, "--json"]
        assert json.loads(command(*job, "--region", "west").stdout)["region"] == "west"
        assert json.loads(command(*job).stdout)["region"] == "east"
        assert "already running" in command("up", "--data", folder, "--port", 0).stderr
        assert described(folder) == facts


def test_every_child_that_dies_is_replaced(tmp_path):
    with stack(tmp_path), mutoscope.connect_blocking(described(tmp_path)["nats_url"]) as client:

        def serves():
            try:
                return client.animate(TINY, "")
            except mutoscope.JobError as error:
                assert error.retry_after_s

        for number, child in enumerate(described(tmp_path)["processes"]):
            os.kill(child["pid"], signal.SIGKILL)
            wait_for(lambda n=number, old=child: described(tmp_path)["processes"][n] != old)
            wait_for(serves)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_launcher(tmp_path, ending):
    with stack(tmp_path) as launcher:
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(ending)
        assert launcher.wait() == (-9 if ending == signal.SIGKILL else 0)
        wait_for(lambda: not any(map(is_running, family)), timeout_s=10)
    assert len(family) >= 4 and not (tmp_path / "stack.json").exists()


def test_a_stack_that_cannot_start_says_why(tmp_path):
    (tmp_path / "reader.safetensors").write_text("no weights")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in (
            (["--port", taken.getsockname()[1]], "--port 0"),
            (["--port", 0, "--regions", "a.b"], "region name"),
            (["--port", 0, "--model", tmp_path], "Cannot read"),
        ):
            done = command("up", "--data", tmp_path / "data", *flags)
            assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr
