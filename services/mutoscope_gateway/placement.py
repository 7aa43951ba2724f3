"""Keeps one job with a router or a worker until it ends, moving on when one refuses or is lost."""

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
from mutoscope.protocol.internal import Advance, JobInput, JobOutput, Offer, Outcome, Refusal, Start
from mutoscope.protocol.public import Problem
from mutoscope.traffic.attempts import Attempts
from mutoscope.traffic.steering import Itinerary, Step
from mutoscope_gateway.entry import LOST, Entry

log = logging.getLogger(__name__)

DROP_TIMEOUT_S = 0.5


class Placement:
    """`region` is where the job is, or was last offered."""

    def __init__(
        self,
        link: Link,
        itinerary: Itinerary,
        attempts: Attempts,
        job: JobInput,
        entry: Entry,
        on_progress: Callable[[str, float], None],
    ) -> None:
        self.attempts = attempts
        self.region = ""
        self.refusal: Refusal | None = None
        self.wait_s = 0.0
        self._link = link
        self._itinerary = itinerary
        self._job = job
        self._entry = entry
        self._on_progress = on_progress
        self._trace = context.get_current()
        self._ended: asyncio.Future[JobOutput | JobError] = asyncio.Future()
        self._returned: asyncio.Future[Refusal | None] = asyncio.Future()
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
        self._entry.start(start.worker)
        return self._job

    def on_advance(self, advance: Advance) -> None:
        if advance.attempt == self.attempts.current:
            self._on_progress(advance.stage, advance.fraction)

    def on_outcome(self, outcome: Outcome) -> bool:
        if self.is_over or not self.attempts.may_end(outcome.attempt, outcome.sender):
            return False
        if ending := outcome.problem.error() if outcome.problem else outcome.output:
            self._holder_let_go = True
            self.end(ending)
        elif not self._returned.done():
            if outcome.handed_back:
                self.attempts.hand_back()
                self._entry.end_attempt("handed back")
            self._returned.set_result(outcome.refusal)
        return True

    async def _keep_placed(self) -> None:
        itinerary = self._itinerary
        step: Step | None = itinerary.begin(time.monotonic())
        try:
            while step:
                refusal = await self._take(step)
                self._entry.end_attempt("refused" if refusal else LOST)
                if self.attempts.worker:
                    self._begin_waiting()
                if refusal is None:
                    step = itinerary.after_loss(time.monotonic())
                else:
                    step = itinerary.after_refusal(step.region, refusal, time.monotonic())
            self._holder_let_go, self.refusal = True, itinerary.refusal
            assert self.refusal
            self.end(self.refusal.problem.error())
        except JobError as error:
            self.end(error)

    async def _take(self, step: Step) -> Refusal | None:
        """Returns when the job needs another place: None if it was taken on, and then lost."""
        offer = self.attempts.next_offer(step, time.monotonic() + step.delay_s)
        self.region, self._returned = step.region, asyncio.Future()
        if step.delay_s:
            with tracer.start_as_current_span("back off" if step.repeat else "delay"):
                await asyncio.sleep(step.delay_s)
        self._entry.offer(step.region)
        if refusal := await self._offer(offer):
            return refusal
        following = self._link.spawn(self._follow())
        try:
            await asyncio.wait([following, self._returned], return_when=asyncio.FIRST_COMPLETED)
        finally:
            following.cancel()
        return self._returned.result() if self._returned.done() else None

    async def _offer(self, offer: Offer) -> Refusal | None:
        with suppress(NatsError):
            receipt = await self._link.ask(subjects.OFFER, self.region, offer)
            if receipt.refusal:
                return receipt.refusal
            self.attempts.router = receipt.router
        if self.attempts.holder:
            return None
        message = (
            f"No router answers in the region {self.region}. Start one with `mutoscope run router`."
        )
        return Refusal(Problem("overloaded", message, 1.0), unreachable=True)

    async def _follow(self) -> None:
        attempts, followed = self.attempts, None
        while attempts.holder and attempts.holder != followed:
            followed = attempts.holder
            await self._link.until_lost(subjects.PROBE, followed, attempts.current)
        log.warning("Lost %s, which held job %r.", followed, self._job.job_id)

    def _begin_waiting(self) -> None:
        self._waiting = tracer.start_span("wait", self._trace)
        self._waiting_since_s: float | None = time.monotonic()
        self._on_progress("wait", 0.0)

    def _end_waiting(self) -> None:
        if self._waiting_since_s is not None:
            self.wait_s += time.monotonic() - self._waiting_since_s
            self._waiting_since_s = None
            self._waiting.end()
