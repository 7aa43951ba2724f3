"""How a gateway's jobs ended, for its log, its metrics and its status."""

import logging
import time
from collections import deque
from collections.abc import Callable

from opentelemetry import trace

from mutoscope.bus.metrics import Batch, meter, seconds
from mutoscope.protocol.public import Ending, Problem
from mutoscope.protocol.status import Recent
from mutoscope.traffic.job import Job

log = logging.getLogger(__name__)

RECENT_S, RECENT_JOBS = 30.0, 5000
LABELS = ("region", "model", "model_version")
ENDINGS = Batch(
    meter.create_counter("mutoscope.jobs", "", "Jobs that ended, by their outcome."),
    *LABELS, "kind", "outcome",
)  # fmt: skip
LATENCY = Batch(
    seconds("job.duration", "Interactive jobs that were served, from arrival to reply."), *LABELS
)


class Stats:
    def __init__(self, region: str) -> None:
        self._region = region
        self.on_ended: Callable[[Job], None] = lambda _: None
        self._started_s = time.monotonic()
        self._recent: deque[tuple[float, str, float]] = deque(maxlen=RECENT_JOBS)

    def ended(self, job: Job, ending: Ending) -> None:
        record = job.record
        if (span := trace.get_current_span()).is_recording():
            values = (self._region, job.model, record.model_version)
            facts = {name: value for name, value in zip(LABELS, values, strict=True) if value}
            span.set_attributes(facts | {"job_id": record.job_id})
        self.on_ended(job)
        if not isinstance(ending, Problem):
            log.info("Job %r was done by %s.", record.job_id, ending.worker)
            self._count("succeeded", job)
        elif not (record.background and record.is_open):
            self.failed(record.job_id, ending, job)

    def failed(self, job_id: str | None, problem: Problem, job: Job | None = None) -> None:
        """Also for a request that never became a job."""
        trace.get_current_span().set_status(trace.StatusCode.ERROR, problem.code)
        log.info("Job %r: %s: %r", job_id, problem.code, problem.message)
        self._count(problem.code, job)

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
        model, version = (job.model, job.record.model_version or "") if job else ("", "")
        kind = "background" if job and job.record.background else "interactive"
        ENDINGS.add(1, self._region, model, version, kind, outcome)
        if job and kind == "interactive":
            took_s = job.elapsed_s(now_s := time.monotonic())
            self._recent.append((now_s, outcome, took_s))
            if outcome == "succeeded":
                LATENCY.add(took_s, self._region, model, version)
