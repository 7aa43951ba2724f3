"""The model's own thread, which keeps the event loop free to answer probes."""

import asyncio
import contextvars
import ctypes
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, TypeVar

from mutoscope.errors import JobError
from mutoscope.models.interface import Model
from mutoscope.models.job import model_failure, run_job
from mutoscope.models.reporter import Reporter
from mutoscope.protocol.internal import JobInput, JobOutput

log = logging.getLogger(__name__)

CANCEL_PATIENCE_S = 30.0
TRIM_EVERY_JOBS = 20

T = TypeVar("T")


class Engine:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.running = False
        self._jobs = 0
        # Always the same thread: CUDA graphs and autocast keep their state in it.
        self._thread = ThreadPoolExecutor(1, "model")

    async def warm_up(self, device: str | None) -> None:
        await self._call(lambda: self.model.load(device))
        await self._call(self.model.warm_up)

    async def run(self, job: JobInput, reporter: Reporter) -> JobOutput:
        """Raises JobError alone, and returns only once the model has really stopped."""
        work = asyncio.ensure_future(self._call(lambda: run_job(self.model, job, reporter)))
        patience_s = CANCEL_PATIENCE_S
        while not (await asyncio.wait([work], timeout=1))[0]:
            if reporter.cancelled.is_set() and (patience_s := patience_s - 1) <= 0:
                log.error("The model ignored a cancellation for %d s. Exiting.", CANCEL_PATIENCE_S)
                abandon(1)
        self._jobs += 1
        if self._jobs % TRIM_EVERY_JOBS == 0:
            self._thread.submit(_trim_heap)
        try:
            return work.result()
        except Exception as error:
            if not isinstance(error, JobError):
                log.exception("The model failed.")
            raise model_failure(error) from error

    async def _call(self, work: Callable[[], T]) -> T:
        def watched() -> T:
            try:
                return work()
            finally:
                self.running = False

        self.running = True
        in_trace = contextvars.copy_context().run
        return await asyncio.wrap_future(self._thread.submit(lambda: in_trace(watched)))


def _trim_heap() -> None:
    """Pictures of many sizes leave holes in glibc's heap, which it keeps until asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def abandon(status: int) -> NoReturn:
    """Ends the process now. A thread cannot be stopped, and a normal exit would wait for it."""
    os._exit(status)
