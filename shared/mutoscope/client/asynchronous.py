"""The asynchronous client, on which the blocking one is built."""

import asyncio
import base64
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from random import Random
from typing import Any, Literal, TypedDict, Unpack

import msgspec
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from nats.errors import NoRespondersError
from nats.js.errors import NotFoundError, ServiceUnavailableError
from opentelemetry.trace import SpanKind

from mutoscope.bus.connection import default_url, fits_as_json, open_connection
from mutoscope.bus.discovery import discover
from mutoscope.bus.nats_client import Inline
from mutoscope.bus.object_store import ObjectStore
from mutoscope.bus.tracing import trace_headers, tracer
from mutoscope.client.animation import Animation, Picture, is_web_address, picture_bytes
from mutoscope.client.events import Event, call, send_events
from mutoscope.errors import JobError
from mutoscope.protocol import public, subjects
from mutoscope.protocol.events import Labelled, LabelRequest
from mutoscope.protocol.limits import MAX_PARAMS_BYTES
from mutoscope.protocol.params import REF
from mutoscope.protocol.status import ServiceStatus
from mutoscope.traffic.retries import RETRY_S, ResendTimer, RetryBudget, backoff_s

RETRIES = 3
RETRY_SHARE, RETRY_RESERVE = 0.1, 10
FIRST_BACKOFF_S = 0.25


OnProgress = Callable[[public.Progress], object]


class _SustainedOverload(JobError):
    """The gateway refused at once, and left the backing off to its caller."""


class _Failure(msgspec.Struct):
    error: public.Problem | None = None


class Options(TypedDict, total=False):
    """The optional fields of a request. docs/animating.md gives their defaults and limits."""

    seed: int | None
    size: int | None
    aspect_ratio: str | None
    frames: int | None
    seconds: float | None
    format: public.VideoFormat
    model: str | None
    params: dict[str, Any]
    priority: public.Priority
    pin: bool
    quality: Literal["best", "any"]
    user: str | int | None
    job_id: str | None
    timeout_s: float


def make_request(image: Picture, prompt: str, options: Options) -> public.AnimateRequest:
    """Always with an id, which is what makes it safe to send again."""
    job_id = uuid.uuid4().hex if options.get("job_id") is None else options["job_id"]
    fields: dict[str, Any] = {
        **({"image_url": image} if is_web_address(image) else {"image": picture_bytes(image)}),
        "prompt": prompt,
        **options,
        "job_id": job_id,
    }
    if isinstance(params := options.get("params"), dict):
        fields["params"] = {name: _as_param(value) for name, value in params.items()}
    return public.parse_request(fields)


def _as_param(value: object) -> object:
    """A path or a file's bytes is a picture. A plain string is always text."""
    is_picture = isinstance(value, bytes | os.PathLike)
    return base64.b64encode(picture_bytes(value)).decode() if is_picture else value  # type: ignore[arg-type]


class Client:
    """Made by `connect`. One client can run any number of jobs at once."""

    def __init__(self, nats: Nats, url: str, region: str | None) -> None:
        self._nats, self._url = nats, url
        self._region = region
        self._budget = RetryBudget(RETRY_SHARE, RETRY_RESERVE)

    async def animate(
        self,
        image: Picture,
        prompt: str,
        *,
        region: str | None = None,
        on_progress: OnProgress | None = None,
        retries: int = RETRIES,
        **options: Unpack[Options],
    ) -> Animation:
        """Runs one job. Raises JobError if it ends without a video.

        `image` is a path, a file's bytes, or a web address for the gateway to fetch. Cancelling
        the calling task cancels the job. Under sustained overload it backs off and sends again, up
        to `retries` times.
        """
        request = make_request(image, prompt, options)
        with tracer.start_as_current_span("animate", kind=SpanKind.CLIENT):
            try:
                region = await self._choose(region)
                try:
                    return await self._run(request, region, on_progress, retries)
                except JobError:
                    raise
                except BaseException:
                    await self._abandon(request.job_id or "", region)
                    raise
            except JobError as error:
                error.job_id = request.job_id
                raise

    async def cancel(self, job_id: str, *, region: str | None = None) -> bool:
        """False if no such job was waiting or running."""
        region = await self._choose(region)
        body = msgspec.json.encode(public.CancelRequest(job_id))
        try:
            reply = await self._nats.request(subjects.cancel(region), body, timeout=2)
        except NatsError as error:
            raise _no_gateway(region) from error
        return msgspec.json.decode(reply.data, type=public.CancelReply).cancelled

    async def send_events(
        self, table: str, events: Iterable[Event], *, timeout_s: float = 30.0
    ) -> int:
        """Returns their number once they are durable. Raises JobError if the batch is refused.

        After an overload or a lost answer it sends again, for up to `timeout_s`.
        """
        with tracer.start_as_current_span("send events", kind=SpanKind.CLIENT):
            return await send_events(self._nats, table, events, timeout_s)

    async def label(
        self,
        job_id: str,
        *,
        saved: bool | None = None,
        shared: bool | None = None,
        region: str | None = None,
    ) -> Labelled:
        """Labels the training row of a job that was sent over the bus."""
        body = msgspec.json.encode(LabelRequest(saved, shared, job_id=job_id))
        return await call(self._nats, subjects.label(await self._choose(region)), body, Labelled)

    async def status(self) -> list[ServiceStatus]:
        """Every process that answers within a quarter of a second."""
        return await discover(self._nats)

    async def _choose(self, region: str | None) -> str:
        """The given region, the client's, `local` if it has a gateway, or the first that has."""
        if region is None and self._region is None:
            with suppress(NatsError):  # any gateway answers at once to a cancellation of nothing
                await self._nats.request(subjects.cancel(subjects.DEFAULT_REGION), b"{}")
                self._region = subjects.DEFAULT_REGION
        if region is None and self._region is None:
            gateways = [found for found in await self.status() if found.service == "gateway"]
            self._region = gateways[0].region if gateways else None
        return subjects.check_region(region or self._region or subjects.DEFAULT_REGION)

    async def _run(
        self,
        request: public.AnimateRequest,
        region: str,
        on_progress: OnProgress | None,
        retries: int,
    ) -> Animation:
        files = ObjectStore(self._url, region)
        try:
            pictures = {k: v for k, v in request.long_params.items() if len(v) > MAX_PARAMS_BYTES}
            size_bytes = len(request.image or b"") + sum(map(len, pictures.values()))
            if not fits_as_json(self._nats, size_bytes):
                for name, text in pictures.items():
                    with suppress(JobError):  # then it is no picture, and the gateway says so
                        data = public.picture_from_text(text, name)
                        request.params[name] = REF + await files.put(data)
                if request.image:
                    request.image_ref = await files.put(request.image)
                    request.image = None
        except NatsError as error:
            raise _picture_not_stored(region, error) from error
        try:
            result = await self._with_backoff(request, region, on_progress, retries)
            video = await files.get(result.video_ref) if result.video_ref else result.video
        except NoRespondersError as error:
            raise _no_gateway(region) from error
        except NatsError as error:
            raise JobError("failed", f"The bus failed: {error}.", 1.0) from error
        fields: dict[str, Any] = msgspec.structs.asdict(result) | {"video": video}
        del fields["video_ref"]
        return Animation(**fields)

    async def _with_backoff(
        self, request: public.AnimateRequest, region: str, on_progress: OnProgress | None, most: int
    ) -> public.AnimateResult:
        self._budget.earn()
        deadline_s, retries = time.monotonic() + request.timeout_s, 0
        while True:
            try:
                return await self._exchange(request, region, on_progress)
            except _SustainedOverload as error:
                first_s = max(error.retry_after_s or 0, FIRST_BACKOFF_S)
                delay_s = backoff_s(first_s, retries, 0, Random())
                request.timeout_s = deadline_s - time.monotonic() - delay_s
                if retries >= most or request.timeout_s <= 0 or not self._budget.spend():
                    raise JobError(error.code, error.message, error.retry_after_s) from None
            if on_progress:
                on_progress(public.Progress(request.job_id or "", "back off", 0.0))
            await asyncio.sleep(delay_s)
            retries += 1

    async def _exchange(
        self, request: public.AnimateRequest, region: str, on_progress: OnProgress | None
    ) -> public.AnimateResult:
        """Sends again if the gateway goes silent. Raises NoRespondersError if there is none."""
        inbox = self._nats.new_inbox()
        reply_to, progress_to = f"{inbox}.reply", f"{inbox}.progress"
        messages: asyncio.Queue[Msg] = asyncio.Queue()
        subscription = await self._nats.subscribe(f"{inbox}.*", cb=Inline(messages.put))
        timer = ResendTimer(request.timeout_s, time.monotonic())
        try:
            while True:
                timer.check(now_s := time.monotonic())
                # Never while the bus is away: the request would wait in a buffer, and run too late.
                if self._nats.is_connected and (timeout_s := timer.send(now_s)):
                    body = msgspec.json.encode(
                        msgspec.structs.replace(request, timeout_s=timeout_s)
                    )
                    headers = trace_headers() | {public.PROGRESS_HEADER: progress_to}
                    if not on_progress:
                        headers[public.HEARTBEAT_HEADER] = "1"
                    await self._nats.publish(subjects.animate(region), body, reply_to, headers)
                try:
                    async with asyncio.timeout(RETRY_S):
                        message = await messages.get()
                except TimeoutError:
                    continue
                if message.subject == progress_to:
                    progress = msgspec.json.decode(message.data, type=public.Progress)
                    timer.on_progress(time.monotonic(), progress.remaining_s)
                    if on_progress:
                        on_progress(progress)
                elif message.data:
                    if problem := msgspec.json.decode(message.data, type=_Failure).error:
                        is_ours = public.BACK_OFF_HEADER in (message.headers or {})
                        kind = _SustainedOverload if is_ours else JobError
                        raise kind(problem.code, problem.message, problem.retry_after_s)
                    return msgspec.json.decode(message.data, type=public.AnimateResult)
                elif not timer.outwaits_absence(time.monotonic()):
                    raise NoRespondersError  # the server's word that nobody listens
        finally:
            with suppress(NatsError):
                await subscription.unsubscribe()

    async def _abandon(self, job_id: str, region: str) -> None:
        with suppress(NatsError):
            body = msgspec.json.encode(public.CancelRequest(job_id))
            await self._nats.publish(subjects.cancel(region), body)
            await self._nats.flush(timeout=1)


def _picture_not_stored(region: str, error: NatsError) -> JobError:
    too_big = "The picture is too big for one message"
    nobody_answers = isinstance(error, ServiceUnavailableError) and error.err_code is None
    if nobody_answers or isinstance(error, NotFoundError):
        cause = f"the region {region} has no object store: that needs a gateway, and JetStream"
        return JobError("too_large", f"{too_big}, and {cause}.")
    return JobError("overloaded", f"{too_big}, and JetStream cannot store it now ({error}).", 5.0)


def _no_gateway(region: str) -> JobError:
    return JobError(
        "overloaded",
        f"No gateway answers in the region {region}. `mutoscope status` shows what is running, "
        "and `mutoscope up --data DIR` starts a stack.",
        retry_after_s=1.0,
    )


@asynccontextmanager
async def connect(
    nats_url: str | None = None, *, region: str | None = None
) -> AsyncIterator[Client]:
    """Connects to `nats_url`, or else to MUTOSCOPE_NATS_URL, or else to 127.0.0.1:4222."""
    nats = await open_connection(url := nats_url or default_url(), "mutoscope-client")
    try:
        yield Client(nats, url, region)
    finally:
        await nats.close()
