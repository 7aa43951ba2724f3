"""Asks every process on the bus how it is."""

import asyncio
import secrets
from collections.abc import Collection
from contextlib import suppress

import msgspec
from nats.aio.client import Client as Nats

from mutoscope.protocol import subjects
from mutoscope.protocol.status import ServiceStatus

WINDOW_S, PATIENCE_S = 0.25, 1.5


async def discover(nats: Nats, expected: Collection[str] = ()) -> list[ServiceStatus]:
    """Waits longer for the ids that are `expected`, as they may be busy or far away."""
    found: dict[str, ServiceStatus] = {}

    async def hear() -> None:
        if data := (await answers.next_msg(None)).data:
            status = msgspec.json.decode(data, type=ServiceStatus)
            found[status.id] = status

    inbox = f"{subjects.CLIENT_INBOX}{secrets.token_hex(12)}"
    answers = await nats.subscribe(inbox)
    try:
        await nats.publish(subjects.STATUS, reply=inbox)
        await asyncio.sleep(WINDOW_S)
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_S - WINDOW_S):
                while answers.pending_msgs or any(each not in found for each in expected):
                    await hear()
    finally:
        await answers.unsubscribe()
    return sorted(found.values(), key=lambda process: (process.region, process.id))
