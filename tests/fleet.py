"""Real processes on a real nats-server."""

import asyncio
import base64
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import nats

import mutoscope
from fork_server import MUTOSCOPE, spawn
from mutoscope.stack import nats_server
from samples import TINY


def environment(**extra):
    kept = {k: v for k, v in os.environ.items() if k not in Fleet.outside_settings()}
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), kept.get("PYTHONPATH")]))
    return kept | {"PYTHONPATH": path, "MUTOSCOPE_HTTP_PORT": "0"} | extra


def command(*arguments, **extra):
    arguments = [*MUTOSCOPE, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = spawn(arguments, env=environment(**extra), stdout=stdout, stderr=stderr)
        try:
            process.wait()
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, process.wait(), stdout.read(), stderr.read())


def wait_for(condition, timeout_s=60):
    began_s = time.monotonic()
    while not (found := condition()):
        waited_s = time.monotonic() - began_s
        assert waited_s < timeout_s, "waited in vain"
        time.sleep(min(0.02 + waited_s / 20, 0.1))  # asking often costs a service's time too
    return found


async def until(condition):
    return await asyncio.to_thread(wait_for, condition)


async def error_of(job):
    try:
        await job
    except mutoscope.JobError as error:
        return error
    raise AssertionError("the job succeeded")


class Diary:
    """The runs of a Scripted job: the worker's pid and the seed of each."""

    def __init__(self, folder):
        self.path = folder / "diary"
        self.path.touch()

    def params(self, **more):
        return {"diary": str(self.path), **more}

    @property
    def runs(self):
        return [tuple(map(int, line.split())) for line in self.path.read_text().splitlines()]

    async def run_number(self, number):
        return (await until(lambda: self.runs[number - 1 :]))[0]


class Fleet:
    def __init__(self, folder, jetstream=True):
        self.folder = folder
        self.port = nats_server.choose_port(0)
        self.url = f"nats://127.0.0.1:{self.port}"
        self.processes = []
        self._jetstream = jetstream

    @staticmethod
    def outside_settings():
        return [name for name in os.environ if name.startswith(("MUTOSCOPE_", "OTEL_"))]

    def __enter__(self):
        self.start_nats()
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.kill()
            process.wait()
        print(self.log)

    @property
    def log(self):
        path = self.folder / "services.log"
        return path.read_text() if path.exists() else ""

    def start_nats(self):
        arguments = nats_server.nats_command(self.folder, self.port, authorization="")
        if not self._jetstream:
            arguments = [*arguments[: arguments.index("--jetstream")], *arguments[-2:]]
        log = self.folder / "nats.log"
        log.write_text("")
        self.nats = subprocess.Popen(arguments)
        self.processes.append(self.nats)
        wait_for(lambda: "Server is ready" in log.read_text())

    def start(self, *services, **extra):
        """Runs `mutoscope run` with each line of arguments, and waits until all are ready."""
        env = environment(MUTOSCOPE_NATS_URL=self.url, **extra)
        ready = self.log.count(" is ready in region ") + len(services)
        with (self.folder / "services.log").open("a") as log:
            started = [
                spawn([*MUTOSCOPE, "run", *service.split()], stderr=log, env=env)
                for service in services
            ]
        self.processes += started

        def all_ready():
            assert all(process.poll() is None for process in started), self.log
            return self.log.count(" is ready in region ") >= ready

        wait_for(all_ready, timeout_s=280)
        return started

    async def send(self, body=None, headers=None, region="local", **fields):
        """A request from a bare NATS client."""
        if body is None:
            fields = {"image": TINY, "prompt": "zoom in"} | fields
            body = json.dumps(fields, default=lambda data: base64.b64encode(data).decode()).encode()
        async with await nats.connect(self.url) as bus:
            reply = await bus.request(f"mutoscope.v1.animate.{region}", body, 60, headers=headers)
        return json.loads(reply.data)
