"""The life cycle that every service shares: connect, start, answer status, stop on a signal."""

import asyncio
import logging
import os
import secrets
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import msgspec
import uvloop
from nats.aio.msg import Msg

from mutoscope.bus.connection import open_connection
from mutoscope.bus.link import Link
from mutoscope.bus.tracing import start_logging, start_tracing
from mutoscope.protocol import subjects
from mutoscope.protocol.public import ServiceStatus
from mutoscope.traffic.config import Config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    nats_url: str
    region: str
    model: str
    max_wait_s: float | None
    device: str | None
    compile: bool
    store: Path | None
    flight_host: str | None
    config: Config
    grace_s: float


class Service:
    name: ClassVar[str]

    def __init__(self, link: Link, settings: Settings) -> None:
        self.link = link
        self.settings = settings
        self.region = settings.region
        self.ready = False

    async def start(self) -> None:
        raise NotImplementedError

    async def stop(self) -> None:
        """Winds down. Tasks that are left afterwards are cancelled."""

    def status(self) -> ServiceStatus:
        return ServiceStatus(
            service=self.name,
            id=self.link.address,
            region=self.region,
            pid=os.getpid(),
            state="ready" if self.ready else "starting",
        )

    async def answer(
        self, inbox: str, reply: msgspec.Struct, headers: dict[str, str] | None = None
    ) -> None:
        if subjects.is_client_inbox(inbox):
            await self.link.nats.publish(inbox, msgspec.json.encode(reply), headers=headers)

    @classmethod
    def run(cls, settings: Settings) -> None:
        start_logging(cls.name)
        start_tracing(cls.name)
        uvloop.run(cls._live(settings))

    @classmethod
    async def _live(cls, settings: Settings) -> None:
        address = f"{cls.name}-{secrets.token_hex(4)}"
        nats = await open_connection(
            settings.nats_url, address, inbox_prefix=subjects.SERVICE_INBOX
        )
        link = Link(nats, address)
        service = cls(link, settings)

        async def on_status(message: Msg) -> None:
            await service.answer(message.reply, service.status())

        async def serve() -> None:
            await link.open()
            await link.listen(subjects.STATUS, on_status)
            await service.start()
            service.ready = True
            log.info("%s is ready in region %s.", address, settings.region)
            await asyncio.Future()

        serving = asyncio.create_task(serve())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        try:
            await serving
        except asyncio.CancelledError:
            await service.stop()
        finally:
            await link.close()
