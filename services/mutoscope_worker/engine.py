"""The model's own thread, which keeps the event loop free to answer probes, and its watchman."""

import asyncio
import ctypes
import gc
import logging
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from mutoscope.bus.settings import Settings
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.models.job import Run, model_failure, run_job
from mutoscope.models.reporter import Reporter
from mutoscope.models.version import versioning
from mutoscope.protocol.internal import JobInput, JobOutput
from mutoscope_worker.frame_queue import FrameQueue
from mutoscope_worker.group import Group
from mutoscope_worker.kept import Recipe, model_of
from mutoscope_worker.step_thread import StepThread

log = logging.getLogger(__name__)

WATCH_EVERY_S = 0.25
TRIM_EVERY_S = 5.0

T = TypeVar("T")


class Engine:
    """Once `fault` is set the model is past use, and the process must start afresh."""

    def __init__(self, settings: Settings, recipe: Recipe) -> None:
        self.found = model = model_of(recipe)
        self.group = Group(model, recipe) if settings.setup.ranks > 1 else None
        self.model = self.group or model
        self._settings = settings
        self._fault: str | None = None
        self._trimmed_s = time.monotonic()
        # Always the same thread: CUDA graphs and autocast keep their state in it.
        self._thread = StepThread("model")
        self._encoder, self._encoding = StepThread("encoder"), asyncio.Lock()

    @property
    def running(self) -> bool:
        return bool(self._thread.unfinished or self._encoder.unfinished)

    @property
    def fault(self) -> str | None:
        if self.group and (rank := self.group.lost_rank):
            return f"Rank {rank} of the worker's group died."
        return self._fault

    async def warm_up(self) -> None:
        def prepare() -> None:
            with versioning(self.model):
                self.model.load(self._settings.device)
                self.model.warm_up()

        work = self._thread.call(prepare)
        while not (await asyncio.wait([work], timeout=WATCH_EVERY_S))[0]:
            if self.fault:
                raise MutoscopeError(self.fault)
        work.result()

    async def run(
        self, job: JobInput, reporter: Reporter, on_free: Callable[[], Awaitable[None]]
    ) -> JobOutput:
        """Raises JobError alone, and only once the model has stopped or `fault` is set.

        With overlap, `on_free` is called once the device can take the next job.
        """
        if self.group:
            self.group.job = job
        if not (_cuda() if self._settings.overlap is None else self._settings.overlap):
            whole = partial(run_job, self.model, job, reporter)
            output = await self._watch(self._thread, whole, reporter)
            self._trim()
            return output
        run = await self._watch(self._thread, lambda: Run(self.model, job, reporter), reporter)
        queue = FrameQueue()
        async with self._encoding:
            reporter.heard_s = time.monotonic()
            encoding = self._encoder.call(lambda: run.encode(queue))
            try:
                await self._watch(self._thread, lambda: queue.fill(run.render()), reporter)
            except JobError:
                queue.abandon()
                await asyncio.gather(encoding, return_exceptions=True)
                raise
            self._trim()
            await on_free()
            return await self._outcome(self._encoder, encoding, reporter)

    def _trim(self) -> None:
        """After a job, while the next one is still on its way."""
        if (now_s := time.monotonic()) > self._trimmed_s + TRIM_EVERY_S:
            self._trimmed_s = now_s
            self._thread.call(_trim_heap)

    async def _watch(self, thread: StepThread, step: Callable[[], T], reporter: Reporter) -> T:
        return await self._outcome(thread, thread.call(step), reporter)

    async def _outcome(self, thread: StepThread, work: asyncio.Future[T], reporter: Reporter) -> T:
        # A cancellation is seen between steps, which may be long, and a restart costs minutes.
        stall_s = patience_s = self._settings.stall_s
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal patience_s, timer
            if work.done():
                return
            patience_s -= WATCH_EVERY_S * reporter.cancelled.is_set()
            if time.monotonic() - reporter.heard_s > stall_s:
                self._fault = f"The model hung: it was silent for {stall_s:g} s."
            elif patience_s <= 0:
                self._fault = "The model ignored a cancellation."
            if self.fault:
                work.set_exception(JobError("failed", self.fault))
            timer = loop.call_later(WATCH_EVERY_S, look)

        timer = loop.call_later(WATCH_EVERY_S, look)
        try:
            return await work
        except Exception as raised:
            error = raised
        finally:
            timer.cancel()
        failure = model_failure(error)
        traceback.clear_frames(error.__traceback__)  # they hold the job's tensors
        if failure is not error:
            log.error("The model failed.", exc_info=error)
            await self._recover(thread)
        if self.group and self.group.lost_rank:
            raise JobError("failed", str(self.fault))
        raise failure

    async def _recover(self, thread: StepThread) -> None:
        if thread is self._encoder:
            return  # the device, and the other ranks, are at the next job by now
        if self.group:
            await asyncio.sleep(WATCH_EVERY_S)  # time for a rank that caused this to be seen dead
            self._fault = "The group's ranks are out of step."
        elif not await thread.call(_free_memory):
            self._fault = "CUDA cannot go on after this error."


def _cuda() -> Any:
    """torch.cuda, if the model uses it."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _free_memory() -> bool:
    """False after an error that CUDA repeats for as long as the process lives."""
    gc.collect()
    try:
        if cuda := _cuda():
            cuda.synchronize()
            cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def _trim_heap() -> None:
    """Pictures of many sizes leave holes in glibc's heap, which it keeps until asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
