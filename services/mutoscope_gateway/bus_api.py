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

HEARTBEAT_S = 1.0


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
                await self._run(request, message.reply, _progress_inbox(message))

    async def _run(self, request: public.AnimateRequest, reply: str, inbox: str) -> None:
        def on_progress(progress: public.Progress) -> None:
            self._link.spawn(self._answer(inbox, progress))

        async def beat() -> None:
            while inbox:
                await asyncio.sleep(HEARTBEAT_S)
                await self._answer(inbox, job.progress_at(time.monotonic()))

        job = self._jobs.new(request, BUS_CALLER)
        beating = self._link.spawn(beat())
        try:
            ending = await self._jobs.run(job, watch(job, on_progress) if inbox else None)
        finally:
            beating.cancel()
        if job.is_handed_on and inbox:
            return  # a caller that follows the progress sends again when that stops
        if isinstance(ending, public.Problem):
            is_sustained = job.refusal and job.refusal.sustained
            headers = {public.BACK_OFF_HEADER: "1"} if is_sustained else None
            await self._answer(reply, public.AnimateFailure(job.record.job_id, ending), headers)
        else:
            await self._answer(reply, ending)

    async def _on_cancel(self, message: Msg) -> None:
        found = False
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            job_id = msgspec.json.decode(message.data, type=public.CancelRequest).job_id
            found = await self._jobs.cancel(Stop(BUS_CALLER, job_id))
        await self._answer(message.reply, public.CancelReply(found))


def _progress_inbox(message: Msg) -> str:
    headers = {name.lower(): value for name, value in (message.headers or {}).items()}
    return headers.get(public.PROGRESS_HEADER.lower(), "")
