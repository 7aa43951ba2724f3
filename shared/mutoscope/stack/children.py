"""Child processes that are restarted when they die, and that never outlive the launcher."""

import asyncio
import logging
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

HURRIED_S = 3.0
POLL_S = 0.05
STEADY_S, LONGEST_PAUSE_S = 10.0, 5.0


@contextmanager
def process_group(leftover: Path) -> Iterator[int]:
    """A process group that is killed, and a file that is removed, however this process ends.

    The group's leader waits on a pipe that only this process holds. This works on macOS too, and
    for grandchildren, where a parent-death signal does neither.
    """
    script = 'trap "" TERM HUP; read -r _; rm -f -- "$0"; kill -s KILL 0'
    command = ["/bin/sh", "-c", script, str(leftover)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as leader:
        yield leader.pid


@dataclass
class Child:
    service: str
    region: str | None
    command: list[str]
    environment: dict[str, str]
    group: int
    options: dict[str, Any] = field(default_factory=dict)  # for Popen
    stop_signal: int = signal.SIGTERM

    def __post_init__(self) -> None:
        self.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def keep_alive(self, on_restart: Callable[[], None]) -> None:
        pause_s = 0.0
        while True:
            while self.is_alive:
                await asyncio.sleep(POLL_S)
            steady = time.monotonic() - self._started_s > STEADY_S
            pause_s = POLL_S if steady else min(2 * pause_s + POLL_S, LONGEST_PAUSE_S)
            status = self._process.returncode
            log.warning(
                "%s %d ended with status %d. Restarting it.", self.service, self.pid, status
            )
            await asyncio.sleep(pause_s)
            self.start()
            on_restart()

    async def stop(self, grace_s: float) -> None:
        """A second signal tells a service to hand its jobs on at once."""
        for wait_s in (grace_s, HURRIED_S):
            self._process.send_signal(self.stop_signal)
            until_s = time.monotonic() + wait_s
            while self.is_alive and time.monotonic() < until_s:
                await asyncio.sleep(POLL_S)
        self._process.kill()
        self._process.wait()

    def start(self) -> None:
        self._started_s = time.monotonic()
        self._process = subprocess.Popen(
            self.command,
            stdin=subprocess.DEVNULL,
            env=self.environment,
            process_group=self.group,
            **self.options,
        )
