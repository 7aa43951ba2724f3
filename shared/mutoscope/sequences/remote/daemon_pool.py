"""Threads for calls that may never be needed again, and that cannot be interrupted.

A ThreadPoolExecutor waits for its calls at the exit, so a frozen replica would hold up the end of
a process, and with it a DataLoader's next epoch.
"""

import contextvars
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue


class DaemonPool:
    """It grows to the most calls that were ever under way at once."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, call: Callable[[], None]) -> None:
        self._calls.put(partial(contextvars.copy_context().run, call))
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="calls", daemon=True).start()

    def close(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            call()
            del call  # which holds its answer
            self._idle.release()
        self.close()  # for the next thread
