"""Sends live events, and sends them again where that is safe and may help."""

import asyncio
import secrets
import time
from collections.abc import Iterable, Mapping
from datetime import datetime
from random import Random
from typing import Any, TypeVar

import msgspec
from nats.aio.client import Client as Nats
from nats.errors import Error as NatsError
from nats.errors import NoRespondersError

from mutoscope.bus.connection import room_bytes
from mutoscope.bus.tracing import trace_headers
from mutoscope.errors import JobError
from mutoscope.protocol import subjects
from mutoscope.protocol.events import EVENT_ID, Accepted
from mutoscope.protocol.ids import check_table, folded
from mutoscope.protocol.public import Problem
from mutoscope.traffic.retries import backoff_s

Event = Mapping[str, Any]
T = TypeVar("T")

ANSWER_S, FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 8.0, 0.1, 2.0


class _Refusal(msgspec.Struct):
    error: Problem | None = None


async def send_events(nats: Nats, table: str, events: Iterable[Event], timeout_s: float) -> int:
    subject, body = subjects.events(check_table(table)), _encode(events)
    if len(body) > room_bytes(nats):
        raise JobError("too_large", f"The batch has {len(body):,} bytes, too many for one message.")
    until_s, tries = time.monotonic() + timeout_s, 0
    while True:
        try:
            return (await call(nats, subject, body, Accepted)).accepted
        except JobError as error:
            delay_s = min(backoff_s(FIRST_BACKOFF_S, tries, 0, Random()), LONGEST_BACKOFF_S)
            if error.retry_after_s is None or time.monotonic() + delay_s > until_s:
                raise
        await asyncio.sleep(delay_s)
        tries = min(tries + 1, 10)


async def call(nats: Nats, subject: str, body: bytes, kind: type[T]) -> T:
    """Asks a gateway, and raises its refusal as a JobError."""
    try:
        reply = await nats.request(subject, body, ANSWER_S, headers=trace_headers() or None)
    except NoRespondersError:
        message = "No gateway answers. `mutoscope status` shows what is running."
        raise JobError("overloaded", message, 1.0) from None
    except NatsError:
        message = "No answer came, so it is not known whether this took effect."
        raise JobError("timeout", message, 1.0) from None
    if problem := msgspec.json.decode(reply.data, type=_Refusal).error:
        raise problem.error()
    return msgspec.json.decode(reply.data, type=kind)


def _encode(events: Iterable[Event]) -> bytes:
    """Every event gets an id, which is what makes it safe to send again."""
    if isinstance(events, Mapping):
        raise JobError("invalid", "`events` is a list. For one event, pass [event].")
    prefix, listed = secrets.token_urlsafe(9), list(events)
    try:
        keys = {key for key in set[str]().union(*listed) if folded(str(key)) == EVENT_ID}
        named = [
            event
            if keys and any(event.get(key) is not None for key in keys)
            else {**event, EVENT_ID: f"{prefix}{number}"}
            for number, event in enumerate(listed)
        ]
        return msgspec.json.encode({"events": named}, enc_hook=_plain)
    except (TypeError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        raise JobError("invalid", f"Each event is a dict of plain values: {error}") from error


def _plain(value: Any) -> Any:
    """For numpy's and torch's values, and for pandas' times."""
    if isinstance(value, datetime):
        return value.isoformat()
    if getattr(getattr(value, "dtype", None), "kind", "") == "M":
        value = value.astype("datetime64[us]")
    if str(getattr(value, "dtype", "")) == "float32" and not value.ndim:
        return float(str(value))  # 19.99, as a file gives, and not 19.9899997711
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} is none")
    return value.tolist()
