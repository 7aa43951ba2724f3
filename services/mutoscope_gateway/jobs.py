"""The jobs that a gateway holds, whichever way they came, and how the latest ones fared."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable

from opentelemetry import trace

from mutoscope.bus.metrics import meter, seconds
from mutoscope.errors import JobError
from mutoscope.ledger.jobs import Recorder
from mutoscope.protocol.ids import is_user
from mutoscope.protocol.internal import Stop
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.public import AnimateRequest, Problem, Recent
from mutoscope.traffic.repeats import Ending
from mutoscope_gateway.entry import Entry, new_record
from mutoscope_gateway.history import JobHistory
from mutoscope_gateway.job import Desk, Job, OnProgress

log = logging.getLogger(__name__)

CANCEL_SEARCH_S = 0.3
RECENT_S, RECENT_JOBS = 30.0, 5000
ENDINGS = meter.create_counter("mutoscope.jobs", "", "Jobs that ended, by their outcome.")
LATENCY = seconds("job.duration", "Interactive jobs that were served, from arrival to reply.")


class Jobs:
    def __init__(
        self, desk: Desk, region: str, recorder: Recorder | None, history: JobHistory | None
    ) -> None:
        self.desk = desk
        self.held: dict[str, Job] = {}
        self._region = region
        self._note: Callable[[JobRecord], None] = recorder.note if recorder else lambda _: None
        self._history = history
        self._started_s = time.monotonic()
        self._recent: deque[tuple[float, str, float]] = deque(maxlen=RECENT_JOBS)

    def record(self, request: AnimateRequest, caller: str) -> JobRecord:
        return new_record(request, caller, self._region, self.desk.link.address)

    def new(self, request: AnimateRequest, caller: str, on_progress: OnProgress | None) -> Job:
        return Job(self.desk, request, Entry(self.record(request, caller), self._note), on_progress)

    async def see_through(self, job: Job) -> Ending:
        record, span = job.entry.record, trace.get_current_span()
        self.held[job.name] = job
        token = self._history.begin() if self._history and is_user(record.user) else None
        try:
            ending = await job.see_through()
        except Exception as error:
            log.exception("Job %r met a fault in the gateway.", record.job_id)
            ending = Problem("failed", f"The gateway failed: {type(error).__name__}.", None)
            job.entry.close(ending)
        finally:
            del self.held[job.name]
        span.set_attributes({"job_id": record.job_id, "region": self._region})
        if self._history and token and record.status == "succeeded":  # and not a repeat
            self._history.finish(record, token)
        if not isinstance(ending, Problem):
            log.info("Job %r was done by %s.", record.job_id, ending.worker)
            self._count("succeeded", job)
        elif not (record.background and ending.retry_after_s is not None):
            self.refuse(record.job_id, ending, job)
        return ending

    def refuse(self, job_id: str | None, problem: Problem, job: Job | None = None) -> None:
        """Takes note of an error, also for a request that never became a job."""
        trace.get_current_span().set_status(trace.StatusCode.ERROR, problem.code)
        log.info("Job %r: %s: %r", job_id, problem.code, problem.message)
        self._count(problem.code, job)

    def named(self, caller: str, job_id: str) -> list[Job]:
        return [job for job in self.held.values() if job.is_named(caller, job_id)]

    async def cancel(self, stop: Stop) -> bool:
        """Every gateway is asked. One that has the job says so before any can say no."""
        until_s = time.monotonic() + CANCEL_SEARCH_S
        # The request itself may be only a moment behind.
        while not (found := self.named(stop.caller, stop.job_id)) and time.monotonic() < until_s:
            await asyncio.sleep(0.02)
        for job in found:
            job.stop(JobError.cancelled())
        return bool(found)

    async def wind_down(self, grace_s: float) -> None:
        """Lets quick jobs finish, and tells the others to come again."""
        await self._until_empty(grace_s)
        for job in self.held.values():
            job.stop(JobError("overloaded", "The gateway is shutting down. Send again.", 1.0))
        await self._until_empty(0.7)

    def recent(self) -> Recent:
        now_s, recent = time.monotonic(), self._recent
        while recent and recent[0][0] < now_s - RECENT_S:
            recent.popleft()
        since_s = recent[0][0] if len(recent) == RECENT_JOBS else self._started_s
        served = sorted(took_s for _, outcome, took_s in recent if outcome == "succeeded")
        return Recent(
            window_s=min(now_s - since_s, RECENT_S),
            served=len(served),
            refused=sum(outcome == "overloaded" for _, outcome, _ in recent),
            failed=sum(outcome in ("failed", "timeout") for _, outcome, _ in recent),
            p50_s=served[len(served) // 2] if served else None,
            p95_s=served[len(served) * 95 // 100] if served else None,
        )

    def _count(self, outcome: str, job: Job | None) -> None:
        # Only a model that workers serve is a label, so that callers cannot make new series.
        model = job.placement.attempts.model if job and job.placement else ""
        kind = "background" if job and job.entry.record.background else "interactive"
        labels = {"region": self._region, "model": model}
        ENDINGS.add(1, labels | {"kind": kind, "outcome": outcome})
        if job and kind == "interactive":
            self._recent.append((time.monotonic(), outcome, job.entry.elapsed_s))
            if outcome == "succeeded":
                LATENCY.record(job.entry.elapsed_s, labels)

    async def _until_empty(self, timeout_s: float) -> None:
        until_s = time.monotonic() + timeout_s
        while self.held and time.monotonic() < until_s:
            await asyncio.sleep(0.02)
