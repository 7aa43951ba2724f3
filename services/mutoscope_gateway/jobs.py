"""The I/O around `traffic.job`: does each job's actions, and hands it its workers' messages."""

import asyncio
import io
import logging
import secrets
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from random import Random
from typing import IO, Any, cast

from nats.errors import Error as NatsError
from nats.errors import NoRespondersError
from opentelemetry import context, trace

from mutoscope.bus.connection import fits_as_json
from mutoscope.bus.link import Link
from mutoscope.bus.object_store import ObjectStore
from mutoscope.bus.settings import Settings
from mutoscope.bus.tracing import trace_id, tracer
from mutoscope.errors import JobError
from mutoscope.ledger.jobs import Recorder
from mutoscope.protocol import subjects
from mutoscope.protocol.ids import is_user
from mutoscope.protocol.internal import (
    Advance,
    Attempt,
    JobInput,
    JobOutput,
    Outcome,
    Save,
    Start,
    Stop,
)
from mutoscope.protocol.jobs import BUS_CALLER, JobRecord
from mutoscope.protocol.public import AnimateRequest, AnimateResult, Ending, Problem, Progress
from mutoscope.traffic import job as machine
from mutoscope.traffic.job import Job
from mutoscope.traffic.liveness import PROBE_EVERY_S, Probed
from mutoscope.traffic.steering import Steering
from mutoscope_gateway.admission import Admission, choose_seed
from mutoscope_gateway.catalogue import Catalogue
from mutoscope_gateway.checkpoints import page_out
from mutoscope_gateway.history import JobHistory
from mutoscope_gateway.idempotency import KEEP_S, JobIds
from mutoscope_gateway.stats import Stats

log = logging.getLogger(__name__)

CANCEL_SEARCH_S = 0.3
DECODE_AFTER_S = 0.25
STORE_AGAIN_S, LEAST_STORE_S = 1.0, 10.0

Keep = Callable[[IO[bytes]], Awaitable[None]]


@dataclass
class _Task:
    """What the coroutine that runs a job shares with the handlers of its messages."""

    job: Job
    on_change: Callable[[], None]
    keep: Keep | None
    video: IO[bytes] | None = None  # that is to be kept
    parent: context.Context = field(default_factory=context.get_current)
    waiting: trace.Span | None = None
    doing: tuple[machine.Action, Callable[[], object]] | None = None  # and what interrupts it


async def _pause(task: _Task, action: machine.Action) -> None:
    """Before a probe. Most jobs end in one, and to cancel a sleep would cost more."""
    loop = asyncio.get_running_loop()
    over = loop.create_future()

    def end() -> None:
        if not over.done():
            over.set_result(None)

    task.doing, timer = (action, end), loop.call_later(PROBE_EVERY_S, end)
    await over
    timer.cancel()


def watch(job: Job, on_progress: Callable[[Progress], None]) -> Callable[[], None]:
    """An `on_change` for `Jobs.run` that passes each new progress on."""
    job.is_watched, told = True, job.progress

    def on_change() -> None:
        nonlocal told
        if told is not job.progress:
            on_progress(told := job.progress)

    return on_change


class Jobs:
    def __init__(
        self,
        link: Link,
        jetstream: Link,
        settings: Settings,
        recorder: Recorder | None,
        history: JobHistory | None,
    ) -> None:
        self.link, self._region = link, settings.region
        self.steering = Steering(self._region, settings.config, Random(), time.monotonic())
        self._files = ObjectStore(settings.nats_url, self._region, subjects.SERVICE_INBOX)
        self.catalogue = Catalogue(settings.default_model, self.steering.cold_starts)
        self.admission = Admission(self.catalogue, self.steering, self._files, settings)
        self.ids = JobIds(jetstream.nats, self._region, self._files)
        self.stats = Stats(self._region)
        self._recorder, self._history, self._outage_s = recorder, history, settings.outage_s
        self._tasks: dict[str, _Task] = {}
        self._handed_on: set[Attempt] = set()  # whose workers must not hear that we let go
        # A video counts against the memory for transfers only once it is here.
        self._fetching = asyncio.Semaphore(4)

    @property
    def held(self) -> list[Job]:
        return [task.job for task in self._tasks.values()]

    async def open(self) -> None:
        link = self.link
        await link.serve(subjects.START, link.address, self._on_start)
        await link.serve(subjects.ADVANCE, link.address, self._on_advance)
        await link.serve(subjects.SAVE, link.address, self._on_save)
        await link.serve(subjects.OUTCOME, link.address, self._on_outcome)
        await link.serve(subjects.PROBE, link.address, self._on_probe)
        await link.serve(subjects.OWNS, link.address, self._on_owns)
        await link.serve(subjects.PEEK, link.address, self._on_peek)
        await link.serve(subjects.STOP, subjects.EVERYWHERE, self.cancel)

    def new_record(self, request: AnimateRequest, caller: str) -> JobRecord:
        entry, now = secrets.token_hex(12), datetime.now(UTC)
        gateway = self.link.address
        return JobRecord.of(request, entry, caller, self._region, gateway, trace_id(), now)

    def new(self, request: AnimateRequest, caller: str) -> Job:
        return self.resume(request, self.new_record(request, caller))

    def resume(self, request: AnimateRequest, record: JobRecord, age_s: float = 0.0) -> Job:
        name, seed = secrets.token_hex(8), choose_seed(request)
        return Job(
            request, record, self.steering, name, seed, time.monotonic(), age_s, self._outage_s
        )

    async def run(
        self, job: Job, on_change: Callable[[], None] | None = None, keep: Keep | None = None
    ) -> Ending:
        """Sees a job through to its ending. `on_change` is called after each of its events.

        With `keep`, that gets the video, as a file, and the ending has none.
        """
        task = self._tasks[job.name] = _Task(job, on_change or (lambda: None), keep)
        record, loop, timeout_s = job.record, asyncio.get_running_loop(), job.request.timeout_s
        left_s = timeout_s - job.elapsed_s(time.monotonic())
        timers = [
            loop.call_later(max(left_s, 0), lambda: self.stop(job, JobError.timed_out(timeout_s))),
            loop.call_later(DECODE_AFTER_S, lambda: self.link.spawn(self._decode_if_waiting(job))),
        ]
        token = self._history.begin() if self._history and is_user(record.user) else None
        try:
            while not isinstance(action := job.action, machine.Reply):
                await self._advance(task, action)
        finally:
            del self._tasks[job.name]
            if not record.is_open:
                job.checkpoint = None
            for timer in timers:
                timer.cancel()
            if task.video:
                task.video.close()
        if record.status == "succeeded" and job.request.job_id and not job.lost_bucket:
            record.video_expires_at = datetime.now(UTC) + timedelta(seconds=KEEP_S)
            self.note(job)
        if self._history and token and record.status == "succeeded":  # and not a repeat
            self._history.finish(record, token)
        self.stats.ended(job, action.ending)
        return action.ending

    async def _advance(self, task: _Task, action: machine.Action) -> None:
        job = task.job
        if isinstance(action, machine.Probe | machine.Join):
            await _pause(task, action)
        if not isinstance(action, machine.REPLACEABLE):
            result = await self._do(task, action)
        elif action is job.action:
            with suppress(TimeoutError):  # which comes only if `_changed` finds it replaced
                async with asyncio.timeout(None) as scope:
                    task.doing = action, partial(scope.reschedule, 0)
                    result = await self._do(task, action)
        task.doing = None
        if action is not job.action:
            return self._changed(task)
        job.advance(action, result, time.monotonic())
        if isinstance(action, machine.Probe):
            if isinstance(job.action, machine.Probe):
                return None
            log.warning("Lost %s, which held job %r.", action.process, job.record.job_id)
        self._changed(task)

    async def _do(self, task: _Task, action: machine.Action) -> object:
        link, job, record = self.link, task.job, task.job.record
        try:
            match action:
                case machine.Inspect():
                    return await self.admission.inspect(job.request, record.caller)
                case machine.Plan(photo):
                    plan = await self.admission.plan(job.request, photo)
                    if not record.background:  # that was screened before it was stored
                        await self.admission.screen(job.request, record.caller)
                    return plan
                case machine.Swap():
                    return await self.ids.swap(record.caller, record.job_id, action)
                case machine.Read():
                    return await self.ids.read(record.caller, record.job_id)
                case machine.Join(owner):
                    return await link.probe(subjects.OWNS, owner.gateway, owner.job)
                case machine.Adopt(key, delay_s):
                    await asyncio.sleep(delay_s)
                    return await link.try_asking(subjects.ADOPT, key, job.attempt)
                case machine.Wait(step):
                    with tracer.start_as_current_span("back off" if step.repeat else "delay"):
                        await asyncio.sleep(step.delay_s)
                case machine.Send():
                    return await self._send(action)
                case machine.Probe(process):
                    return await link.probe(subjects.PROBE, process, job.attempt)
                case machine.Drop(process):
                    with suppress(NatsError):
                        await link.ask(subjects.DROP, process, job.attempt, machine.DROP_TIMEOUT_S)
                case machine.Store(output):
                    if screening := self.admission.screening:
                        video = task.video or io.BytesIO(output.video)
                        await screening.check_video(job.request, record.caller, video)
                    if task.keep and task.video:
                        await task.keep(task.video)
                    else:
                        return await self._store(job, output)
        except JobError as error:
            return Problem.of(error)
        except Exception as error:
            log.exception("Job %r met a fault in the gateway.", record.job_id)
            problem = Problem("failed", f"The gateway failed: {type(error).__name__}.", None)
            job.abort(problem, time.monotonic())
        return None

    def _changed(self, task: _Task) -> None:
        job = task.job
        if task.doing and task.doing[0] is not job.action:
            task.doing[1]()
            task.doing = None
        if not job.is_placed or job.worker:
            if task.waiting:
                task.waiting.end()
                task.waiting = None
        elif not task.waiting:
            task.waiting = tracer.start_span("wait", task.parent)
        self.note(job)
        task.on_change()

    def note(self, job: Job) -> None:
        if self._recorder and job.is_admitted and not job.record.background:
            self._recorder.note(job.record)

    def stop(self, job: Job, reason: JobError) -> None:
        job.stop(Problem.of(reason), time.monotonic())
        if task := self._tasks.get(job.name):
            self._changed(task)

    def named(self, name: Stop) -> list[Job]:
        wanted = (name.caller, name.job_id)
        return [job for job in self.held if (job.record.caller, job.record.job_id) == wanted]

    async def cancel(self, name: Stop) -> bool:
        """Every gateway is asked. One that has the job says so before any can say no."""
        until_s = time.monotonic() + CANCEL_SEARCH_S
        # The request itself may be only a moment behind.
        while not (found := self.named(name)) and time.monotonic() < until_s:
            await asyncio.sleep(0.02)
        for job in found:
            self.stop(job, JobError.cancelled())
        return bool(found)

    async def hand_on(self) -> None:
        """Leaves running jobs for another gateway to adopt, and tells all callers to come again."""
        reason = Problem("overloaded", "The gateway is shutting down. Send again.", 1.0)
        for task in list(self._tasks.values()):
            task.job.hand_on(reason, time.monotonic())
            if task.job.is_handed_on:
                self._handed_on.add(task.job.attempt)
            self._changed(task)
        until_s = time.monotonic() + machine.DROP_TIMEOUT_S + 0.2
        while self._tasks and time.monotonic() < until_s:
            await asyncio.sleep(0.02)

    async def video_of(self, result: AnimateResult) -> bytes:
        if result.video:
            return result.video
        try:
            async with self._fetching:
                return await self._files.get(result.video_ref or "")
        except NatsError as error:
            raise JobError("overloaded", "The video's object store is away.", 2.0) from error

    def _on_start(self, start: Start) -> JobInput | None:
        if not (task := self._tasks.get(start.attempt.job)):
            return None
        if granted := task.job.on_start(start, time.monotonic()):
            granted.lend = task.keep is not None
        self._changed(task)
        return granted

    def _on_advance(self, advance: Advance) -> None:
        if task := self._tasks.get(advance.attempt.job):
            task.job.on_advance(advance, time.monotonic())
            task.on_change()

    async def _on_save(self, save: Save) -> bool:
        if not ((task := self._tasks.get(save.attempt.job)) and task.job.holds(save.attempt)):
            return False  # before its state is pulled
        with suppress(OSError, NatsError):  # the job then goes on with the checkpoint that it has
            if save.loan:
                save.checkpoint.state = cast(bytes, await self.link.pull(save.loan))
            await page_out(save.checkpoint)
            if task.job.on_save(save):
                task.on_change()
                return True
        return False

    def _on_outcome(self, outcome: Outcome) -> Coroutine[Any, Any, bool] | bool:
        if not (task := self._tasks.get(outcome.attempt.job)):
            return False
        if task.keep and outcome.output and task.job.holds(outcome.attempt):
            return self._count_with_video(task, outcome)
        return self._count(task, outcome)

    def _count(self, task: _Task, outcome: Outcome, video: IO[bytes] | None = None) -> bool:
        if counted := task.job.on_outcome(outcome, time.monotonic()):
            task.video = video
        self._changed(task)
        return counted

    async def _count_with_video(self, task: _Task, outcome: Outcome) -> bool:
        with ExitStack() as files:
            try:
                video = files.enter_context(tempfile.TemporaryFile())
                await self._spool(outcome, video)
            except (OSError, NatsError) as error:  # the worker sends it again
                log.warning("Cannot take the video of job %r: %s", task.job.record.job_id, error)
                return False
            if counted := self._count(task, outcome, video):
                files.pop_all()
            return counted

    async def _spool(self, outcome: Outcome, file: IO[bytes]) -> None:
        if outcome.loan:
            async for chunk in self.link.chunks(outcome.loan):
                file.write(chunk)
        elif outcome.output:
            file.write(outcome.output.video)
        file.flush()

    def _on_probe(self, attempt: Attempt) -> bool:
        task = self._tasks.get(attempt.job)
        return attempt in self._handed_on or bool(task and task.job.holds(attempt))

    def _on_owns(self, name: str) -> bool:
        return name in self._tasks

    def _on_peek(self, entry: str) -> Progress | None:
        found = (job for job in self.held if job.record.entry == entry)
        return next((job.progress_at(time.monotonic()) for job in found), None)

    async def _send(self, send: machine.Send) -> object:
        try:
            timeout_s = machine.OFFER_TIMEOUT_S
            return await self.link.ask(subjects.OFFER, send.region, send.offer, timeout_s)
        except NatsError as error:
            return Probed.GONE if isinstance(error, NoRespondersError) else Probed.SILENT

    async def _store(self, job: Job, output: JobOutput) -> object:
        """A caller on the bus has no other way to its video, so for that one it tries again, for
        as long as it would take to make the video anew."""
        is_for_the_bus, video = job.record.caller == BUS_CALLER, output.video
        if not (is_for_the_bus or job.request.job_id) or fits_as_json(self.link.nats, len(video)):
            return None
        until_s = time.monotonic() + max(output.timings.get("work_s", 0.0), LEAST_STORE_S)
        too_many = f"The video has {len(video):,} bytes, too many for one message"
        while True:
            try:
                return await self._files.put(video)
            except NatsError as error:
                log.warning("Cannot store the video of job %r: %s", job.record.job_id, error)
            if not is_for_the_bus:
                return machine.BUCKET_AWAY
            if not self._files.was_created:
                advice = "Ask for a smaller `size` or fewer `frames`."
                raise JobError("too_large", f"{too_many}, and the bus has no JetStream. {advice}")
            if job.stopped:
                return job.stopped
            if time.monotonic() >= until_s:
                cause = (
                    "JetStream cannot store it now. Its disk may be full. HTTP does not need it."
                )
                raise JobError("overloaded", f"{too_many}, and {cause}", LEAST_STORE_S)
            await asyncio.sleep(STORE_AGAIN_S)

    async def _decode_if_waiting(self, job: Job) -> None:
        """A worker finds a damaged picture at once. If none is free, the caller should not wait."""
        while isinstance(job.action, machine.Inspect):
            await asyncio.sleep(DECODE_AFTER_S)
        if job.worker is None and not isinstance(job.action, machine.Reply | machine.Join):
            try:
                await self.admission.decode(job.request)
            except JobError as error:
                self.stop(job, error)
