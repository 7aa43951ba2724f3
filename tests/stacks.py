"""A whole stack from `mutoscope up`, a PostgreSQL of a test's own, and calls over HTTP."""

import asyncio
import atexit
import base64
import json
import re
import signal
import subprocess
import tempfile
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import quote

import asyncpg
import requests

from fleet import MUTOSCOPE, command, environment, wait_for
from fork_server import spawn
from mutoscope.stack import nats_server, postgres
from programs import program
from samples import TINY

JOBS = "/v1/animations"


def sql(url, query, *arguments):
    async def run():
        connection = await asyncpg.connect(url, server_settings={"search_path": "mutoscope"})
        try:
            return [tuple(row) for row in await connection.fetch(query, *arguments)]
        finally:
            await connection.close()

    return asyncio.run(run())


@cache
def _empty_cluster():
    atexit.register((made := tempfile.TemporaryDirectory()).cleanup)
    postgres.Cluster(folder := Path(made.name), postgres.installations(), group=0)
    atexit.register(postgres.remove_cluster, folder)
    with (folder / postgres.NAME / "data/postgresql.conf").open("a") as settings:
        settings.write("fsync = off\n")  # tests kill processes, and never the machine
    return folder / postgres.NAME


def give_cluster(folder):
    """A copy costs far less than initdb."""
    if not (home := folder / postgres.NAME).exists():
        folder.mkdir(0o700, parents=True, exist_ok=True)
        subprocess.check_call(["cp", "-a", f"{_empty_cluster()}/.", postgres._home(home)])


class Http:
    """A gateway, as one key sees it."""

    def __init__(self, url, key):
        self.url, self.key = url, key

    def call(self, method, path, headers=None, **options):
        headers = {"Authorization": f"Bearer {self.key}"} | (headers or {})
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, self.url + path, headers=headers, timeout=60, **options)

    def fetch(self, address, headers=None, method="GET", **options):
        """From this gateway, with no key."""
        path = re.sub("^https?://[^/]*", "", address)
        return self.call(method, path, {"Authorization": None} | (headers or {}), **options)

    def post(self, headers=None, stream=False, image=TINY, **fields):
        body = {"image": image and base64.b64encode(image).decode(), "prompt": "zoom in"} | fields
        return self.call("POST", JOBS, headers, json=body, stream=stream)

    def background(self, headers=None, **fields):
        response = self.post({"Prefer": "respond-async"} | (headers or {}), **fields)
        assert response.status_code == 202, response.text
        return response.json()["job_id"]

    def job(self, job_id, method="GET", then="", **options):
        return self.call(method, f"{JOBS}/{quote(job_id, safe='')}{then}", **options)

    def until(self, job_id, status):
        def reached():
            record = self.job(job_id).json()
            return record.get("status") == status and record

        return wait_for(reached)


class Stack(Http):
    model = "stand_ins:Scripted"
    spawn = staticmethod(spawn)

    def __init__(self, folder, *flags, **extra):
        self.folder, self._flags, self._extra = folder, flags, extra
        self._log = folder.with_name(f"{folder.name}.log")

    def __enter__(self):
        try:
            self._prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        postgres.remove_cluster(self.folder)
        print(self.log[-20_000:])

    def _prepare(self):
        if "--no-ledger" not in self._flags and "MUTOSCOPE_POSTGRES_URL" not in self._extra:
            give_cluster(self.folder)

    @property
    def log(self):
        return self._log.read_text()

    def start(self, *flags):
        arguments = ["up", "--data", self.folder, "--port", "0", "--model", self.model]
        with self._log.open("a") as log:
            self.launcher = self.spawn(
                [*MUTOSCOPE, *arguments, *self._flags, *flags],
                env=environment(**{"CUDA_VISIBLE_DEVICES": ""} | self._extra),
                stderr=log,
            )
        wait_for(lambda: (self.folder / "stack.json").exists() or self.launcher.poll(), 500)
        self.facts = json.loads((self.folder / "stack.json").read_text())
        self.url, self.key = self.facts["http_url"], self.facts["api_key"]

    def stop(self, how):
        self.launcher.send_signal(how)
        self.launcher.wait()
        wait_for(lambda: not (self.folder / "stack.json").exists())

    def command(self, *arguments, **extra):
        return command(*arguments, "--data", self.folder, **extra)

    def new_caller(self, *flags):
        name = f"team-{uuid.uuid4().hex[:8]}"
        caller = Http(self.url, self.command("keys", "create", name, *flags).stdout.strip())
        caller.name = name
        return caller

    def gateways(self):
        """Each one's pid, and the operator's view of it, by its region."""
        found = self.call("GET", "/v1/fleet").json()["processes"]
        gateways = (each for each in found if each["service"] == "gateway")
        return {
            each["region"]: (each["pid"], Http(each["http_url"], self.key)) for each in gateways
        }

    def sql(self, query, *arguments):
        return sql(self.facts["postgres_url"], query, *arguments)


class UnforkedStack(Stack):
    """Started wholly as a user's is, for a test of a process's parent, arguments or memory."""

    spawn = subprocess.Popen

    def _prepare(self):
        """The launcher makes its own cluster."""


class Postgres:
    def __init__(self, folder):
        self._folder = folder
        give_cluster(folder)
        self._cluster = postgres.Cluster(folder, postgres.installations(), group=0)
        self.port = nats_server.choose_port(0)
        self.url = self._cluster.url(self.port)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        postgres.remove_cluster(self._folder)

    def start(self):
        log = self._folder / "postgres.log"
        with log.open("w") as file:
            options = self._cluster.as_owner | {"stderr": file, "env": {"LC_ALL": "C"}}
            self.process = subprocess.Popen(self._cluster.command(self.port), **options)
        wait_for(lambda: "ready to accept" in log.read_text())

    def stop(self):
        """As a crash would."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


class Minio:
    """A real S3 server, with the bucket `videos`. It looks for no update, and has no console."""

    def __init__(self, folder):
        self._folder, port = folder, nats_server.choose_port(0)
        self._address = f"127.0.0.1:{port}"
        self.settings = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "a test's secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        (self._folder / "videos").mkdir(parents=True)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        name, secret = (self.settings[f"AWS_{k}"] for k in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"))
        own = {"MINIO_ROOT_USER": name, "MINIO_ROOT_PASSWORD": secret, "HOME": self._folder.parent}
        self.process = subprocess.Popen(
            [program("minio"), "server", "--quiet", "--address", self._address, self._folder],
            env=own | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"},
        )

        def is_ready():
            with suppress(requests.ConnectionError):
                return Http(f"http://{self._address}", "").fetch("/minio/health/cluster").ok

        wait_for(is_ready)

    def stop(self):
        self.process.kill()
        self.process.wait()


def events(response):
    """Each server-sent event's name and data."""
    for line in response.iter_lines(chunk_size=None):
        if line.startswith(b"event: "):
            name = line[7:].decode()
        elif line.startswith(b"data: "):
            yield name, json.loads(line[6:])
