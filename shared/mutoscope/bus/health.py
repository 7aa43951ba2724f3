"""The HTTP server that every service has: /healthz, /readyz and /metrics."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from yarl import URL

from mutoscope.errors import MutoscopeError

if TYPE_CHECKING:
    from mutoscope.bus.certificate import CertificateFiles

# Metrics need no key, and a proxy that exposes the console would expose them too.
PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")
SHUTDOWN_S = 0.5
IDLE_S = 75.0  # longer than a load balancer's usual 60, so that it is the one to hang up


def health_routes(is_ready: Callable[[], bool], refresh: Callable[[], None]) -> list[web.RouteDef]:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def readyz(_: web.Request) -> web.Response:
        if is_ready():
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)

    async def metrics(request: web.Request) -> web.Response:
        if any(name in request.headers for name in PROXY_HEADERS):
            return web.Response(text="Metrics are not served through a proxy.\n", status=403)
        refresh()
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    return [web.get(f"/{each.__name__}", each) for each in (healthz, readyz, metrics)]


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs the line of a request that it cannot parse, and that line may hold a key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


@asynccontextmanager
async def serving(
    app: web.Application, host: str, ports: list[int], files: "CertificateFiles | None" = None
) -> AsyncIterator[str]:
    """Listens on the first free port, and yields its URL. Hanging up cancels a handler."""
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        shutdown_timeout=SHUTDOWN_S,
        keepalive_timeout=IDLE_S,
        auto_decompress=False,
        access_log=None,
    )
    await runner.setup()
    tls = files.server_context() if files else None
    try:
        for port in ports:
            try:
                await web.TCPSite(runner, host, port, backlog=1024, ssl_context=tls).start()
                break
            except OSError as error:
                if port == ports[-1]:
                    raise MutoscopeError(
                        f"Cannot listen on {host}, port {port}: {error.strerror}. --http-port 0 "
                        "picks a free port."
                    ) from error
        if files and host == "127.0.0.1" and "localhost" in files.current().names:
            host = "localhost"  # such a certificate seldom has the address too
        yield str(
            URL.build(scheme="https" if tls else "http", host=host, port=runner.addresses[0][1])
        )
    finally:
        await runner.cleanup()
