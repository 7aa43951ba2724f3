import json
import os
import signal
import socket
import stat
import sys

import psutil
import pytest

import mutoscope
from fleet import command, wait_for
from mutoscope.stack.postgres import remove_cluster
from samples import PHOTO, TINY
from stacks import Postgres, Stack, UnforkedStack


def described(folder):
    return json.loads((folder / "stack.json").read_text())


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_stack_describes_itself_and_serves_each_region(tmp_path):
    folder = tmp_path / 'my "data" $HOME'
    with UnforkedStack(folder, "--regions", "west, east", "--workers", "2"):
        facts = described(folder)
        assert stat.S_IMODE((folder / "stack.json").stat().st_mode) == 0o600
        assert len({facts[f"{role}nats_url"] for role in ("", "reader_", "admin_")}) == 3
        east = [each["service"] for each in facts["processes"] if each["region"] == "east"]
        assert east == ["gateway", "router", "worker", "worker"] and len(facts["processes"]) == 13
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
    with (
        UnforkedStack(tmp_path) as stack,
        mutoscope.connect_blocking(stack.facts["nats_url"]) as client,
    ):

        def serves():
            try:
                return client.animate(TINY, "")
            except mutoscope.JobError as error:
                assert error.retry_after_s

        for number, child in enumerate(described(tmp_path)["processes"]):
            os.kill(child["pid"], signal.SIGKILL)
            wait_for(lambda n=number, old=child: described(tmp_path)["processes"][n] != old)
            wait_for(serves)
        assert described(tmp_path)["http_url"] == stack.facts["http_url"]
        wait_for(lambda: stack.call("GET", "/v1/animations").ok)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_launcher(tmp_path, ending):
    with UnforkedStack(tmp_path) as stack:
        launcher = stack.launcher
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
            (["--port", 0, "--model", tmp_path, "--no-ledger"], "Cannot read"),
            (["--port", 0, "--workers", 0, "--http-port", taken.getsockname()[1]], "--http-port 0"),
        ):
            done = command("up", "--data", tmp_path / "data", *flags)
            assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr
    remove_cluster(tmp_path / "data")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, init reaps at once")
def test_a_killed_postgresql_that_nobody_has_reaped_does_not_block_the_next(tmp_path):
    with Postgres(tmp_path) as killed:
        family = psutil.Process(killed.process.pid).children(recursive=True)
        killed.process.kill()
        wait_for(lambda: not any(map(is_running, [psutil.Process(killed.process.pid), *family])))
        with Stack(tmp_path, "--workers", "0") as stack:
            assert stack.call("GET", "/v1/animations").ok
