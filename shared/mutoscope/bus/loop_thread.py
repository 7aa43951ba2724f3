"""An event loop in a thread, which keeps a connection alive for code that blocks."""

import asyncio
import threading
from collections.abc import Coroutine
from queue import SimpleQueue
from typing import Any, TypeVar

import uvloop

from mutoscope.errors import MutoscopeError

T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="mutoscope", daemon=True
        )
        self._thread.start()
        self._lock, self._is_closed = threading.Lock(), False

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Ctrl-C cancels the work. A concurrent future would add a tenth to a serving read."""
        tasks: list[asyncio.Task[T]] = []
        ended: SimpleQueue[asyncio.Task[T]] = SimpleQueue()

        def start() -> None:
            tasks.append(self._loop.create_task(work))
            tasks[0].add_done_callback(ended.put)

        try:
            with self._lock:
                if self._is_closed:
                    work.close()
                    raise asyncio.CancelledError
                self._loop.call_soon_threadsafe(start)
            return ended.get().result()
        except asyncio.CancelledError:
            raise MutoscopeError("The connection was closed.") from None
        except KeyboardInterrupt:
            self._loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])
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
