"""The life cycle that every service shares: connect, start, answer status, stop on a signal."""

import asyncio
import gc
import logging
import os
import secrets
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, ClassVar

import msgspec
import uvloop
from aiohttp import web
from nats.aio.msg import Msg
from nats.errors import Error as NatsError

from mutoscope.bus.connection import check_role, open_connection
from mutoscope.bus.health import health_routes, serving
from mutoscope.bus.link import Link
from mutoscope.bus.metrics import Gauges, flush_batches, start_metrics
from mutoscope.bus.settings import Settings
from mutoscope.bus.tracing import start_logging, start_tracing
from mutoscope.protocol import subjects
from mutoscope.protocol.fleet import PRESENCE_EVERY_S, Presence
from mutoscope.protocol.status import ServiceStatus

if TYPE_CHECKING:
    from mutoscope.bus.certificate import CertificateFiles

log = logging.getLogger(__name__)

GAUGES_EVERY_S = 1.0
FAREWELL_S = 0.2


class Service:
    name: ClassVar[str]
    inbox: ClassVar[str] = subjects.SERVICE_INBOX
    usual_port: ClassVar[int] = 0
    has_https: ClassVar[bool] = False  # for one whose HTTP carries more than probes and metrics

    def __init__(self, link: Link, settings: Settings) -> None:
        self.link = link
        self.settings = settings
        self.region = settings.region
        self.ready = self.stopping = False
        self.hurried = False  # by a second signal
        self.app = web.Application()
        self._http_url: str | None = None

    @property
    def is_serving(self) -> bool:
        return self.ready and not self.stopping and self.link.nats.is_connected

    def certificate_files(self) -> "CertificateFiles | None":
        if not (self.settings.tls_cert or self.settings.tls_key):
            return None
        from mutoscope.bus.certificate import CertificateFiles  # slow to import

        return CertificateFiles(self.settings.tls_cert, self.settings.tls_key)

    async def start(self) -> None:
        raise NotImplementedError

    async def stop(self) -> None:
        """Winds down. Tasks that are left afterwards are cancelled."""

    async def wait_for(self, is_done: Callable[[], object], grace_s: float) -> None:
        """For winding down: until it is done, the grace is over or a second signal comes."""
        until_s = time.monotonic() + grace_s
        while not (is_done() or self.hurried) and time.monotonic() < until_s:
            await asyncio.sleep(0.02)

    def status(self) -> ServiceStatus:
        return ServiceStatus(
            service=self.name,
            id=self.link.address,
            region=self.region,
            pid=os.getpid(),
            state="ready" if self.ready else "starting",
            http_url=self._http_url,
        )

    async def tell_presence(self) -> None:
        presence = Presence.of(self.status(), self.stopping)
        with suppress(NatsError, TimeoutError):
            await self.link.tell(subjects.PRESENCE, subjects.EVERYWHERE, presence)
            if presence.is_leaving:  # the process may end at once
                await asyncio.wait_for(self.link.nats.flush(), FAREWELL_S)

    async def answer(
        self, inbox: str, reply: msgspec.Struct, headers: dict[str, str] | None = None
    ) -> None:
        if subjects.is_client_inbox(inbox):
            await self.link.nats.publish(inbox, msgspec.json.encode(reply), headers=headers)

    @classmethod
    def run(cls, settings: Settings) -> None:
        start_logging(cls.name)
        start_tracing(cls.name)
        start_metrics(cls.name)
        uvloop.run(cls._connect(settings))

    @classmethod
    async def _connect(cls, settings: Settings) -> None:
        address = f"{cls.name}-{secrets.token_hex(4)}"
        link = Link(await open_connection(settings.nats_url, address, cls.inbox), address)
        try:
            await link.open()
            await check_role(link.nats, "run a service", "admin_nats_url")
            await cls(link, settings)._live()
        finally:
            await link.close()
            flush_batches()

    async def _live(self) -> None:
        gauges = Gauges()

        def refresh() -> None:
            gauges.update(self.status(), self.is_serving)
            flush_batches()

        async def on_status(message: Msg) -> None:
            await self.answer(message.reply, self.status())

        async def stay_present() -> None:
            while True:
                await self.tell_presence()
                await asyncio.sleep(PRESENCE_EVERY_S)

        async def serve() -> None:
            await self.link.listen(subjects.STATUS, on_status)
            self.link.spawn(stay_present())
            await self.start()
            gc.freeze()  # or every full collection would walk the imported modules again
            self.ready = True
            log.info("%s is ready in region %s.", self.link.address, self.region)
            while True:
                refresh()
                await asyncio.sleep(GAUGES_EVERY_S)

        def on_signal() -> None:
            self.hurried = self.stopping
            working.cancel()

        self.app.add_routes(health_routes(lambda: self.is_serving, refresh))
        port = self.settings.http_port
        ports = [self.usual_port, 0] if port is None else [port]
        files = self.certificate_files() if self.has_https else None
        async with serving(self.app, self.settings.http_host, ports, files) as self._http_url:
            working = asyncio.create_task(serve())
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, on_signal)
            try:
                await working
            except asyncio.CancelledError:
                self.stopping = True
                await self.tell_presence()
                await self.stop()
