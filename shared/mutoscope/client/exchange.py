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

OnProgress = Callable[[Progress], object]

SILENCE_S = 3.0  # a gateway sends progress every second
PATIENCE_S = 30.0
RETRY_S = 0.25
LATE_REPLY_S = 1.0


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
    heard_s = send_at_s = time.monotonic()
    deadline_s, sent = heard_s + request.timeout_s, 0
    try:
        while (now_s := time.monotonic()) < deadline_s + LATE_REPLY_S:
            if now_s - heard_s > PATIENCE_S:
                raise JobError("failed", f"No gateway has answered for {PATIENCE_S:g} s.", 1.0)
            # Never while the bus is away: the request would wait in a buffer, and run too late.
            if nats.is_connected and send_at_s <= now_s and (not sent or now_s < deadline_s):
                left = msgspec.structs.replace(request, timeout_s=deadline_s - now_s)
                body = msgspec.json.encode(left if sent else request)
                headers = trace_headers() | {PROGRESS_HEADER: progress_to}
                await nats.publish(subjects.animate(region), body, reply_to, headers)
                send_at_s, sent = now_s + SILENCE_S, sent + 1
            try:
                async with asyncio.timeout(RETRY_S):
                    message = await messages.get()
            except TimeoutError:
                continue
            if message.subject == progress_to:
                heard_s = time.monotonic()
                send_at_s = heard_s + SILENCE_S
                if on_progress:
                    on_progress(msgspec.json.decode(message.data, type=Progress))
            elif message.data:
                if problem := msgspec.json.decode(message.data, type=_Failure).error:
                    is_ours = BACK_OFF_HEADER in (message.headers or {})
                    kind = SustainedOverload if is_ours else JobError
                    raise kind(problem.code, problem.message, problem.retry_after_s)
                return msgspec.json.decode(message.data, type=AnimateResult)
            elif sent == 1:  # an empty reply is the server's word that nobody listens
                raise NoRespondersError
            else:
                send_at_s = time.monotonic() + RETRY_S
        raise JobError.timed_out(request.timeout_s)
    finally:
        with suppress(NatsError):
            await subscription.unsubscribe()
