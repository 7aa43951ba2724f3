"""One job over several ranks. The worker is rank 0, and alone on the bus.

The others run this module. Each reads a Brief and then every job from its standard input, as
lines of JSON, and ends when that closes. A group is never mended: its worker starts afresh.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from queue import SimpleQueue

import msgspec

from mutoscope.bus.tracing import start_logging
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.models import Clip, Model, Reporter, Task
from mutoscope.models.job import decode
from mutoscope.protocol.internal import JobInput
from mutoscope_worker.kept import Recipe, model_of

LOOPBACK = "127.0.0.1"
# Ranks may load and compile at very different speeds. The worker itself watches for a hang.
PATIENCE = timedelta(hours=6)


class Brief(msgspec.Struct):
    recipe: Recipe
    device: str | None
    port: int
    rank: int


class Group(Model):
    """Stands for the model. `job` must be set before each call of `animate`."""

    job: JobInput

    def __init__(self, model: Model, recipe: Recipe) -> None:
        self.params, self.setup = model.params, model.setup
        self.version, self.weight_files = model.version, model.weight_files
        self._model, self._recipe = model, recipe
        self._others: list[subprocess.Popen[bytes]] = []

    @property
    def lost_rank(self) -> int | None:
        return next((n for n, each in enumerate(self._others, 1) if each.poll() is not None), None)

    def load(self, device: str | None) -> None:
        """NCCL meets at the rendezvous store whenever it first needs to, so that lives as long
        as the process. It gets a socket of ours, as its own would listen on every address.
        """
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        briefs = [Brief(self._recipe, device, port, n) for n in range(self.setup.ranks)]
        for brief in briefs[1:]:
            command = [sys.executable, "-c", f"from {__name__} import follow; follow()"]
            self._others.append(subprocess.Popen(command, stdin=subprocess.PIPE))
            _send(self._others[-1], brief)
        _load(self._model, briefs[0], listener.detach())

    def warm_up(self) -> None:
        self._model.warm_up()
        model = self._model
        self.setup, self.geometry, self.expected_s = model.setup, model.geometry, model.expected_s
        self.version, self.version_facts = model.version, model.version_facts
        self.weight_files = model.weight_files

    def animate(self, task: Task, reporter: Reporter) -> Clip:
        for other in self._others:
            _send(other, self.job)
        with _in_step(reporter):
            return self._model.animate(task, reporter)

    def disband(self) -> None:
        for other in self._others:
            other.kill()
            other.wait()


def _send(other: subprocess.Popen[bytes], message: Brief | JobInput) -> None:
    assert other.stdin
    other.stdin.write(msgspec.json.encode(message) + b"\n")
    other.stdin.flush()


def _load(model: Model, brief: Brief, listener: int | None = None) -> None:
    import torch
    from torch import distributed

    from mutoscope.diffusion.parallel import join_ranks

    device, ranks = _device_of(brief), brief.recipe.setup.ranks
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        LOOPBACK, brief.port, ranks, brief.rank == 0, PATIENCE, master_listen_fd=listener
    )
    place = {"store": store, "world_size": ranks, "rank": brief.rank}
    join_ranks(torch.device(device), on_one_machine=True, timeout=PATIENCE, **place)
    # So that a fault in NCCL shows now, and its buffers are there when free memory is measured.
    distributed.all_reduce(torch.zeros(1, device=device))
    model.load(device)


def _device_of(brief: Brief) -> str:
    """No rank touches another's GPU, where it would leave a context of its own."""
    import torch

    from mutoscope.diffusion.acceleration import choose_device

    name = brief.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if not (found := re.fullmatch(r"cuda(?::(\d+))?", name)):
        return str(choose_device(name))
    first = int(found[1] or 0)
    if torch.cuda.device_count() < first + brief.recipe.setup.ranks:
        raise MutoscopeError(f"--ranks {brief.recipe.setup.ranks} needs as many GPUs.")
    return str(choose_device(f"cuda:{first + brief.rank}"))


@contextmanager
def _in_step(reporter: Reporter) -> Iterator[None]:
    """Every rank must stop at the same step, or the others would wait for it for ever."""
    import torch
    from torch import distributed

    def agree(must_stop: bool) -> bool:
        distributed.broadcast(flag := torch.tensor([int(must_stop)]), src=0)
        return bool(flag)

    reporter.agree = agree
    try:
        yield
    finally:
        reporter.agree = None


def follow() -> None:
    lines: SimpleQueue[bytes] = SimpleQueue()

    def read() -> None:
        for line in sys.stdin.buffer:
            lines.put(line)
        os._exit(0)

    for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 may have a job to finish
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=read, daemon=True).start()
    brief = msgspec.json.decode(lines.get(), type=Brief)
    start_logging(f"rank {brief.rank}")
    try:
        model = model_of(brief.recipe)
        _load(model, brief)
        model.warm_up()
        while True:
            job, reporter = msgspec.json.decode(lines.get(), type=JobInput), Reporter()
            task = decode(model, job, reporter).task
            with suppress(JobError), _in_step(reporter):  # rank 0 raises the same, and says so
                model.animate(task, reporter)
    except Exception as error:
        print(f"Rank {brief.rank} failed: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)
