"""Runs nats-server, PostgreSQL and every service in the foreground, until a signal."""

import asyncio
import logging
import os
import signal
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from urllib.parse import urlsplit

from mutoscope.client import connect
from mutoscope.errors import MutoscopeError
from mutoscope.ledger.database import Database, LaterLedger, LedgerDown
from mutoscope.protocol.public import ServiceStatus
from mutoscope.protocol.roles import authorization
from mutoscope.stack import nats_server, postgres, stack_file
from mutoscope.stack.children import POLL_S, Child, doomed_group
from mutoscope.stack.credentials import Credentials
from mutoscope.stack.stores import store_folder

log = logging.getLogger(__name__)

GRACE_S = 7.0  # a gateway gives its jobs five
RECOVERY_S = 300.0  # for PostgreSQL, after a crash
LINGER_S = 10.0  # for the last processes of one that was killed to go
HTTP_PORT = "MUTOSCOPE_HTTP_PORT"


@dataclass(frozen=True)
class Plan:
    folder: Path
    regions: list[str]
    workers: int  # of each model, in each region
    models: dict[str, list[str]]  # the flags of each one's workers, by its name
    gpus: list[list[str]]  # in sets for one worker each
    ranks: int
    shards: int
    replicas: int
    port: int | None
    http_port: int | None
    ledger: bool
    settings: dict[str, str]  # MUTOSCOPE_* variables for every service


class Stack:
    def __init__(self, plan: Plan, group: int) -> None:
        self._plan = plan
        self._group = group
        self._port = nats_server.choose_port(plan.port)
        self._credentials = Credentials.of(plan.folder)
        self._postgres_url: str | None = None
        self._http_url = ""
        self._servers: list[Child] = []
        self._services: list[Child] = []

    async def run(self) -> None:
        serving = asyncio.create_task(self._serve())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        try:
            with suppress(asyncio.CancelledError):
                await serving
        finally:
            (self._plan.folder / stack_file.NAME).unlink(missing_ok=True)
            # The servers go last, so that callers still get their answers, and jobs their records.
            for children in (self._services, self._servers):
                await asyncio.gather(*(child.stop(GRACE_S) for child in children))

    async def _serve(self) -> None:
        plan, credentials = self._plan, self._credentials
        command = nats_server.nats_command(plan.folder, self._port, authorization(plan.regions))
        environment = os.environ | credentials.nats_environment
        self._servers.append(Child("nats", None, command, environment, self._group))
        if plan.ledger:
            await self._open_ledger()
        await self._until_ready()
        self._start_services()
        self._keep_ports(await self._until_ready())
        self._describe()
        log.info(
            "The stack is ready. Its console is at %s, and its key in %s. Ctrl-C stops it.",
            self._http_url,
            plan.folder / stack_file.NAME,
        )
        children = self._servers + self._services
        await asyncio.gather(*(child.keep_alive(self._describe) for child in children))

    async def _open_ledger(self) -> None:
        if url := os.environ.get(stack_file.POSTGRES_URL):
            self._postgres_url = url
            return
        if not (programs := postgres.installations()):
            log.warning(postgres.NOT_INSTALLED)
            return
        folder = self._plan.folder
        cluster, port = postgres.Cluster(folder, programs, self._group), nats_server.choose_port(0)
        self._postgres_url = cluster.url(port)
        options = cluster.as_owner | {"stderr": (folder / postgres.LOG).open("a")}
        # SIGINT is PostgreSQL's quick, clean stop. On SIGTERM it waits for its clients.
        command, environment = cluster.command(port), {"LC_ALL": "C"}
        server = Child("postgres", None, command, environment, self._group, options, signal.SIGINT)
        self._servers.append(server)
        started_s = time.monotonic()
        with closing(Database(self._postgres_url)) as database:
            while True:
                await asyncio.sleep(POLL_S)
                if not server.is_alive:
                    if time.monotonic() - started_s > LINGER_S:
                        raise self._could_not_start(server)
                    await asyncio.sleep(5 * POLL_S)
                    server.start()
                try:
                    await database.fetch("SELECT")
                    return
                except LedgerDown as error:
                    if isinstance(error, LaterLedger) or time.monotonic() - started_s > RECOVERY_S:
                        raise MutoscopeError(error.message) from error

    def _start_services(self) -> None:
        plan = self._plan
        # Workers on one machine share its cores, and more threads than cores slows them all.
        threads = max(
            1, _cores() // max(1, plan.workers * len(plan.regions) * len(plan.models) * plan.ranks)
        )
        shared = {"OMP_NUM_THREADS": str(threads), **os.environ, **plan.settings}
        shared.pop(stack_file.POSTGRES_URL, None)
        shared["MUTOSCOPE_NATS_URL"] = self._url("service")
        stores = [
            (
                "store",
                f"--store={store_folder(plan.folder, n, plan.shards, r)}",
                f"--shard={n}/{plan.shards}",
            )
            for n in range(plan.shards)
            for r in range(plan.replicas)
        ]
        for_gateways = {
            stack_file.OPERATOR_KEY: self._credentials.api_key,
            stack_file.POSTGRES_URL: self._postgres_url or "",
        }
        gpus = cycle(plan.gpus)
        for region in plan.regions:
            once = [("aggregator",), *stores, ("connector",)] if region == plan.regions[0] else []
            workers = [("worker", *flags) for flags in plan.models.values()] * plan.workers
            gateway = ("gateway", f"--model={next(iter(plan.models))}")
            for service, *flags in (gateway, ("router",), *workers, *once):
                environment = shared | {"MUTOSCOPE_REGION": region, HTTP_PORT: "0"}
                if service == "gateway":
                    environment |= for_gateways
                if service == "worker" and plan.gpus:
                    environment["CUDA_VISIBLE_DEVICES"] = ",".join(next(gpus))
                if not self._services:
                    environment[HTTP_PORT] = "" if plan.http_port is None else str(plan.http_port)
                command = [sys.executable, "-m", "mutoscope", "run", service, *flags]
                self._services.append(Child(service, region, command, environment, self._group))

    def _keep_ports(self, found: list[ServiceStatus]) -> None:
        """A gateway that is restarted listens where it did before."""
        urls = {process.pid: process.http_url or "" for process in found}
        self._http_url = urls[self._services[0].pid]
        for child in self._services:
            if child.service == "gateway":
                child.environment[HTTP_PORT] = str(urlsplit(urls[child.pid]).port)

    def _could_not_start(self, child: Child) -> MutoscopeError:
        where = "above" if child.region else f"in {self._plan.folder / child.service}.log"
        return MutoscopeError(f"The {child.service} could not start: see {where}.")

    async def _until_ready(self) -> list[ServiceStatus]:
        while True:
            await asyncio.sleep(POLL_S)
            for child in self._servers + self._services:
                if not child.is_alive:
                    raise self._could_not_start(child)
            with suppress(MutoscopeError):
                async with connect(self._url("client")) as client:
                    found = await client.status() if self._services else []
                ready = {process.pid for process in found if process.state != "starting"}
                if all(child.pid in ready for child in self._services) and self._routes(found):
                    return found

    def _routes(self, found: list[ServiceStatus]) -> bool:
        """Whether the routing table has every worker, if there are regions to choose from."""
        routed = sum(row.workers for process in found for row in process.regions)
        workers = sum(child.service == "worker" for child in self._services)
        return len(self._plan.regions) == 1 or routed >= workers

    def _url(self, role: str) -> str:
        return self._credentials.nats_url(role, self._port)

    def _describe(self) -> None:
        children = self._servers + self._services
        described = stack_file.StackFile(
            nats_url=self._url("client"),
            reader_nats_url=self._url("reader"),
            admin_nats_url=self._url("service"),
            http_url=self._http_url,
            api_key=self._credentials.api_key,
            postgres_url=self._postgres_url,
            processes=[stack_file.ProcessEntry(c.service, c.region, c.pid) for c in children],
        )
        stack_file.write_private(self._plan.folder / stack_file.NAME, described)


def launch(plan: Plan) -> None:
    nats_server.find_nats_server()
    plan.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    description = plan.folder / stack_file.NAME
    with stack_file.alone_in(plan.folder), doomed_group(description) as group:
        description.unlink(missing_ok=True)
        asyncio.run(Stack(plan, group).run())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
