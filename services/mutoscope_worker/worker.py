"""Claim, run, reply."""

import asyncio
import faulthandler
import logging
import os
import secrets
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from msgspec.structs import replace
from nats.errors import Error as NatsError

from mutoscope.bus.link import Link
from mutoscope.bus.metrics import Batch, seconds
from mutoscope.bus.rollout_board import RolloutBoard
from mutoscope.bus.service import Service
from mutoscope.bus.settings import Settings
from mutoscope.bus.tasks import end_task
from mutoscope.bus.tracing import tracer
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.models.interface import Model
from mutoscope.models.job import geometry_of
from mutoscope.models.own_class import code_of
from mutoscope.models.params import params_schema
from mutoscope.models.reporter import sendable
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import (
    Assignment,
    Attempt,
    Hello,
    ModelInfo,
    Outcome,
    Start,
)
from mutoscope.protocol.public import Problem
from mutoscope.protocol.rollouts import Rollout
from mutoscope.protocol.status import ServiceStatus
from mutoscope.traffic.claims import REPORT_EVERY_S, Claims
from mutoscope.traffic.rollouts import Rollouts, fail
from mutoscope.traffic.verdicts import MAX_CAUSE_CHARACTERS
from mutoscope_worker.engine import Engine
from mutoscope_worker.kept import KeptVersions, Recipe
from mutoscope_worker.source import Source
from mutoscope_worker.time_left import TimeLeft
from mutoscope_worker.versions import Restart, Versions
from mutoscope_worker.work import Work

log = logging.getLogger(__name__)

GRACE_S, HAND_BACK_S = 25.0, 4.0  # Kubernetes kills a process 30 s after its SIGTERM
LEAST_FROZEN_S, LEAST_FROZEN_LOADING_S = 30.0, 300.0
FOLLOW_EVERY_S, KEEPING_S = 0.25, 2.0
WORK = Batch(
    seconds("work.duration", "A worker's time on each job."), "region", "model", "model_version"
)


class Worker(Service):
    name = "worker"

    def __init__(self, link: Link, settings: Settings) -> None:
        super().__init__(link, settings)
        self._source = Source(settings.model, settings.setup)
        self._kept_versions = KeptVersions(settings.name, self._source)
        self._versions = Versions(self._kept_versions)
        self._board = RolloutBoard(link, settings.nats_url, Rollouts())
        self._engine: Engine | None = None
        self._claims = Claims[Work](link.address, settings.name, lambda: secrets.token_hex(8))
        self._held = self._claims.held
        self._info = ModelInfo(settings.name, {}, loading=True, worker=link.address)
        self._restart: Restart | None = None
        self._last_pace: TimeLeft | None = None

    @property
    def _rollout(self) -> Rollout | None:
        return self._board.rollouts.latest.get(self.settings.name)

    @property
    def is_serving(self) -> bool:
        return super().is_serving and not self._claims.is_leaving

    async def start(self) -> None:
        link = self.link
        await self._board.open()
        if not self._rollout:  # the routers may be starting too
            await self._board.sync()
        await asyncio.to_thread(self._versions.choose, self._rollout)
        await link.serve(subjects.RELOAD, link.address, self._on_reload)
        await link.serve(subjects.DIFFERS, link.address, self._on_differs)
        link.spawn(self._keep_to_rollout())
        began_s = time.monotonic()
        model = await self._load()
        self._claims.model_version = model.version
        self._info = ModelInfo(
            self.settings.name, params_schema(model), geometry_of(model),
            worker=link.address, model_version=model.version,
        )  # fmt: skip
        await link.serve(subjects.ASSIGN, link.address, self._on_assignment)
        await link.serve(subjects.PROBE, link.address, self._on_probe)
        await link.serve(subjects.DROP, link.address, self._on_drop)
        await link.serve(subjects.DRAIN, link.address, self._on_drain)
        await link.serve(subjects.RECALL, link.address, self._on_recall)
        await link.serve(subjects.HELLO, self.region, self._announce)
        self._claims.load_s = time.monotonic() - began_s
        self._claims.has_quick_tier = bool(model.setup.quick)
        self._claims.claim()
        await self._announce(Hello())
        link.spawn(self._keep_reporting())

    async def _load(self) -> Model:
        versions = self._versions
        log.info(
            "Loading and warming up the model %s.",
            versions.kept.spec if versions.kept else self.settings.model,
        )
        self._info.is_untried = versions.is_untried
        announcing = self.link.spawn(self._keep_announcing())
        await self._tell_loading()
        try:
            recipe = versions.kept or Recipe(*self._source.read())
            self._engine = engine = Engine(self.settings, recipe)
            modules = {} if versions.kept else code_of(engine.found)
            await engine.warm_up()
            if not versions.kept:
                await self._keep(replace(recipe, modules=modules), engine)
        except Exception as error:
            await self._fail(error)
        finally:
            end_task(announcing)
            faulthandler.cancel_dump_traceback_later()
        return engine.model

    async def _keep(self, recipe: Recipe, engine: Engine) -> None:
        """Large weights are copied while the worker serves."""
        rollout, model = self._rollout, engine.model
        needed = [each for each in (rollout.old, rollout.new) if each] if rollout else []
        arguments = (recipe, model, self._versions.stamp, needed)
        keeping = threading.Thread(target=self._kept_versions.keep, args=arguments, daemon=True)
        keeping.start()
        await asyncio.to_thread(keeping.join, KEEPING_S)

    async def _fail(self, error: Exception) -> NoReturn:
        """A worker that a command restarted may have no supervisor, so it waits for the next."""
        versions, rollout, is_known = (
            self._versions,
            self._rollout,
            isinstance(error, MutoscopeError),
        )
        cause = str(error) if is_known else f"{type(error).__name__}: {error}"
        versions.failure = self._info.failure = sendable(cause)[:MAX_CAUSE_CHARACTERS]
        await self._tell_loading()
        restart = versions.restart or Restart()
        is_canary = rollout is not None and rollout.state == "canary"
        if not (restart.withdrawal or restart.is_rollout):
            if self._engine and self._engine.running:
                log.error("%s", error)
                os._exit(1)
            raise error
        log.error("The warm-up failed: %s", error, exc_info=None if is_known else error)
        if rollout and is_canary and restart.is_rollout:
            cause = f"Its warm-up failed: {versions.failure}"
            await self._board.publish(fail(rollout, cause, time.time()))
        stamp = partial(self._kept_versions.stamp, rollout.current if rollout else None)
        while True:
            await asyncio.sleep(REPORT_EVERY_S)
            if not self._restart and await asyncio.to_thread(stamp) != versions.stamp:
                self._start_afresh("The model's files have changed.", Restart(is_rollout=True))

    async def stop(self) -> None:
        """Withdraws the claim, and finishes the job in hand or, after the grace, hands it back."""
        self._claims.leave()
        await self._give_up_loading()
        await self._report()
        grace_s = GRACE_S if self.settings.grace_s is None else self.settings.grace_s
        await self.wait_for(lambda: not self._held, grace_s)
        for attempt, work in list(self._held.items()):
            log.info("Handing a job back, as the worker must stop.")
            with suppress(TimeoutError):
                async with asyncio.timeout(HAND_BACK_S):
                    await work.send(Outcome(attempt, self.link.address, handed_back=True))
            work.reporter.cancelled.set()
        if self._engine and (self._engine.running or self._engine.group):
            os._exit(0)  # a thread cannot be stopped, and Python must not end beneath it

    def status(self) -> ServiceStatus:
        status = super().status()
        status.models = [self.settings.name]
        if self._claims.is_leaving:
            status.state = "stopping"
        elif self._claims.is_drained:
            status.state = "draining" if self._held else "drained"
        elif self.ready:
            status.state = "busy" if self._claims.is_busy else "idle"
        status.jobs, status.model_version = len(self._held), self._claims.model_version
        if failure := self._versions.failure:
            status.failures = {self.settings.name: failure}
        return status

    async def _announce(self, _: Hello) -> None:
        self._info.load_s = self._claims.load_s
        self._info.leaving = self._claims.is_leaving or self._claims.is_drained
        await self.link.tell(subjects.MODELS, self.region, self._info)
        await self._report()

    async def _keep_announcing(self) -> None:
        """So that no gateway takes a model that loads sooner for the fleet's only one."""
        began_s = time.monotonic()
        while True:
            frozen_s = max(self.settings.stall_s, LEAST_FROZEN_LOADING_S)
            faulthandler.dump_traceback_later(frozen_s, exit=True)
            await asyncio.sleep(REPORT_EVERY_S)
            self._info.load_s = time.monotonic() - began_s
            await self.link.tell(subjects.MODELS, self.region, self._info)

    async def _tell_loading(self) -> None:
        """At once, as the process may be about to end."""
        await self.link.tell(subjects.MODELS, self.region, self._info)
        await self._flush()

    async def _give_up_loading(self) -> None:
        """Or its silence would pass for a crash."""
        if self._info.loading:
            self._info.is_untried = False
            await self._tell_loading()

    async def _flush(self) -> None:
        with suppress(NatsError):
            await self.link.nats.flush(1)

    async def _keep_to_rollout(self) -> None:
        """Also while the model loads, as that may never end."""
        seen: object = None
        while True:
            version, rollout = self._claims.model_version, self._rollout
            is_free = not self._claims.is_drained  # a restart would end its drain
            if rollout and is_free and seen != (seen := (rollout, version, self._versions.failure)):
                way_back = partial(self._versions.way_back, rollout, version, self.link.address)
                if restart := await asyncio.to_thread(way_back):
                    self._start_afresh(f"The fleet is going back to {rollout.old}.", restart)
            await asyncio.sleep(FOLLOW_EVERY_S)

    async def _keep_reporting(self) -> None:
        while True:
            # A model that hangs with the GIL stops this loop too. Then a C thread ends the process.
            faulthandler.dump_traceback_later(max(self.settings.stall_s, LEAST_FROZEN_S), exit=True)
            await asyncio.sleep(REPORT_EVERY_S)
            self._restart_after_fault()
            await self._announce(Hello())

    async def _report(self) -> None:
        if self._engine and not self._info.loading:
            report = self._claims.report(self._engine.model.expected_s, time.monotonic())
            await self.link.tell(subjects.REPORT, self.region, report)

    def _on_assignment(self, assignment: Assignment) -> bool:
        work = Work(self.link, self._claims, assignment)
        if not self._claims.accept(assignment, work, time.monotonic()):
            return False
        is_new = self._held[assignment.attempt] is work
        if not (is_new and assignment.alone):  # so that other routers know that the claim is spent
            self.link.spawn(self._report())
        if is_new:
            self.link.spawn(self._work(work))
        return True

    async def _on_probe(self, attempt: Attempt) -> bool:
        if work := self._held.get(attempt):
            await work.tell_progress()
        return work is not None

    async def _on_drop(self, attempt: Attempt) -> bool:
        if work := self._held.get(attempt):
            work.reporter.cancelled.set()
            await work.done.wait()
        return True

    async def _on_recall(self, _: None) -> None:
        if work := self._claims.recall():
            work.reporter.yielding.set()
            await self._report()  # so that other routers recall other workers

    async def _on_reload(self, _: None) -> bool:
        self._start_afresh("A rollout has reached this worker.", Restart(is_rollout=True))
        return True

    async def _on_differs(self, version: str) -> bool | None:
        return await asyncio.to_thread(self._kept_versions.differs, version)

    def _restart_after_fault(self) -> None:
        if self._engine and (fault := self._engine.fault) and not self._restart:
            self._start_afresh(fault, Restart(self._claims.model_version))

    def _start_afresh(self, cause: str, restart: Restart) -> None:
        """In the same process, so that it needs no supervisor. Its jobs end first."""
        log.warning("%s Starting afresh.", cause)
        self._restart = restart
        if not self._claims.is_leaving:
            self._claims.leave()
            self.link.spawn(self._restart_when_free())

    async def _restart_when_free(self) -> None:
        await self.tell_presence()
        await self._report()
        while self._held:
            await asyncio.sleep(0.02)
        assert self._restart
        engine, rollout = self._engine, self._rollout
        if self.stopping:
            return
        is_wanted = rollout and rollout.is_withdrawn and rollout.old == self._claims.model_version
        if is_wanted and self._restart.is_rollout and engine and not engine.fault:
            log.info("The rollout was withdrawn meanwhile, so this worker stays as it is.")
            self._restart, self._claims.is_leaving = None, False
            return self._claims.claim()
        await self._give_up_loading()
        await self._flush()
        if engine and engine.group:
            engine.group.disband()
        if not self.stopping:
            self._versions.start_afresh(self._restart)

    async def _on_drain(self, on: bool) -> bool:
        self._claims.drain(on)
        await self._report()
        return on

    async def _work(self, work: Work) -> None:
        async def free(succeeded: bool = True) -> None:
            self._restart_after_fault()
            if (took_s := self._claims.free(work.attempt, succeeded, time.monotonic())) is not None:
                await self._report()
                WORK.add(took_s, self.region, *facts.values())

        outcome = None
        facts = {"model": self.settings.name, "model_version": self._claims.model_version or ""}
        try:
            with tracer.start_as_current_span(
                "run", attributes=facts | {"worker": self.link.address}
            ):
                try:
                    outcome = await self._run(work, free)
                finally:
                    # Claim first: the caller's next job must not find this worker still busy.
                    await free(bool(outcome and outcome.output))
                if outcome and not work.reporter.cancelled.is_set():
                    await work.deliver(outcome)
        finally:
            self._held.pop(work.attempt).close()

    async def _run(self, work: Work, on_free: Callable[[], Awaitable[None]]) -> Outcome | None:
        """None if the gateway did not grant the start."""
        assert self._engine
        me, assignment = self.link.address, work.assignment
        quick = assignment.quick and self._claims.has_quick_tier
        start = Start(work.attempt, me, self._engine.model.version, quick, assignment.expected_s)
        if not (
            job := await work.start(start, self.region, self.settings.outage_s, self._last_pace)
        ):
            return None
        try:
            output = await self._engine.run(job, work.reporter, on_free)
        except JobError as error:
            if error.code == "cancelled" and work.reporter.yielding.is_set():
                log.info("Job %r gives way to an interactive one.", job.job_id)
                return Outcome(work.attempt, me, handed_back=True)
            log.info("Job %r ended as %s.", job.job_id, error.code)
            return Outcome(work.attempt, me, problem=Problem.of(error))
        log.info("Job %r took %.3f s.", job.job_id, output.timings["work_s"])
        if pace := work.time_left:
            pace.end_stage(time.monotonic())
            self._last_pace = pace
        return Outcome(work.attempt, me, output=output)
