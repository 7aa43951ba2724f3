"""One attempt in a worker's hands, and its line to whichever gateway has the job."""

import asyncio
import logging
import time
from contextlib import ExitStack, suppress

from msgspec.structs import replace
from nats.errors import Error as NatsError

from mutoscope.bus.link import Link
from mutoscope.bus.tasks import end_task
from mutoscope.models.reporter import Reporter
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import (
    Adopted,
    Advance,
    Assignment,
    Attempt,
    Checkpoint,
    JobInput,
    Outcome,
    Save,
    Start,
)
from mutoscope.protocol.limits import MAX_CHECKPOINT_BYTES
from mutoscope.traffic.claims import SAVE_EVERY_S, START_TIMEOUT_S, Claims, delivery_timeout_s
from mutoscope.traffic.liveness import PROBE_EVERY_S, Liveness, Probed
from mutoscope_worker.time_left import TimeLeft

log = logging.getLogger(__name__)

TOO_LARGE = f"A checkpoint was not kept, as it has over {MAX_CHECKPOINT_BYTES:,} bytes."


class Work:
    """`attempt` changes when another gateway adopts the job."""

    def __init__(self, link: Link, claims: Claims["Work"], assignment: Assignment) -> None:
        self.assignment, self.attempt = assignment, assignment.attempt
        self.reporter = Reporter(self._on_progress, self._on_checkpoint)
        self.done = asyncio.Event()
        self.time_left: TimeLeft | None = None
        self._link, self._claims, self._loop = link, claims, asyncio.get_running_loop()
        self._tasks: list[asyncio.Task[None]] = []
        self._watch_soon: asyncio.TimerHandle | None = None
        self._is_reachable = True
        self._is_watched = self._lends = False
        self._untold: Advance | None = None
        self._latest: Checkpoint | None = None
        self._saved: tuple[Attempt, Checkpoint | None] = self.attempt, None
        self._saving = asyncio.Lock()

    async def start(
        self, start: Start, region: str, outage_s: float, before: TimeLeft | None
    ) -> JobInput | None:
        """The job's input, or None if the gateway did not grant the start."""
        try:
            job = await self._link.ask(
                subjects.START, start.attempt.gateway, start, START_TIMEOUT_S
            )
        except NatsError:
            return None
        if job is None:
            return None
        self._start, self._started_s, self._is_watched = start, time.monotonic(), job.watched
        self._lends = job.lend
        self._resumed_s = job.checkpoint.done_s if job.checkpoint else 0.0
        self._latest, self._saved = job.checkpoint, (self.attempt, job.checkpoint)
        self._claims.resume(self.attempt, self._resumed_s)
        pixels = shape.size**2 * shape.frames if (shape := self.assignment.shape) else 1
        self.time_left = TimeLeft(
            start.expected_s - self._resumed_s, pixels, before, self._started_s
        )
        # Only after a while, so that the shortest jobs pay for none of it.
        self._watch_soon = self._loop.call_later(
            PROBE_EVERY_S, self._begin_watching, job.key, region, outage_s
        )
        return job

    async def deliver(self, outcome: Outcome) -> None:
        """Until a gateway has counted it, or none wants it."""
        while not (self._is_reachable and await self.send(outcome)):
            await asyncio.sleep(PROBE_EVERY_S)
            if self._tasks and self._tasks[0].done():
                return

    async def send(self, outcome: Outcome) -> bool:
        """A job that is handed back takes its last checkpoint along."""
        if outcome.handed_back:
            await self._save()
        timeout_s = delivery_timeout_s(len(outcome.output.video) if outcome.output else 0)
        with suppress(NatsError), ExitStack() as loans:
            outcome = replace(outcome, attempt=self.attempt)
            if self._lends and (output := outcome.output):
                outcome.loan = loans.enter_context(self._link.lending(output.video))
                outcome.output = replace(output, video=b"")
            return await self._link.ask(subjects.OUTCOME, self.attempt.gateway, outcome, timeout_s)
        return False

    async def tell_progress(self, advance: Advance | None = None) -> None:
        """A job that nobody watches tells only its latest, when it is probed."""
        advance, self._untold = advance or self._untold, None
        if advance:
            advance.attempt = self.attempt
            await self._link.tell(subjects.ADVANCE, self.attempt.gateway, advance)

    def close(self) -> None:
        if self._watch_soon:
            self._watch_soon.cancel()
        for task in self._tasks:
            end_task(task)
        self._latest, self._saved = None, (self.attempt, None)
        self.done.set()

    def _begin_watching(self, key: str | None, region: str, outage_s: float) -> None:
        for work in (self._watch(key, region, outage_s), self._keep_saving()):
            self._tasks.append(self._link.spawn(work))

    async def _watch(self, key: str | None, region: str, outage_s: float) -> None:
        """Stops the model once no gateway wants the job, of which we may not be told."""
        link, expected_s = self._link, self._start.expected_s
        liveness = Liveness(self._started_s, expected_s, outage_s, adopt=key is not None)

        def on_adopt(attempt: Attempt) -> Adopted:
            log.info("%s has adopted a job from %s.", attempt.gateway, self.attempt.gateway)
            self._claims.transfer(self.attempt, attempt)
            self.attempt, now_s = attempt, time.monotonic()
            liveness.hear(now_s)
            start = replace(self._start, attempt=attempt)
            return Adopted(start, region, now_s - self._started_s)

        adoptions = await link.serve(subjects.ADOPT, key, on_adopt, "workers") if key else None
        try:
            while True:
                answer = await link.probe(subjects.PROBE, (asked := self.attempt).gateway, asked)
                if asked == self.attempt:
                    self._is_reachable = answer is Probed.HOLDS
                    if liveness.is_lost(answer, time.monotonic()):
                        return self.reporter.cancelled.set()
                    await asyncio.sleep(PROBE_EVERY_S)
        finally:
            if adoptions:
                link.spawn(adoptions.unsubscribe())

    async def _keep_saving(self) -> None:
        while True:
            began_s = time.monotonic()
            is_due = self._is_reachable and await self._save()
            await asyncio.sleep(began_s + (SAVE_EVERY_S if is_due else 0.1) - time.monotonic())

    async def _save(self) -> bool:
        """Ships the latest checkpoint, unless the job's gateway has it. True if it tried."""
        async with self._saving:
            attempt, checkpoint = self.attempt, self._latest
            if not checkpoint or (self._saved[0] == attempt and self._saved[1] is checkpoint):
                return False
            with suppress(NatsError), self._link.lending(checkpoint.state) as loan:
                save = Save(attempt, self._link.address, replace(checkpoint, state=b""), loan)
                timeout_s = delivery_timeout_s(len(checkpoint.state))
                if await self._link.ask(subjects.SAVE, attempt.gateway, save, timeout_s):
                    self._saved = attempt, checkpoint
            return True

    # The model's thread calls these.

    def _on_progress(self, stage: str, fraction: float) -> None:
        pace = self.time_left
        left_s = pace.estimate_s(stage, fraction, time.monotonic()) if pace else None
        advance = Advance(self.attempt, stage, fraction, left_s)
        if self._is_watched:
            self._loop.call_soon_threadsafe(lambda: self._link.spawn(self.tell_progress(advance)))
        else:
            self._untold = advance

    def _on_checkpoint(self, state: bytes) -> None:
        if len(state) > MAX_CHECKPOINT_BYTES:
            if TOO_LARGE not in self.reporter.warnings:
                self.reporter.warn(TOO_LARGE)
        elif not (self._latest and self._latest.state == state):  # the same again is no progress
            start, done_s = self._start, self._resumed_s + time.monotonic() - self._started_s
            self._latest = Checkpoint(state, start.model_version, start.quick, done_s)
            self._claims.is_resumable = True
