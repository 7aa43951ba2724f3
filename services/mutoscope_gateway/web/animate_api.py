"""POST /v1/animations, and the models that it can name."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from urllib.parse import quote

import msgspec
from aiohttp import web
from opentelemetry import trace

from mutoscope.bus.service import Service
from mutoscope.bus.tracing import trace_context, tracer
from mutoscope.errors import JobError
from mutoscope.ledger.background import ShareIsFull
from mutoscope.protocol import http, limits
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.keys import Key
from mutoscope.protocol.openai import OpenAiModel
from mutoscope.protocol.params import fields_of
from mutoscope.protocol.public import AnimateRequest, Ending, Problem, Progress
from mutoscope.traffic.job import Job
from mutoscope_gateway.bus_api import HEARTBEAT_S
from mutoscope_gateway.jobs import Jobs, watch
from mutoscope_gateway.ledger import Ledger
from mutoscope_gateway.records import disclosed
from mutoscope_gateway.web import requests, responses
from mutoscope_gateway.web.callers import Callers, hold_to_priority

FORMATS = {media_type: format for format, media_type in http.MEDIA_TYPES.items()}
Reader = Callable[[web.Request], Awaitable[tuple[AnimateRequest, set[str]]]]


class AnimateApi:
    def __init__(self, service: Service, jobs: Jobs, ledger: Ledger | None, callers: Callers):
        self._service, self._jobs, self._ledger, self._callers = service, jobs, ledger, callers

    async def post(self, request: web.Request) -> web.StreamResponse:
        key = await self._callers.identify(request)
        if requests.wants_background(request):
            record = await self.submit(request, key, requests.read_job)
            location = f"{http.ANIMATIONS}/{quote(record.job_id, safe='')}"
            headers = {"Location": location, "Preference-Applied": "respond-async"}
            return responses.as_json(record, 202, headers)
        with _span(request), ExitStack() as reserved:
            with self._counting_failures(key):
                asked, given = await self._read(request, key, requests.read_job)
                wanted = requests.negotiate(request, requests.offered_types(asked, given))
                if not self._service.is_serving:
                    raise JobError("overloaded", "This gateway is not ready. Send again.", 1.0)
                if key.quota_s is not None:
                    model = asked.model or self._jobs.admission.default_model or ""
                    job_s = self._jobs.steering.cold_starts.job_s(model, time.monotonic())
                    self._callers.reserve(key, job_s)
                    reserved.callback(self._callers.release, key, job_s)
            if wanted == http.EVENT_STREAM:
                return await self._stream(request, asked, key)
            asked.format = FORMATS.get(wanted, asked.format)
            ending = await self._run(job := self._jobs.new(asked, key.name), key)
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
        if (
            any(each.state != "warm" for each in models)
            and not await self._jobs.link.hears_itself()
        ):
            message = "NATS does not answer, so this gateway cannot tell which models have workers."
            raise JobError("overloaded", message, 2.0)
        return responses.as_json(
            http.ModelList(models, [OpenAiModel(each.name) for each in models])
        )

    async def submit(self, request: web.Request, key: Key, read: Reader) -> JobRecord:
        """Stores a background job, and gives its record as the caller may see it."""
        with _span(request), self._counting_failures(key):
            asked, given = await self._read(request, key, read)
            if self._ledger is None:
                raise responses.no_ledger()
            if asked.job_id in (".", ".."):  # clients take these out of a path, even when escaped
                raise JobError("invalid", f"No URL can name the `job_id` {asked.job_id!r}.")
            if "timeout_s" not in given:
                asked.timeout_s = limits.MAX_TIMEOUT_S
            origin = requests.origin_of(request)
            try:
                record = await self._ledger.background.add(asked, key.name, origin)
            except ShareIsFull as full:
                raise responses.HttpError(
                    429, full.message, full.code, full.retry_after_s
                ) from None
            return await self._ledger.records.shown(record, key.name, origin)

    async def _read(
        self, request: web.Request, key: Key, read: Reader
    ) -> tuple[AnimateRequest, set[str]]:
        self._callers.count_job(key)
        asked, given = await read(request)
        hold_to_priority(asked, key, "priority" in given)
        return asked, given

    @contextmanager
    def _counting_failures(self, key: Key) -> Iterator[None]:
        """Of requests that never become jobs."""
        try:
            yield
        except JobError as error:
            self._jobs.stats.failed(None, problem := Problem.of(error))
            error.message = disclosed(problem, key.name).message
            raise

    async def _run(self, job: Job, key: Key, on_change: Callable[[], None] | None = None) -> Ending:
        running = self._service.link.spawn(self._jobs.run(job, on_change))
        running.add_done_callback(lambda _: self._callers.spend(key, job.record.gpu_s))
        try:
            ending = await asyncio.shield(running)
        except asyncio.CancelledError:
            # The caller hung up. Its id stays free, as it may be about to send again.
            self._jobs.stop(job, JobError.cancelled(retry_after_s=0))
            raise
        if isinstance(ending, Problem):
            return disclosed(ending, key.name)
        if ending.video_ref is None:
            return ending
        try:
            video = await self._jobs.video_of(ending)
        except JobError as error:
            return Problem.of(error)
        return msgspec.structs.replace(ending, video=video, video_ref=None)

    async def _stream(
        self, request: web.Request, asked: AnimateRequest, key: Key
    ) -> web.StreamResponse:
        news: asyncio.Queue[Progress | None] = asyncio.Queue()
        stream, job = responses.EventStream(), self._jobs.new(asked, key.name)
        await stream.prepare(request)
        running = asyncio.create_task(self._run(job, key, watch(job, news.put_nowait)))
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


def _span(request: web.Request) -> AbstractContextManager[object]:
    parent, kind = trace_context(request.headers), trace.SpanKind.SERVER
    return tracer.start_as_current_span("job", parent, kind, record_exception=False)


async def _next(news: asyncio.Queue[Progress | None], job: Job) -> Progress | None:
    try:
        return await asyncio.wait_for(news.get(), HEARTBEAT_S)
    except TimeoutError:
        return job.progress_at(time.monotonic())
