"""An event loop in a thread, which keeps a connection alive for code that blocks."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

import uvloop

from mutoscope.errors import MutoscopeError

CLOSED = "The connection was closed."
T = TypeVar("T")


class Background:
    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="mutoscope", daemon=True
        )
        self._thread.start()
        self._lock, self._is_closed = threading.Lock(), False

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._is_closed:
                work.close()
                raise MutoscopeError(CLOSED)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Ctrl-C cancels the work."""
        future = self.start(work)
        try:
            return future.result()
        except CancelledError:
            raise MutoscopeError(CLOSED) from None
        except KeyboardInterrupt:
            future.cancel()
            self.run(asyncio.sleep(0.05))  # time for it to tell the other end
            raise

    def close(self) -> None:
        """Other threads' calls end with an error, or they would wait for ever."""
        with self._lock:
            self._is_closed = True
        asyncio.run_coroutine_threadsafe(_cancel_others(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _cancel_others() -> None:
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait(others, timeout=1)
