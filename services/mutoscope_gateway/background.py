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
from mutoscope.traffic.job import Job, Reply
from mutoscope_gateway.admission import choose_seed
from mutoscope_gateway.jobs import Jobs

MAX_LEASE = 32
START_TIMEOUT_S = 2.0


class BackgroundJobs:
    def __init__(self, jobs: Jobs, table: Background) -> None:
        self.table = table
        self._jobs = jobs
        self._leased: dict[str, Job] = {}  # from a lease until the ledger has the ending
        self._renewing = asyncio.Lock()

    @property
    def is_idle(self) -> bool:
        return not self._leased

    async def add(self, request: AnimateRequest, caller: str) -> JobRecord:
        """With no worker in sight the job is still taken, and its model is checked later."""
        admission, record = self._jobs.admission, self._jobs.new(request, caller).record
        request.job_id = record.job_id
        photo, fingerprint = await admission.inspect(request, caller)
        try:
            await admission.plan(request, photo)
        except JobError as error:
            if error.code != "overloaded":
                raise
        record.background, record.seed = True, choose_seed(request)
        stored = msgspec.structs.replace(request, seed=record.seed, job_id=None)
        return await self.table.add(record, stored, fingerprint, trace_headers())

    async def fill(self, vacancy: Vacancy) -> int:
        """Answers once the jobs have their workers, or the router would count those again."""
        jobs, model = self._jobs, vacancy.model
        if model not in jobs.catalogue.names:
            return 0
        is_default = model == jobs.admission.default_model
        try:
            most = min(vacancy.workers, MAX_LEASE)
            leases = await self.table.lease(model, is_default, most, list(self._leased))
        except LedgerDown:
            return 0
        started = [asyncio.Event() for _ in leases]
        for (record, request, headers, age_s), event in zip(leases, started, strict=True):
            request.model = model
            job = self._leased[record.entry] = jobs.resume(request, record, age_s)
            jobs.link.spawn(self._run(job, headers, event))
        with suppress(TimeoutError):
            async with asyncio.timeout(START_TIMEOUT_S):
                for event in started:
                    await event.wait()
        return len(leases)

    async def renew(self) -> None:
        async with self._renewing:
            if leased := dict(self._leased):
                for entry in leased.keys() - await self.table.renew(list(leased)):
                    self._jobs.stop(leased[entry], JobError.cancelled(retry_after_s=0))

    async def _run(self, job: Job, headers: dict[str, str], started: asyncio.Event) -> None:
        def on_change() -> None:
            if job.worker or isinstance(job.action, Reply):
                started.set()

        record, parent = job.record, trace_context(headers)
        with tracer.start_as_current_span("resume", parent, trace.SpanKind.CONSUMER):
            ending = await self._jobs.run(job, on_change)
        video = None if isinstance(ending, Problem) else ending.video
        while record.entry in self._leased:
            try:
                if record.is_open:
                    async with self._renewing:  # or a renewal could take it back
                        await self.table.release(record)
                        del self._leased[record.entry]
                else:
                    await self.table.finish(record, video)
                    del self._leased[record.entry]
            except LedgerDown:
                await asyncio.sleep(RETRY_S)
