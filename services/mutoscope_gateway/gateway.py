"""The gateway's subjects: callers on one side, routers and workers on the other."""

import asyncio
import logging
import time
import uuid
from contextlib import suppress
from random import Random

import msgspec
from nats.aio.msg import Msg
from opentelemetry import trace

from mutoscope.bus.files import Files
from mutoscope.bus.gauge import Gauge
from mutoscope.bus.link import Link
from mutoscope.bus.service import Service, Settings
from mutoscope.bus.tracing import tracer
from mutoscope.errors import JobError
from mutoscope.protocol import public, subjects
from mutoscope.protocol.internal import (
    Advance,
    Attempt,
    Hello,
    JobInput,
    Load,
    ModelInfo,
    Outcome,
    Routes,
    Start,
)
from mutoscope.traffic.steering import Steering
from mutoscope_gateway.catalogue import Catalogue
from mutoscope_gateway.job import Desk, Job
from mutoscope_gateway.placement import Placement
from mutoscope_gateway.records import Ending, Records

log = logging.getLogger(__name__)

ROLL_CALL_S = 0.1
HEARTBEAT_S = 1.0
CANCEL_SEARCH_S = 0.3
GRACE_S = 5.0


class Gateway(Service):
    name = "gateway"

    def __init__(self, link: Link, settings: Settings) -> None:
        super().__init__(link, settings)
        files = Files(link.nats, self.region)
        records = Records(link, self.region, files)
        steering = Steering(self.region, settings.config, Random(), time.monotonic())
        self._desk = Desk(link, steering, Catalogue(settings.model), records, files)
        self._gauge = Gauge(link, self.region, settings.config.interval_s, self._measure)
        self._jobs: dict[str, Job] = {}

    async def start(self) -> None:
        link = self.link
        await link.serve(subjects.MODELS, self.region, self._on_model)
        await link.serve(subjects.START, link.address, self._on_start)
        await link.serve(subjects.ADVANCE, link.address, self._on_advance)
        await link.serve(subjects.OUTCOME, link.address, self._on_outcome)
        await link.serve(subjects.PROBE, link.address, self._on_probe)
        await link.serve(subjects.OWNS, link.address, self._on_owns)
        await link.serve(subjects.TABLE, self.region, self._on_routes)
        await self._gauge.start()
        await link.tell(subjects.HELLO, self.region, Hello())
        await asyncio.gather(self._desk.records.open(), asyncio.sleep(ROLL_CALL_S))
        link.spawn(self._desk.records.keep_opening())
        await link.listen(subjects.cancel(self.region), self._on_cancel)
        self._requests = await link.listen(
            subjects.animate(self.region), self._on_request, "gateways"
        )

    async def stop(self) -> None:
        """Takes no more jobs, lets quick ones finish, and tells the others to come again."""
        if not self.ready:
            return
        await self._requests.unsubscribe()
        await self._until_no_jobs(GRACE_S)
        for job in self._jobs.values():
            job.stop(JobError("overloaded", "The gateway is shutting down. Send again.", 1.0))
        await self._until_no_jobs(1.0)

    def status(self) -> public.ServiceStatus:
        status = super().status()
        status.models, status.jobs = self._desk.catalogue.names, len(self._jobs)
        return status

    async def _on_request(self, message: Msg) -> None:
        if not subjects.is_client_inbox(message.reply):
            log.warning("Ignored a request, as its reply subject is not under _INBOX.")
            return
        with tracer.start_as_current_span("job", kind=trace.SpanKind.SERVER) as span:
            try:
                request = public.parse_request(message.data)
            except JobError as error:
                job_id = public.job_id_in(message.data) or uuid.uuid4().hex
                ending: Ending = public.Problem.of(error)
                back_off = False
            else:
                job_id = request.job_id or uuid.uuid4().hex
                inbox = _progress_inbox(message)
                ending, back_off = await self._see_through(request, job_id, inbox)
            span.set_attributes({"job_id": job_id, "region": self.region})
            if isinstance(ending, public.Problem):
                span.set_status(trace.StatusCode.ERROR, ending.code)
                log.info("Job %r: %s: %r", job_id, ending.code, ending.message)
                headers = {public.BACK_OFF_HEADER: "1"} if back_off else None
                await self.answer(message.reply, public.AnimateFailure(job_id, ending), headers)
            else:
                log.info("Job %r was done by %s.", job_id, ending.worker)
                await self.answer(message.reply, ending)

    async def _see_through(
        self, request: public.AnimateRequest, job_id: str, inbox: str
    ) -> tuple[Ending, bool]:
        """The ending, and whether the caller should do the backing off."""
        progress = public.Progress(job_id, "wait", 0.0)

        def on_progress(stage: str, fraction: float) -> None:
            progress.stage, progress.fraction = stage, fraction
            self.link.spawn(self.answer(inbox, public.Progress(job_id, stage, fraction)))

        async def beat() -> None:
            while inbox:
                await asyncio.sleep(HEARTBEAT_S)
                await self.answer(inbox, progress)

        job = Job(self._desk, request, job_id, on_progress)
        self._jobs[job.name], beating = job, self.link.spawn(beat())
        try:
            return await job.see_through(), job.met_sustained_overload
        except Exception as error:
            log.exception("Job %r met a fault in the gateway.", job_id)
            message = f"The gateway failed: {type(error).__name__}."
            return public.Problem("failed", message, None), False
        finally:
            beating.cancel()
            del self._jobs[job.name]

    async def _on_cancel(self, message: Msg) -> None:
        """Every gateway hears this. One that has the job says so before any can say no."""
        until_s, found = time.monotonic() + CANCEL_SEARCH_S, []
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            job_id = msgspec.json.decode(message.data, type=public.CancelRequest).job_id
            # The request itself may be only a moment behind.
            while not (found := [job for job in self._jobs.values() if job.id == job_id]):
                if time.monotonic() >= until_s:
                    break
                await asyncio.sleep(0.02)
        for job in found:
            job.stop(JobError("cancelled", "The job was cancelled."))
        await self.answer(message.reply, public.CancelReply(bool(found)))

    async def _on_model(self, info: ModelInfo) -> None:
        self._desk.catalogue.add(info, time.monotonic())

    async def _on_routes(self, routes: Routes) -> None:
        self._desk.steering.learn(routes, time.monotonic())

    def _measure(self, load: Load) -> None:
        load.demand = self._desk.steering.take_demand(time.monotonic())

    async def _on_start(self, start: Start) -> JobInput | None:
        placement = self._placement(start.attempt)
        return placement.on_start(start) if placement else None

    async def _on_advance(self, advance: Advance) -> None:
        if placement := self._placement(advance.attempt):
            placement.on_advance(advance)

    async def _on_outcome(self, outcome: Outcome) -> bool:
        placement = self._placement(outcome.attempt)
        return bool(placement and placement.on_outcome(outcome))

    async def _on_probe(self, attempt: Attempt) -> bool:
        placement = self._placement(attempt)
        return bool(placement and placement.attempts.current == attempt)

    async def _on_owns(self, name: str) -> bool:
        return name in self._jobs

    def _placement(self, attempt: Attempt) -> Placement | None:
        placement = job.placement if (job := self._jobs.get(attempt.job)) else None
        return placement if placement and not placement.is_over else None

    async def _until_no_jobs(self, timeout_s: float) -> None:
        until_s = time.monotonic() + timeout_s
        while self._jobs and time.monotonic() < until_s:
            await asyncio.sleep(0.02)


def _progress_inbox(message: Msg) -> str:
    headers = {name.lower(): value for name, value in (message.headers or {}).items()}
    return headers.get(public.PROGRESS_HEADER.lower(), "")
