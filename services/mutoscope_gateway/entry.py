"""Keeps one job's record up to date."""

import asyncio
import secrets
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from mutoscope.bus.tracing import trace_id
from mutoscope.protocol.jobs import AttemptRecord, JobRecord
from mutoscope.protocol.public import AnimateRequest, AnimateResult, Problem

LOST = "lost"
MAX_ATTEMPTS = 100


def new_record(request: AnimateRequest, caller: str, home: str, gateway: str) -> JobRecord:
    now = datetime.now(UTC)
    return JobRecord(
        entry=secrets.token_hex(12),
        job_id=request.job_id or uuid.uuid4().hex,
        caller=caller,
        prompt=request.prompt,
        model=request.model,
        size=request.size,
        frames=request.frames,
        aspect_ratio=request.aspect_ratio,
        seconds=request.seconds,
        format=request.format,
        params=request.params
        | {k: f"({len(v):,} characters)" for k, v in request.long_params.items()},
        priority=request.priority,
        user=None if request.user is None else str(request.user),
        home=home,
        gateway=gateway,
        trace_id=trace_id(),
        created_at=now,
        deadline_at=now + timedelta(seconds=request.timeout_s),
    )


class Entry:
    """`age_s` is how long the job waited before it reached this gateway."""

    def __init__(
        self, record: JobRecord, on_change: Callable[[JobRecord], None], age_s: float = 0.0
    ) -> None:
        self.record = record
        self.age_s = age_s
        self.left_router = asyncio.Event()
        self._on_change = on_change
        self._arrived_s = time.monotonic() - age_s
        self._attempt: AttemptRecord | None = None

    @property
    def elapsed_s(self) -> float:
        return round(time.monotonic() - self._arrived_s, 6)

    @property
    def workers_lost(self) -> int:
        return sum(each.result == LOST and each.worker is not None for each in self.record.attempts)

    def admit(self, seed: int) -> None:
        self.record.seed = seed
        self._on_change(self.record)

    def offer(self, region: str) -> None:
        self._attempt = AttemptRecord(region=region, offered_s=self.elapsed_s)
        self.record.attempts = [*self.record.attempts[1 - MAX_ATTEMPTS :], self._attempt]

    def start(self, worker: str) -> None:
        record, attempt = self.record, self._attempt
        assert attempt
        attempt.worker, attempt.started_s = worker, self.elapsed_s
        record.status, record.region, record.worker = "running", attempt.region, worker
        self.left_router.set()
        self._on_change(record)

    def end_attempt(self, result: str, work_s: float | None = None) -> None:
        """Without the worker's own figure, its time runs from the grant until now."""
        if (attempt := self._attempt) is None:
            return
        self._attempt, attempt.ended_s, attempt.result = None, self.elapsed_s, result
        if attempt.started_s is not None:
            used_s = attempt.ended_s - attempt.started_s if work_s is None else work_s
            self.record.gpu_s = round(self.record.gpu_s + used_s, 6)
        self.record.status = "waiting"
        self._on_change(self.record)

    def close(self, ending: AnimateResult | Problem) -> None:
        if isinstance(ending, Problem):
            self.end_attempt(ending.code)
        else:
            self.end_attempt("succeeded", ending.timings["work_s"])
        self.record.close(ending, self.record.created_at + timedelta(seconds=self.elapsed_s))
        self.left_router.set()
        self._on_change(self.record)
