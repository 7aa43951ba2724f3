"""The bus around a Custody, which keeps one job with a router or a worker until it ends."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from nats.errors import Error as NatsError
from nats.errors import NoRespondersError
from opentelemetry import context

from mutoscope.bus.link import Link
from mutoscope.bus.tasks import end_task
from mutoscope.bus.tracing import tracer
from mutoscope.errors import JobError
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import Advance, JobInput, JobOutput, Outcome, Refusal, Start
from mutoscope.traffic.attempts import Attempts
from mutoscope.traffic.custody import DROP_TIMEOUT_S, OFFER_TIMEOUT_S, Custody, Move
from mutoscope.traffic.steering import Itinerary
from mutoscope_gateway.entry import LOST, Entry

log = logging.getLogger(__name__)


class Placement:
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
        self.wait_s = 0.0
        self._link = link
        self._custody = Custody(itinerary, attempts)
        self._job = job
        self._entry = entry
        self._on_progress = on_progress
        self._trace = context.get_current()
        self._ended = asyncio.Event()
        self._following: asyncio.Task[None] | None = None

    @property
    def region(self) -> str:
        return self._custody.region

    @property
    def refusal(self) -> Refusal | None:
        return self._custody.refusal

    @property
    def is_over(self) -> bool:
        return self._custody.ending is not None

    async def run(self) -> JobOutput:
        """Raises JobError if the job ends without a video."""
        self._begin_waiting()
        placing = self._link.spawn(self._keep_placed())
        try:
            await self._ended.wait()
        finally:
            end_task(placing)
            self._end_waiting()
        if holder := self._custody.to_drop:
            # Waiting for this means that the caller's next job finds the worker free.
            with suppress(NatsError):
                await self._link.ask(subjects.DROP, holder, self.attempts.current, DROP_TIMEOUT_S)
        if isinstance(ending := self._custody.ending, JobError):
            raise ending
        assert ending
        return ending

    def end(self, ending: JobError) -> None:
        self._custody.end(ending)
        self._ended.set()

    def on_start(self, start: Start) -> JobInput | None:
        if not self._custody.on_start(start):
            return None
        self._end_waiting()
        self._entry.start(start.worker)
        return self._job

    def on_advance(self, advance: Advance) -> None:
        if advance.attempt == self.attempts.current:
            self._on_progress(advance.stage, advance.fraction)

    def on_outcome(self, outcome: Outcome) -> bool:
        if not self._custody.on_outcome(outcome):
            return False
        if self.is_over:
            self._ended.set()
        elif self._following:
            end_task(self._following)
        return True

    async def _keep_placed(self) -> None:
        custody = self._custody
        while move := custody.next_move(time.monotonic()):
            await self._offer(move)
            while holder := custody.to_follow:
                await self._follow(holder)
            if custody.setback:
                self._entry.end_attempt(custody.setback)
                if custody.setback == LOST:
                    log.warning(
                        "Lost %s, which held job %r.", self.attempts.holder, self._job.job_id
                    )
                if self.attempts.worker:
                    self._begin_waiting()
        self._ended.set()

    async def _offer(self, move: Move) -> None:
        step, offer = move
        if step.delay_s:
            with tracer.start_as_current_span("back off" if step.repeat else "delay"):
                await asyncio.sleep(step.delay_s)
        self._entry.offer(step.region)
        try:
            receipt = await self._link.ask(subjects.OFFER, step.region, offer, OFFER_TIMEOUT_S)
        except NatsError as error:
            timed_out = not isinstance(error, NoRespondersError)
            self._custody.on_no_receipt(time.monotonic(), timed_out=timed_out)
        else:
            self._custody.on_receipt(receipt)

    async def _follow(self, holder: str) -> None:
        probing = self._link.until_lost(subjects.PROBE, holder, self.attempts.current)
        self._following = following = self._link.spawn(probing)
        try:
            await asyncio.wait([following])
        finally:
            end_task(following)
        self._custody.on_lost(holder)

    def _begin_waiting(self) -> None:
        self._waiting = tracer.start_span("wait", self._trace)
        self._waiting_since_s: float | None = time.monotonic()
        self._on_progress("wait", 0.0)

    def _end_waiting(self) -> None:
        if self._waiting_since_s is not None:
            self.wait_s += time.monotonic() - self._waiting_since_s
            self._waiting_since_s = None
            self._waiting.end()
