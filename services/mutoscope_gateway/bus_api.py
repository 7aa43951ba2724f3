"""Takes jobs and cancellations from callers on the bus."""

import asyncio
import logging
import time
import uuid
from contextlib import suppress

import msgspec
from nats.aio.msg import Msg
from opentelemetry import trace

from mutoscope.bus.service import Service
from mutoscope.bus.tracing import tracer
from mutoscope.errors import JobError
from mutoscope.protocol import public, subjects
from mutoscope.protocol.internal import Stop
from mutoscope.protocol.jobs import BUS_CALLER
from mutoscope_gateway.jobs import Jobs, watch

log = logging.getLogger(__name__)

HEARTBEAT_S, FIRST_HEARTBEAT_S = 1.0, 0.25


class BusApi:
    def __init__(self, service: Service, jobs: Jobs) -> None:
        self._link, self._region, self._answer = service.link, service.region, service.answer
        self._jobs = jobs

    async def open(self) -> None:
        await self._link.listen(subjects.cancel(self._region), self._on_cancel)
        self._requests = await self._link.listen(
            subjects.animate(self._region), self._on_request, "gateways"
        )

    async def close(self) -> None:
        await self._requests.unsubscribe()

    async def _on_request(self, message: Msg) -> None:
        if not subjects.is_client_inbox(message.reply):
            log.warning("Ignored a request, as its reply subject is not under _INBOX.")
            return
        with tracer.start_as_current_span("job", kind=trace.SpanKind.SERVER):
            try:
                request = public.parse_request(message.data)
            except JobError as error:
                job_id = public.job_id_in(message.data) or uuid.uuid4().hex
                self._jobs.stats.failed(job_id, problem := public.Problem.of(error))
                await self._answer(message.reply, public.AnimateFailure(job_id, problem))
            else:
                await self._run(request, message)

    async def _run(self, request: public.AnimateRequest, message: Msg) -> None:
        headers = {name.lower(): value for name, value in (message.headers or {}).items()}
        reply, inbox = message.reply, headers.get(public.PROGRESS_HEADER.lower(), "")
        is_watched = inbox and public.HEARTBEAT_HEADER.lower() not in headers
        job, loop = self._jobs.new(request, BUS_CALLER), asyncio.get_running_loop()

        timer: asyncio.TimerHandle | None

        def on_progress(progress: public.Progress) -> None:
            self._link.spawn(self._answer(inbox, progress))

        def beat() -> None:
            nonlocal timer
            on_progress(job.progress_at(time.monotonic()))
            timer = loop.call_later(HEARTBEAT_S, beat)

        timer = loop.call_later(FIRST_HEARTBEAT_S, beat) if inbox else None
        try:
            ending = await self._jobs.run(job, watch(job, on_progress) if is_watched else None)
        finally:
            if timer:
                timer.cancel()
        if job.is_handed_on and inbox:
            return  # a caller that follows the progress sends again when that stops
        if isinstance(ending, public.Problem):
            is_sustained = job.refusal and job.refusal.sustained
            back_off = {public.BACK_OFF_HEADER: "1"} if is_sustained else None
            await self._answer(reply, public.AnimateFailure(job.record.job_id, ending), back_off)
        else:
            await self._answer(reply, ending)

    async def _on_cancel(self, message: Msg) -> None:
        found = False
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            job_id = msgspec.json.decode(message.data, type=public.CancelRequest).job_id
            found = await self._jobs.cancel(Stop(BUS_CALLER, job_id))
        await self._answer(message.reply, public.CancelReply(found))
