"""Sends one request and waits for its reply, sending it again if its gateway goes silent."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from nats.errors import NoRespondersError

from mutoscope.bus.tracing import trace_headers
from mutoscope.errors import JobError
from mutoscope.protocol import subjects
from mutoscope.protocol.public import (
    BACK_OFF_HEADER,
    PROGRESS_HEADER,
    AnimateRequest,
    AnimateResult,
    Problem,
    Progress,
)
from mutoscope.traffic.resending import RETRY_S, Resending

OnProgress = Callable[[Progress], object]


class SustainedOverload(JobError):
    """The gateway refused at once, and left the backing off to its caller."""


class _Failure(msgspec.Struct):
    error: Problem | None = None


async def exchange(
    nats: Nats, region: str, request: AnimateRequest, on_progress: OnProgress | None
) -> AnimateResult:
    """Raises NoRespondersError if the region has no gateway to begin with."""
    inbox = nats.new_inbox()
    reply_to, progress_to = f"{inbox}.reply", f"{inbox}.progress"
    messages: asyncio.Queue[Msg] = asyncio.Queue()
    subscription = await nats.subscribe(f"{inbox}.*", cb=messages.put)
    resending = Resending(request.timeout_s, time.monotonic())
    try:
        while True:
            resending.check(now_s := time.monotonic())
            # Never while the bus is away: the request would wait in a buffer, and run too late.
            if nats.is_connected and (timeout_s := resending.send(now_s)):
                body = msgspec.json.encode(msgspec.structs.replace(request, timeout_s=timeout_s))
                headers = trace_headers() | {PROGRESS_HEADER: progress_to}
                await nats.publish(subjects.animate(region), body, reply_to, headers)
            try:
                async with asyncio.timeout(RETRY_S):
                    message = await messages.get()
            except TimeoutError:
                continue
            if message.subject == progress_to:
                resending.on_progress(time.monotonic())
                if on_progress:
                    on_progress(msgspec.json.decode(message.data, type=Progress))
            elif message.data:
                if problem := msgspec.json.decode(message.data, type=_Failure).error:
                    is_ours = BACK_OFF_HEADER in (message.headers or {})
                    kind = SustainedOverload if is_ours else JobError
                    raise kind(problem.code, problem.message, problem.retry_after_s)
                return msgspec.json.decode(message.data, type=AnimateResult)
            elif not resending.outwaits_absence(time.monotonic()):
                raise NoRespondersError  # an empty reply is the server's word that nobody listens
    finally:
        with suppress(NatsError):
            await subscription.unsubscribe()
