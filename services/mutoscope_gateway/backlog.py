"""Takes background jobs into the ledger, and out again when a router has a vacancy."""

import asyncio
from contextlib import suppress

import msgspec
from opentelemetry import trace

from mutoscope.bus.tracing import trace_context, trace_headers, tracer
from mutoscope.errors import JobError
from mutoscope.ledger.background import Background
from mutoscope.ledger.database import RETRY_S, LedgerDown
from mutoscope.protocol.internal import Vacancy
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.public import AnimateRequest, Problem
from mutoscope_gateway.entry import Entry
from mutoscope_gateway.job import Job, choose_seed, examine
from mutoscope_gateway.jobs import Jobs

MAX_LEASE = 32
START_TIMEOUT_S = 2.0


class Backlog:
    def __init__(self, jobs: Jobs, table: Background) -> None:
        self.table = table
        self._jobs = jobs
        self._running: dict[str, Job] = {}  # from a lease until the ledger has the ending
        self._renewing = asyncio.Lock()

    @property
    def is_idle(self) -> bool:
        return not self._running

    async def add(self, request: AnimateRequest, caller: str) -> JobRecord:
        """With no worker in sight the job is still taken, and its model is checked later."""
        desk = self._jobs.desk
        photo, digest = await asyncio.to_thread(examine, request, request.image or b"")
        try:
            await desk.plan(request, photo)
        except JobError as error:
            if error.code != "overloaded":
                raise
        record = self._jobs.record(request, caller)
        record.background, record.seed = True, choose_seed(request)
        stored = msgspec.structs.replace(request, seed=record.seed, job_id=None)
        return await self.table.add(record, stored, digest, trace_headers())

    async def fill(self, vacancy: Vacancy) -> int:
        """Answers once the jobs have their workers, or the router would count those again."""
        desk, model = self._jobs.desk, vacancy.model
        if model not in desk.catalogue.names:
            return 0
        is_default = model == desk.default_model
        try:
            most = min(vacancy.workers, MAX_LEASE)
            leases = await self.table.lease(model, is_default, most, list(self._running))
        except LedgerDown:
            return 0
        entries = []
        for record, request, headers, age_s in leases:
            request.model = model
            entries.append(entry := Entry(record, lambda _: None, age_s))
            job = self._running[record.entry] = Job(desk, request, entry, None)
            desk.link.spawn(self._run(job, headers))
        with suppress(TimeoutError):
            async with asyncio.timeout(START_TIMEOUT_S):
                for entry in entries:
                    await entry.left_router.wait()
        return len(entries)

    async def renew(self) -> None:
        async with self._renewing:
            if running := dict(self._running):
                for entry in running.keys() - await self.table.renew(list(running)):
                    running[entry].stop(JobError.cancelled(retry_after_s=0))

    async def _run(self, job: Job, headers: dict[str, str]) -> None:
        record, asked_model = job.entry.record, job.entry.record.model
        with tracer.start_as_current_span(
            "resume", trace_context(headers), trace.SpanKind.CONSUMER
        ):
            ending = await self._jobs.see_through(job)
        video = None if isinstance(ending, Problem) else ending.video
        if waits_again := isinstance(ending, Problem) and ending.retry_after_s is not None:
            record.status, record.error, record.finished_at = "waiting", None, None
            record.model, record.region, record.worker = asked_model, None, None
            record.attempts = [attempt for attempt in record.attempts if attempt.worker]
        while True:
            try:
                if waits_again:
                    async with self._renewing:  # or a renewal could take it back
                        await self.table.release(record)
                        del self._running[record.entry]
                else:
                    await self.table.finish(record, video)
                    del self._running[record.entry]
                return
            except LedgerDown:
                await asyncio.sleep(RETRY_S)
