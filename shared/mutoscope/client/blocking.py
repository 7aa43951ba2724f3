"""The client for code without an event loop, and for notebooks, whose loop is taken."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, Unpack

from mutoscope.client.animation import Animation, Picture
from mutoscope.client.asynchronous import Client, Options, connect
from mutoscope.client.exchange import OnProgress
from mutoscope.protocol.public import ServiceStatus

T = TypeVar("T")


class BlockingClient:
    """Made by `connect_blocking`. It has Client's methods, and threads may share it."""

    def __init__(self, client: Client, loop: asyncio.AbstractEventLoop) -> None:
        self._client = client
        self._loop = loop

    def animate(
        self,
        image: Picture,
        prompt: str,
        *,
        region: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[Options],
    ) -> Animation:
        """`on_progress` is called from the client's own thread. Ctrl-C cancels the job."""
        job = self._client.animate(image, prompt, region=region, on_progress=on_progress, **options)
        return _wait(job, self._loop)

    def cancel(self, job_id: str, *, region: str | None = None) -> bool:
        return _wait(self._client.cancel(job_id, region=region), self._loop)

    def status(self) -> list[ServiceStatus]:
        return _wait(self._client.status(), self._loop)


def _wait(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.05), loop).result()  # lets it say so
        raise


@contextmanager
def connect_blocking(
    nats_url: str | None = None, *, region: str | None = None
) -> Iterator[BlockingClient]:
    """As `connect`. The connection lives in a thread, so it stays up between calls."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="mutoscope-client", daemon=True)
    thread.start()
    try:
        connection = connect(nats_url, region=region)
        client = _wait(connection.__aenter__(), loop)
        try:
            yield BlockingClient(client, loop)
        finally:
            _wait(connection.__aexit__(None, None, None), loop)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
