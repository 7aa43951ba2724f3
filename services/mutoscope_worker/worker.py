"""Claim, run, reply."""

import asyncio
import faulthandler
import logging
import os
import secrets
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from nats.errors import Error as NatsError

from mutoscope.bus.link import Link
from mutoscope.bus.metrics import seconds
from mutoscope.bus.service import Service
from mutoscope.bus.settings import Settings
from mutoscope.bus.tasks import end_task
from mutoscope.bus.tracing import tracer
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.models.job import geometry_of
from mutoscope.models.params import params_schema
from mutoscope.models.reporter import Reporter
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import (
    Advance,
    Assignment,
    Attempt,
    Hello,
    ModelInfo,
    Outcome,
    Start,
)
from mutoscope.protocol.public import Problem, ServiceStatus
from mutoscope.traffic.claims import REPORT_EVERY_S, START_TIMEOUT_S, Claims, delivery_timeout_s
from mutoscope.traffic.liveness import PROBE_EVERY_S
from mutoscope_worker.engine import Engine

log = logging.getLogger(__name__)

FROZEN_S = 30.0
WORK = seconds("work.duration", "A worker's time on each job.")


class Work:
    """An attempt in hand. `tell` is called from the model's thread."""

    def __init__(self, assignment: Assignment, tell: Callable[[Advance], None]) -> None:
        self.assignment, attempt = assignment, assignment.attempt
        self.reporter = Reporter(self._on_progress)
        self.is_recalled = self.is_watched = False
        self.done = asyncio.Event()
        self.latest: Advance | None = None
        self._attempt, self._tell = attempt, tell

    def _on_progress(self, stage: str, fraction: float) -> None:
        advance = Advance(self._attempt, stage, fraction)
        if self.is_watched:
            self._tell(advance)
        else:
            self.latest = advance


class Worker(Service):
    name = "worker"

    def __init__(self, link: Link, settings: Settings) -> None:
        super().__init__(link, settings)
        self._engine = Engine(settings)
        self._claims = Claims[Work](link.address, settings.name, lambda: secrets.token_hex(8))
        self._held = self._claims.held

    @property
    def is_serving(self) -> bool:
        return super().is_serving and not self._claims.is_leaving

    async def start(self) -> None:
        link = self.link
        log.info("Loading and warming up the model %s.", self.settings.model)
        loading = link.spawn(self._keep_announcing(ModelInfo(self.settings.name, {}, loading=True)))
        try:
            await self._engine.warm_up()
        except MutoscopeError as error:
            if self._engine.running:
                log.error("%s", error)
                os._exit(1)
            raise
        finally:
            end_task(loading)
        model = self._engine.model
        self._info = ModelInfo(self.settings.name, params_schema(model), geometry_of(model))
        await link.serve(subjects.ASSIGN, link.address, self._on_assignment)
        await link.serve(subjects.PROBE, link.address, self._on_probe)
        await link.serve(subjects.DROP, link.address, self._on_drop)
        await link.serve(subjects.DRAIN, link.address, self._on_drain)
        await link.serve(subjects.RECALL, link.address, self._on_recall)
        await link.serve(subjects.RELOAD, link.address, self._on_reload)
        await link.serve(subjects.HELLO, self.region, self._announce)
        self._claims.has_quick_tier = bool(model.setup.quick)
        self._claims.claim()
        await self._announce(Hello())
        link.spawn(self._keep_reporting())

    async def stop(self) -> None:
        """Withdraws the claim, and finishes the job in hand or, after the grace, hands it back."""
        self._claims.leave()
        await self._report()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.settings.grace_s):
                for work in list(self._held.values()):
                    await work.done.wait()
        for attempt, work in list(self._held.items()):
            log.info("Handing a job back, as %g s have passed.", self.settings.grace_s)
            with suppress(NatsError):
                outcome = Outcome(attempt, self.link.address, handed_back=True)
                await self.link.ask(subjects.OUTCOME, attempt.gateway, outcome)
            work.reporter.cancelled.set()
        if self._engine.running or self._engine.group:
            os._exit(0)  # a thread cannot be stopped, and a normal exit would wait for it

    def status(self) -> ServiceStatus:
        status = super().status()
        status.models = [self.settings.name]
        if self._claims.is_leaving:
            status.state = "stopping"
        elif self._claims.is_drained:
            status.state = "draining" if self._held else "drained"
        elif self.ready:
            status.state = "busy" if self._claims.is_busy else "idle"
        status.jobs = len(self._held)
        return status

    async def _announce(self, _: Hello) -> None:
        await self.link.tell(subjects.MODELS, self.region, self._info)
        await self._report()

    async def _keep_announcing(self, info: ModelInfo) -> None:
        """So that no gateway takes a model that loads sooner for the fleet's only one."""
        while True:
            await self.link.tell(subjects.MODELS, self.region, info)
            await asyncio.sleep(REPORT_EVERY_S)

    async def _keep_reporting(self) -> None:
        while True:
            # A model that hangs with the GIL stops this loop too. Then a C thread ends the process.
            faulthandler.dump_traceback_later(FROZEN_S, exit=True)
            await asyncio.sleep(REPORT_EVERY_S)
            if fault := self._engine.fault:
                self._start_afresh(fault)
            await self._announce(Hello())

    async def _report(self) -> None:
        report = self._claims.report(self._engine.model.expected_s, time.monotonic())
        await self.link.tell(subjects.REPORT, self.region, report)

    async def _on_assignment(self, assignment: Assignment) -> bool:
        attempt, loop = assignment.attempt, asyncio.get_running_loop()

        def tell(advance: Advance) -> None:
            loop.call_soon_threadsafe(self.link.spawn, self._advance(advance))

        work = Work(assignment, tell)
        if not self._claims.accept(assignment, work, time.monotonic()):
            return False
        is_new = self._held[attempt] is work
        if not (is_new and assignment.alone):  # so that other routers know that the claim is spent
            self.link.spawn(self._report())
        if is_new:
            self.link.spawn(self._work(attempt))
        return True

    async def _advance(self, advance: Advance) -> None:
        await self.link.tell(subjects.ADVANCE, advance.attempt.gateway, advance)

    async def _on_probe(self, attempt: Attempt) -> bool:
        if (work := self._held.get(attempt)) and (advance := work.latest):
            await self._advance(advance)
        return work is not None

    async def _on_drop(self, attempt: Attempt) -> bool:
        if work := self._held.get(attempt):
            work.reporter.cancelled.set()
            await work.done.wait()
        return True

    async def _on_recall(self, _: None) -> None:
        if work := self._claims.recall():
            work.is_recalled = True
            work.reporter.cancelled.set()

    async def _on_reload(self, _: None) -> bool:
        self._start_afresh("A rollout has reached this worker.")
        return True

    def _start_afresh(self, cause: str) -> None:
        """In the same process, so that it needs no supervisor. Its jobs end first."""

        async def restart() -> None:
            await self._report()
            while self._held:
                await asyncio.sleep(0.02)
            with suppress(NatsError):
                await self.link.nats.flush(1)
            if self._engine.group:
                self._engine.group.disband()
            if not self.stopping:
                os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])

        if not self._claims.is_leaving:
            log.warning("%s Starting afresh.", cause)
            self._claims.leave()
            self.link.spawn(restart())

    async def _on_drain(self, on: bool) -> bool:
        self._claims.drain(on)
        await self._report()
        return on

    async def _work(self, attempt: Attempt) -> None:
        work, outcome = self._held[attempt], None
        watching = self.link.spawn(self._cancel_if_unwanted(attempt, work.reporter))

        async def free(succeeded: bool = True) -> None:
            if fault := self._engine.fault:
                self._start_afresh(fault)
            if (took_s := self._claims.free(attempt, succeeded, time.monotonic())) is not None:
                await self._report()
                WORK.record(took_s, {"region": self.region, "model": self.settings.name})

        try:
            with tracer.start_as_current_span("run", attributes={"worker": self.link.address}):
                try:
                    outcome = await self._run(attempt, work, free)
                finally:
                    # Claim first: the caller's next job must not find this worker still busy.
                    await free(bool(outcome and outcome.output))
                if outcome and work.is_recalled and not outcome.output:
                    outcome = Outcome(attempt, self.link.address, handed_back=True)
                if outcome and (work.is_recalled or not work.reporter.cancelled.is_set()):
                    await self._deliver(outcome, watching)
        finally:
            end_task(watching)
            self._held.pop(attempt).done.set()

    async def _run(
        self, attempt: Attempt, work: Work, on_free: Callable[[], Awaitable[None]]
    ) -> Outcome | None:
        """None if the gateway did not grant the start."""
        me, model, assignment = self.link.address, self._engine.model, work.assignment
        quick = assignment.quick and self._claims.has_quick_tier
        start = Start(attempt, me, model.version, quick, assignment.expected_s)
        try:
            job = await self.link.ask(subjects.START, attempt.gateway, start, START_TIMEOUT_S)
        except NatsError:
            job = None
        if job is None:
            return None
        work.is_watched = job.watched
        try:
            output = await self._engine.run(job, work.reporter, on_free)
        except JobError as error:
            log.info("Job %r ended as %s.", job.job_id, error.code)
            return Outcome(attempt, me, problem=Problem.of(error))
        log.info("Job %r took %.3f s.", job.job_id, output.timings["work_s"])
        return Outcome(attempt, me, output=output)

    async def _deliver(self, outcome: Outcome, watching: asyncio.Task[None]) -> None:
        """Until the gateway answers, or `watching` finds that it no longer wants the attempt."""
        timeout_s = delivery_timeout_s(len(outcome.output.video) if outcome.output else 0)
        while True:
            try:
                await self.link.ask(subjects.OUTCOME, outcome.attempt.gateway, outcome, timeout_s)
                return
            except NatsError:
                if (await asyncio.wait([watching], timeout=PROBE_EVERY_S))[0]:
                    return

    async def _cancel_if_unwanted(self, attempt: Attempt, reporter: Reporter) -> None:
        """The gateway may die, or give the job to another, without a word reaching us."""
        await self.link.until_lost(subjects.PROBE, attempt.gateway, attempt)
        reporter.cancelled.set()
