"""A thread that runs a model's steps in turn, for the event loop to await."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class StepThread:
    """An executor would pass each result through a second future, with a lock for every access."""

    def __init__(self, name: str) -> None:
        self.unfinished = 0
        self._loop = asyncio.get_running_loop()
        self._calls = SimpleQueue[tuple[contextvars.Context, Callable[[], Any], Any]]()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def call(self, step: Callable[[], T]) -> asyncio.Future[T]:
        self.unfinished += 1
        self._calls.put((contextvars.copy_context(), step, future := self._loop.create_future()))
        return future

    def _run(self) -> None:
        while True:
            self._do(*self._calls.get())  # in a call of its own, so that nothing outlives the step

    def _do(self, context: contextvars.Context, step: Callable[[], Any], future: Any) -> None:
        try:
            settle, value = future.set_result, context.run(_contained, step)
        except Exception as error:
            settle, value = future.set_exception, error
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._finish, future, settle, value)

    def _finish(self, future: Any, settle: Callable[[Any], None], value: object) -> None:
        self.unfinished -= 1
        if not future.done():
            settle(value)


def _contained(step: Callable[[], T]) -> T:
    try:
        return step()
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error
    except (StopIteration, CancelledError) as error:
        # A future cannot hold the first, and the second would pass for a cancellation.
        raise RuntimeError(f"it raised {error!r}") from error
    except Exception:
        raise
    except BaseException as error:  # such as KeyboardInterrupt, which would stop the loop
        raise RuntimeError(f"it raised {error!r}") from error
