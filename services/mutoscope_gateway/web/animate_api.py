"""POST /v1/animations, and the models that it can name."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote

import msgspec
from aiohttp import web
from opentelemetry import trace

from mutoscope.bus.service import Service
from mutoscope.bus.tracing import trace_context, tracer
from mutoscope.errors import JobError
from mutoscope.ledger.background import ShareIsFull
from mutoscope.protocol import http, limits
from mutoscope.protocol.params import fields_of
from mutoscope.protocol.public import AnimateRequest, Ending, Problem, Progress
from mutoscope.traffic.job import Job
from mutoscope_gateway.bus_api import HEARTBEAT_S
from mutoscope_gateway.jobs import Jobs, watch
from mutoscope_gateway.ledger import Ledger
from mutoscope_gateway.web import requests, responses
from mutoscope_gateway.web.callers import Callers, hold_to_priority

FORMATS = {media_type: format for format, media_type in http.MEDIA_TYPES.items()}


class AnimateApi:
    def __init__(self, service: Service, jobs: Jobs, ledger: Ledger | None, callers: Callers):
        self._service, self._jobs, self._ledger, self._callers = service, jobs, ledger, callers

    async def post(self, request: web.Request) -> web.StreamResponse:
        key = await self._callers.identify(request)
        parent = trace_context(request.headers)
        with tracer.start_as_current_span(
            "job", parent, trace.SpanKind.SERVER, record_exception=False
        ):
            try:
                self._callers.count_job(key)
                asked, given = await requests.read_job(request)
                hold_to_priority(asked, key, "priority" in given)
                if requests.wants_background(request):
                    return await self._store(asked, given, key.name)
                wanted = requests.negotiate(request, requests.offered_types(asked, given))
                if not self._service.is_serving:
                    raise JobError("overloaded", "This gateway is not ready. Send again.", 1.0)
            except JobError as error:
                self._jobs.stats.failed(None, Problem.of(error))
                raise
            if wanted == http.EVENT_STREAM:
                return await self._stream(request, asked, key.name)
            asked.format = FORMATS.get(wanted, asked.format)
            ending = await self._run(job := self._jobs.new(asked, key.name))
            if isinstance(ending, Problem):
                return responses.as_failure(job.record.job_id, ending)
            if wanted == http.JSON:
                return responses.as_json(ending)
            return responses.as_video(ending.video or b"", ending)

    async def models(self, request: web.Request) -> web.Response:
        await self._callers.identify(request)
        default, models = self._jobs.admission.default_model, []
        for name, state in self._jobs.admission.states.items():
            models.append(model := http.ServedModel(name, name == default, {}, state=state))
            if info := self._jobs.catalogue.models.get(name):
                model.params, model.fps = fields_of(info.params_schema), info.geometry.fps
                model.width, model.height, model.frames = info.geometry.native
        return responses.as_json(http.ModelList(models))

    async def _store(self, asked: AnimateRequest, given: set[str], caller: str) -> web.Response:
        if self._ledger is None:
            raise responses.no_ledger()
        if asked.job_id in (".", ".."):  # clients take these out of a path, even when escaped
            raise JobError("invalid", f"No URL can name the `job_id` {asked.job_id!r}.")
        if "timeout_s" not in given:
            asked.timeout_s = limits.MAX_TIMEOUT_S
        try:
            record = await self._ledger.background.add(asked, caller)
        except ShareIsFull as full:
            raise responses.HttpError(429, full.message, full.code, full.retry_after_s) from None
        location = f"{http.ANIMATIONS}/{quote(record.job_id, safe='')}"
        headers = {"Location": location, "Preference-Applied": "respond-async"}
        return responses.as_json(record, 202, headers)

    async def _run(self, job: Job, on_change: Callable[[], None] | None = None) -> Ending:
        try:
            ending = await asyncio.shield(self._service.link.spawn(self._jobs.run(job, on_change)))
        except asyncio.CancelledError:
            # The caller hung up. Its id stays free, as it may be about to send again.
            self._jobs.stop(job, JobError.cancelled(retry_after_s=0))
            raise
        if isinstance(ending, Problem) or ending.video_ref is None:
            return ending
        try:
            video = await self._jobs.video_of(ending)
        except JobError as error:
            return Problem.of(error)
        return msgspec.structs.replace(ending, video=video, video_ref=None)

    async def _stream(
        self, request: web.Request, asked: AnimateRequest, caller: str
    ) -> web.StreamResponse:
        news: asyncio.Queue[Progress | None] = asyncio.Queue()
        stream, job = responses.EventStream(), self._jobs.new(asked, caller)
        await stream.prepare(request)
        running = asyncio.create_task(self._run(job, watch(job, news.put_nowait)))
        running.add_done_callback(lambda _: news.put_nowait(None))
        try:
            with suppress(ConnectionError):
                while progress := await _next(news, job):
                    await stream.send("progress", progress)
                if isinstance(ending := running.result(), Problem):
                    await stream.send("error", http.HttpFailure(job.record.job_id, ending))
                else:
                    await stream.send("result", ending)
        finally:
            running.cancel()
        return stream


async def _next(news: asyncio.Queue[Progress | None], job: Job) -> Progress | None:
    try:
        return await asyncio.wait_for(news.get(), HEARTBEAT_S)
    except TimeoutError:
        return job.progress_at(time.monotonic())
