"""Connects to NATS: one try at first, so that a wrong address shows, and then for ever."""

import asyncio
import logging
import os
from typing import Any

from nats.aio.client import Client as Nats
from nats.errors import Error as NatsError

from mutoscope.errors import MutoscopeError

log = logging.getLogger(__name__)

DEFAULT_PORT = 4222
DEFAULT_URL = f"nats://127.0.0.1:{DEFAULT_PORT}"
HEADER_ROOM_BYTES = 4096
OTHER_FIELDS_BYTES = 80_000  # a prompt and parameters at their limits


def default_url() -> str:
    return os.environ.get("MUTOSCOPE_NATS_URL") or DEFAULT_URL


async def open_connection(url: str, name: str, **options: Any) -> Nats:
    nats = Nats()
    first_error: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
    complained_of = None

    async def on_error(error: Exception) -> None:
        # Dropped messages are reported here alone. A failing reconnection repeats itself.
        nonlocal complained_of
        if not first_error.done():
            first_error.set_result(error)
        elif complained_of != (complained_of := (str(error), nats.stats["reconnects"])):
            log.warning("NATS: %s", str(error) or type(error).__name__)

    connecting = asyncio.ensure_future(
        nats.connect(
            url,
            name=name,
            error_cb=on_error,
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.25,  # type: ignore[arg-type]
            ping_interval=5,
            **options,
        )
    )
    try:
        either: list[asyncio.Future[Any]] = [connecting, first_error]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not connecting.done():
            raise first_error.result()
        connecting.result()
    except (OSError, ValueError, NatsError) as error:
        raise MutoscopeError(
            f"No NATS server answers at {_without_secrets(url)} ({str(error) or 'timed out'}). "
            "Start a stack with `mutoscope up --data DIR`. Without one, `animate` takes --local "
            "and `events` takes --store."
        ) from error
    finally:
        connecting.cancel()
        first_error.cancel()
    return nats


def room_bytes(nats: Nats) -> int:
    """The largest safe body. nats-py ignores headers in its check, and the server does not."""
    return nats.max_payload - HEADER_ROOM_BYTES


def fits_as_json(nats: Nats, size_bytes: int) -> bool:
    """Whether a file of this size fits in one message as base64, beside the other fields."""
    return size_bytes * 4 / 3 + OTHER_FIELDS_BYTES <= room_bytes(nats)


def _without_secrets(url: str) -> str:
    return url.rpartition("@")[2]
