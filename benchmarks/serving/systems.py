"""Starts either system with the same workers, and gives what a load generator needs of it."""

import os
import signal
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import running_stack
from mutoscope.stack.nats_server import choose_port
from mutoscope.stack.stack_file import StackFile

WORKERS, JOB_S = 8, 0.4
WAIT_S = 2 * JOB_S
# Its HTTP processes. In 0.2.19 `fast_queue` changes nothing, and ZeroMQ, if forced, never answers.
PEER_SETTINGS = (1, 2, 4)


class System(NamedTuple):
    url: str
    headers: dict[str, str]
    workers: Callable[[], list[int]]  # their process ids


@contextmanager
def ours(seconds: float) -> Iterator[System]:
    """The peer keeps no ledger, and logs no jobs. Backing off would let a job wait longer than the
    peer's may.
    """
    flags = ["--workers", str(WORKERS), "--model", f"sleep:{seconds}", "--max-wait", str(WAIT_S)]
    with tempfile.TemporaryDirectory() as name:
        (config := (folder := Path(name)) / "traffic.toml").write_text("retries = 0")

        def workers() -> list[int]:
            return [p.pid for p in StackFile.read(folder).processes if p.service == "worker"]

        flags += ["--no-ledger", "--config", str(config)]
        with running_stack(folder, *flags, MUTOSCOPE_LOG_LEVEL="warning") as stack:
            yield System(stack.http_url, {"Authorization": f"Bearer {stack.api_key}"}, workers)


@contextmanager
def litserve(python: str, seconds: float, setting: int) -> Iterator[System]:
    with tempfile.TemporaryDirectory() as name:
        (pids := Path(name, "pids")).mkdir()
        port, log = choose_port(0), Path(name, "log")
        given = map(str, (port, pids, WORKERS, seconds, WAIT_S, setting))
        env = os.environ | {"OUR_PACKAGES": sysconfig.get_path("purelib"), "TMPDIR": name}

        def workers() -> list[int]:
            return [int(p.name) for p in pids.iterdir() if Path("/proc", p.name).exists()]

        with (
            log.open("w") as out,
            subprocess.Popen(
                [python, "-m", f"{__package__}.peer", *given],
                env=env,
                stdout=out,
                stderr=out,
                start_new_session=True,
            ) as server,
        ):
            try:
                while len(workers()) < WORKERS:
                    if server.poll() is not None:
                        raise RuntimeError(log.read_text())
                    time.sleep(0.1)
                time.sleep(1)  # its HTTP processes start after the first worker
                yield System(f"http://127.0.0.1:{port}", {}, workers)
            finally:
                os.killpg(server.pid, signal.SIGKILL)
