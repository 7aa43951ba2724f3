"""Keeps one job with a router or a worker until it ends, offering it again when either is lost."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from nats.errors import Error as NatsError
from opentelemetry import context

from mutoscope.bus.link import Link
from mutoscope.bus.tracing import tracer
from mutoscope.errors import JobError
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import Advance, JobInput, JobOutput, Outcome, Start
from mutoscope.traffic.attempts import Attempts
from mutoscope.traffic.liveness import PROBE_EVERY_S

log = logging.getLogger(__name__)

ROUTER_PATIENCE_S = 10.0
DROP_TIMEOUT_S = 0.5


class Placement:
    def __init__(
        self,
        link: Link,
        region: str,
        attempts: Attempts,
        job: JobInput,
        on_progress: Callable[[str, float], None],
    ) -> None:
        self.attempts = attempts
        self.wait_s = 0.0
        self._link = link
        self._region = region
        self._job = job
        self._on_progress = on_progress
        self._trace = context.get_current()
        self._ended: asyncio.Future[JobOutput | JobError] = asyncio.Future()
        self._holder_let_go = False

    async def run(self) -> JobOutput:
        """Raises JobError if the job ends without a video."""
        self._begin_waiting()
        placing = self._link.spawn(self._keep_placed())
        try:
            ending = await self._ended
        finally:
            placing.cancel()
            self._end_waiting()
        if not self._holder_let_go and self.attempts.holder:
            # Waiting for this means that the caller's next job finds the worker free.
            with suppress(NatsError):
                await self._link.ask(
                    subjects.DROP, self.attempts.holder, self.attempts.current, DROP_TIMEOUT_S
                )
        if isinstance(ending, JobError):
            raise ending
        return ending

    @property
    def is_over(self) -> bool:
        return self._ended.done()

    def end(self, ending: JobOutput | JobError) -> None:
        """The first ending counts."""
        if not self.is_over:
            self._ended.set_result(ending)

    def on_start(self, start: Start) -> JobInput | None:
        if self.is_over or not self.attempts.grant(start.attempt, start.worker):
            return None
        self._end_waiting()
        return self._job

    def on_advance(self, advance: Advance) -> None:
        if advance.attempt == self.attempts.current:
            self._on_progress(advance.stage, advance.fraction)

    def on_outcome(self, outcome: Outcome) -> bool:
        ending = outcome.problem.error() if outcome.problem else outcome.output
        if self.is_over or not ending or not self.attempts.may_end(outcome.attempt, outcome.sender):
            return False
        self._holder_let_go = True
        self.end(ending)
        return True

    async def _keep_placed(self) -> None:
        attempts, patience_s = self.attempts, 0.0
        try:
            while True:
                await self._offer(patience_s)
                followed = None
                while attempts.holder and attempts.holder != followed:
                    followed = attempts.holder
                    await self._link.until_lost(subjects.PROBE, followed, attempts.current)
                log.warning("Lost %s, which held job %r.", followed, self._job.job_id)
                if attempts.worker:
                    self._begin_waiting()
                patience_s = ROUTER_PATIENCE_S  # a job that was taken on outwaits a restart
        except JobError as error:
            self.end(error)

    async def _offer(self, patience_s: float) -> None:
        """Returns once a router or a worker holds the job."""
        until_s = time.monotonic() + patience_s
        while True:
            offer = self.attempts.next_offer(time.monotonic())
            with suppress(NatsError):
                receipt = await self._link.ask(subjects.OFFER, self._region, offer)
                if receipt.refusal:
                    raise receipt.refusal.error()
                self.attempts.router = receipt.router
            if self.attempts.holder:
                return
            if time.monotonic() >= until_s:
                raise JobError(
                    "overloaded",
                    f"No router answers in the region {self._region}. Start one with "
                    "`mutoscope run router`.",
                    retry_after_s=1.0,
                )
            await asyncio.sleep(PROBE_EVERY_S)

    def _begin_waiting(self) -> None:
        self._waiting = tracer.start_span("wait", self._trace)
        self._waiting_since_s: float | None = time.monotonic()
        self._on_progress("wait", 0.0)

    def _end_waiting(self) -> None:
        if self._waiting_since_s is not None:
            self.wait_s += time.monotonic() - self._waiting_since_s
            self._waiting_since_s = None
            self._waiting.end()
