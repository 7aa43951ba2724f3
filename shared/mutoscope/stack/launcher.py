"""Runs nats-server and every service in the foreground, until a signal."""

import asyncio
import fcntl
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mutoscope.client import connect
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.public import ServiceStatus
from mutoscope.stack import nats_server, stack_file
from mutoscope.stack.children import Child, doomed_group

log = logging.getLogger(__name__)

GRACE_S = 7.0  # a gateway gives its jobs five


@dataclass(frozen=True)
class Plan:
    folder: Path
    regions: list[str]
    workers: int
    port: int | None
    settings: dict[str, str]  # MUTOSCOPE_* variables for every service


class Stack:
    def __init__(self, plan: Plan, group: int) -> None:
        self._plan = plan
        self._group = group
        self._port = nats_server.choose_port(plan.port)
        self._url = f"nats://{nats_server.HOST}:{self._port}"
        self._children: list[Child] = []

    async def run(self) -> None:
        serving = asyncio.create_task(self._serve())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        try:
            with suppress(asyncio.CancelledError):
                await serving
        finally:
            (self._plan.folder / stack_file.NAME).unlink(missing_ok=True)
            # The bus goes last, so that callers still get their answers.
            for children in (self._children[1:], self._children[:1]):
                await asyncio.gather(*(child.stop(GRACE_S) for child in children))

    async def _serve(self) -> None:
        plan = self._plan
        self._start("nats", None, nats_server.nats_command(plan.folder, self._port), {})
        await self._until_ready()
        # Workers on one machine share its cores, and more threads than cores slows them all.
        threads = max(1, _cores() // max(1, plan.workers * len(plan.regions)))
        shared = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        (store := plan.folder / stack_file.STORE).mkdir(exist_ok=True)
        shared |= plan.settings | {"MUTOSCOPE_NATS_URL": self._url, "MUTOSCOPE_STORE": str(store)}
        for region in plan.regions:
            once = ("aggregator", "store", "connector") if region == plan.regions[0] else ()
            for service in ("gateway", "router", *["worker"] * plan.workers, *once):
                command = [sys.executable, "-m", "mutoscope", "run", service]
                self._start(service, region, command, shared | {"MUTOSCOPE_REGION": region})
        await self._until_ready()
        self._describe()
        log.info("The stack is ready at %s. Ctrl-C stops it.", self._url)
        await asyncio.gather(*(child.keep_alive(self._describe) for child in self._children))

    def _start(
        self, service: str, region: str | None, command: list[str], extra: dict[str, str]
    ) -> None:
        self._children.append(Child(service, region, command, os.environ | extra, self._group))

    async def _until_ready(self) -> None:
        while True:
            await asyncio.sleep(0.05)
            for child in self._children:
                if not child.is_alive:
                    where = "above" if child.region else f"in {self._plan.folder / 'nats.log'}"
                    raise MutoscopeError(f"The {child.service} could not start: see {where}.")
            with suppress(MutoscopeError):
                async with connect(self._url) as client:
                    found = await client.status() if self._children[1:] else []
                ready = {process.pid for process in found if process.state != "starting"}
                if all(child.pid in ready for child in self._children[1:]) and self._routes(found):
                    return

    def _routes(self, found: list[ServiceStatus]) -> bool:
        """Whether the routing table has every worker, if there are regions to choose from."""
        routed = sum(row.workers for process in found for row in process.regions)
        workers = sum(child.service == "worker" for child in self._children)
        return len(self._plan.regions) == 1 or routed >= workers

    def _describe(self) -> None:
        stack_file.StackFile(
            nats_url=self._url,
            reader_nats_url=self._url,
            admin_nats_url=self._url,
            processes=[stack_file.ProcessEntry(c.service, c.region, c.pid) for c in self._children],
        ).write(self._plan.folder)


def launch(plan: Plan) -> None:
    nats_server.find_nats_server()
    plan.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    description = plan.folder / stack_file.NAME
    with _alone_in(plan.folder), doomed_group(description) as group:
        description.unlink(missing_ok=True)
        asyncio.run(Stack(plan, group).run())


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise MutoscopeError(f"A stack is already running in {folder}.") from error
        yield


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
