"""Ends a task for certain."""

import asyncio
from typing import Any

AGAIN_S = 1.0


def end_task(task: asyncio.Task[Any]) -> None:
    """Cancels it until it has ended.

    On Python 3.11, `wait_for` loses a cancellation that comes together with its result, and
    nats-py's requests wait in it. A task that loops would then run for ever.
    """
    if task.cancel():
        again = task.get_loop().call_later(AGAIN_S, end_task, task)
        task.add_done_callback(lambda _: again.cancel())
