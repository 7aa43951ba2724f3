"""Connects to NATS: one try at first, so that a wrong address shows, and then for ever."""

import asyncio
import logging
import os
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from nats.aio.client import Client as Nats
from nats.errors import Error as NatsError
from nats.errors import SecureConnWantedError

from mutoscope.bus.nats_client import NatsClient
from mutoscope.errors import MutoscopeError

log = logging.getLogger(__name__)

DEFAULT_PORT = 4222
DEFAULT_URL = f"nats://127.0.0.1:{DEFAULT_PORT}"
TLS_FILES = ("ca", "cert", "key")
FILES = ("creds", *TLS_FILES, "flight_ca")
CREDS_MARKS = (b"BEGIN NATS USER JWT", b"BEGIN USER NKEY SEED")
DENIED = "permissions violation"
CLOSE_S = 0.5
HEADER_ROOM_BYTES = 4096
OTHER_FIELDS_BYTES = 80_000  # a prompt and parameters at their limits


def default_url() -> str:
    return os.environ.get("MUTOSCOPE_NATS_URL") or DEFAULT_URL


async def open_connection(
    url: str, name: str, inbox_prefix: str = "_INBOX", nats: Nats | None = None
) -> Nats:
    """`nats` is a new client to connect, for an owner that had to hand it out beforehand."""
    server, nats, options = url.partition("?")[0], nats or NatsClient(), _file_options(url)
    first_error: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
    complained_of = None

    async def on_error(error: Exception) -> None:
        # Dropped messages are reported here alone. A failing reconnection repeats itself.
        nonlocal complained_of
        if not first_error.done():
            first_error.set_result(error)
        elif DENIED in str(error) and "subscription" in str(error):
            pass  # `check_role` says it better
        elif complained_of != (complained_of := (str(error), nats.stats["reconnects"])):
            log.warning("NATS: %s", str(error) or type(error).__name__)

    connecting = asyncio.ensure_future(
        nats.connect(
            server,
            name=name,
            inbox_prefix=inbox_prefix,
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
        raise MutoscopeError(_explain(url, error)) from None  # its text may quote the URL
    finally:
        connecting.cancel()
        first_error.cancel()
    return nats


async def close_connection(nats: Nats) -> None:
    """For one that JetStream may have blocked. `close` waits until the server has read it all."""
    with suppress(TimeoutError, OSError):
        await asyncio.wait_for(nats.close(), CLOSE_S)


async def check_role(nats: Nats, deed: str, url_name: str) -> None:
    """Call it after subscribing. Otherwise a denied permission shows only as a timeout."""
    # nats-py writes a flush's PING ahead of what it has buffered, so the second one tells.
    for _ in range(2):
        await nats.flush()
    if DENIED in str(nats.last_error):
        raise MutoscopeError(f"These credentials may not {deed}. Use the stack's `{url_name}`.")


def room_bytes(nats: Nats) -> int:
    """The largest safe body. nats-py ignores headers in its check, and the server does not."""
    return nats.max_payload - HEADER_ROOM_BYTES


def fits_as_json(nats: Nats, size_bytes: int) -> bool:
    """Whether a file of this size fits in one message as base64, beside the other fields."""
    return size_bytes * 4 / 3 + OTHER_FIELDS_BYTES <= room_bytes(nats)


def files_of(url: str) -> dict[str, str]:
    """From the end of a URL such as tls://host:4222?creds=FILE&ca=FILE&cert=FILE&key=FILE."""
    return dict(parse_qsl(url.partition("?")[2], keep_blank_values=True))


def demands_tls(url: str) -> bool:
    return url.startswith(("tls://", "wss://")) or not files_of(url).keys().isdisjoint(TLS_FILES)


def _file_options(url: str) -> dict[str, Any]:
    files = files_of(url)
    if files.keys() - FILES:
        raise MutoscopeError(f"After its ?, a NATS URL takes only these files: {', '.join(FILES)}.")
    for name, path in files.items():
        if not os.access(path, os.R_OK):
            raise MutoscopeError(f"Cannot read the NATS URL's `{name}` file, {path}.")
    # nats-py looks for these for ever.
    if "creds" in files and not all(m in Path(files["creds"]).read_bytes() for m in CREDS_MARKS):
        raise MutoscopeError(
            f"{files['creds']} is no NATS credentials file, with a JWT and a seed."
        )
    options: dict[str, Any] = {"user_credentials": files.get("creds")}
    if files.keys() & TLS_FILES:
        try:
            options["tls"] = ssl.create_default_context(cafile=files.get("ca"))
            if "cert" in files:
                options["tls"].load_cert_chain(files["cert"], files.get("key"))
        except OSError as error:
            raise MutoscopeError(f"The NATS URL's TLS files are not valid: {error}") from error
    return options


def _explain(url: str, error: Exception) -> str:
    where = url.rpartition("@")[2]
    if "authorization" in str(error).lower():
        return (
            f"The NATS server at {where} refused the credentials. Pass --data DIR, or use a URL "
            "from that folder's stack.json."
        )
    if isinstance(error, ssl.SSLError | SecureConnWantedError):
        return f"There is no secure connection to the NATS server at {where}: {error}"
    return (
        f"No NATS server answers at {where} ({str(error) or 'timed out'}). Start a stack with "
        "`mutoscope up --data DIR`. Without one, `animate` takes --local, and `events` --store."
    )
