"""Takes background jobs into the ledger, and out again when a router has a vacancy."""

import asyncio
import time
from contextlib import suppress
from typing import IO

import msgspec
from opentelemetry import trace

from mutoscope.bus.tracing import trace_context, trace_headers, tracer
from mutoscope.errors import JobError
from mutoscope.ledger.background import Background, Leased
from mutoscope.ledger.database import RETRY_S, LedgerDown
from mutoscope.protocol.internal import Checkpoint, Vacancy
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.public import AnimateRequest
from mutoscope.traffic.job import Job, Reply
from mutoscope_gateway.admission import choose_seed
from mutoscope_gateway.checkpoints import page_out
from mutoscope_gateway.jobs import Jobs
from mutoscope_gateway.videos import Videos

MAX_LEASE = 32
START_TIMEOUT_S = 2.0


class BackgroundJobs:
    def __init__(self, jobs: Jobs, table: Background, videos: Videos) -> None:
        self.table = table
        self._jobs, self._videos = jobs, videos
        self._unkept: set[str] = set()  # videos that their store has refused so far
        self._leased: dict[str, Job] = {}  # from a lease until the ledger has the ending
        self._renewing = asyncio.Lock()
        # Checkpoints are large, and must leave the ledger's other connections free.
        self._transfers = asyncio.Semaphore(2)

    @property
    def is_idle(self) -> bool:
        return not self._leased

    async def add(self, request: AnimateRequest, caller: str, origin: str) -> JobRecord:
        """With no worker in sight the job is still taken, and its model is checked later.

        `origin` is where the caller reached us.
        """
        admission, record = self._jobs.admission, self._jobs.new_record(request, caller)
        webhook = (request.webhook_url, origin) if request.webhook_url else None
        request.job_id, request.webhook_url = record.job_id, None
        if webhook:
            await admission.outbound.check(webhook[0], "webhook_url")
        photo, fingerprint = await admission.inspect(request, caller)
        try:
            await admission.plan(request, photo)
        except JobError as error:
            if error.code != "overloaded":
                raise
        await admission.screen(request, caller)
        record.background, record.seed = True, choose_seed(request)
        stored = msgspec.structs.replace(request, seed=record.seed, job_id=None)
        return await self.table.add(record, stored, fingerprint, trace_headers(), webhook)

    async def fill(self, vacancy: Vacancy) -> int:
        """Answers once the jobs have their workers, or the router would count those again."""
        if self._unkept or vacancy.model not in self._jobs.catalogue.names:
            return 0
        try:
            started = await self._lease(vacancy.model, min(vacancy.workers, MAX_LEASE))
        except LedgerDown:
            return 0
        with suppress(TimeoutError):
            async with asyncio.timeout(START_TIMEOUT_S):
                for event in started:
                    await event.wait()
        return len(started)

    async def take_over(self) -> None:
        """The jobs of a gateway that has gone, as their workers may still be at them."""
        for model in self._jobs.catalogue.names:
            while len(await self._lease(model, MAX_LEASE, lapsed=True)) == MAX_LEASE:
                pass

    async def renew(self) -> None:
        async with self._renewing:
            if leased := dict(self._leased):
                for entry in leased.keys() - await self.table.renew(list(leased)):
                    self._jobs.stop(leased[entry], JobError.cancelled(retry_after_s=0))

    async def _lease(self, model: str, most: int, *, lapsed: bool = False) -> list[asyncio.Event]:
        """Each event is set once its job has a worker, or has left this gateway."""
        jobs = self._jobs
        is_default = model == jobs.admission.default_model
        held, job_s = list(self._leased), jobs.steering.cold_starts.job_s(model, time.monotonic())
        leases = await self.table.lease(model, is_default, most, held, job_s, lapsed=lapsed)
        started = [asyncio.Event() for _ in leases]
        for lease, event in zip(leases, started, strict=True):
            lease.request.model = model
            job = jobs.resume(lease.request, lease.record, lease.age_s)
            self._leased[lease.record.entry] = job
            jobs.link.spawn(self._run(job, lease, event))
        return started

    async def _run(self, job: Job, lease: Leased, started: asyncio.Event) -> None:
        record = job.record
        if lease.has_checkpoint:
            job.checkpoint = await self._load(record.entry)
        saved, saving = job.checkpoint, None
        video: str | bytes | None = None

        async def keep(file: IO[bytes]) -> None:
            nonlocal video
            video = await self._keep(job, file)

        async def save() -> None:
            nonlocal saved
            while job.checkpoint and job.checkpoint is not saved:
                async with self._transfers:
                    if saved := job.checkpoint:
                        with suppress(LedgerDown):
                            await self.table.save(record.entry, saved)

        def on_change() -> None:
            nonlocal saving
            if job.worker or isinstance(job.action, Reply):
                started.set()
            if job.checkpoint is not saved and (saving is None or saving.done()):
                saving = self._jobs.link.spawn(save())

        parent = trace_context(lease.trace)
        with tracer.start_as_current_span("resume", parent, trace.SpanKind.CONSUMER):
            await self._jobs.run(job, on_change, keep)
        if saving and record.is_open:
            await asyncio.wait([saving])
        job.checkpoint = None
        while record.entry in self._leased:
            try:
                await self._give_up(job, video)
            except LedgerDown:
                await asyncio.sleep(RETRY_S)

    async def _keep(self, job: Job, file: IO[bytes]) -> str | bytes:
        """Outwaits the store, as the video has cost a worker's time. No more begin meanwhile."""
        name = self._videos.new_name(job.record)
        try:
            while True:
                with suppress(JobError):
                    return await self._videos.keep(name, job.record, file)
                if job.stopped:
                    raise job.stopped.error()
                self._unkept.add(name)
                await asyncio.sleep(RETRY_S)
        finally:
            self._unkept.discard(name)

    async def _give_up(self, job: Job, video: str | bytes | None) -> None:
        """Ends the lease: the job has ended, waits again, or runs on for another gateway."""
        record = job.record
        if record.is_open:
            async with self._renewing:  # or a renewal could take it back
                await (self.table.hand_on if job.is_handed_on else self.table.release)(record)
                del self._leased[record.entry]
        else:
            await self.table.finish(record, video)
            del self._leased[record.entry]

    async def _load(self, entry: str) -> Checkpoint | None:
        """A job whose checkpoint cannot be had begins again."""
        with suppress(LedgerDown, OSError, msgspec.DecodeError):
            async with self._transfers:
                if checkpoint := await self.table.checkpoint(entry):
                    await page_out(checkpoint)
                return checkpoint
        return None
