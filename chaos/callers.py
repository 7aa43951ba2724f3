"""Callers that are slow, or gone."""

import asyncio
import base64
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import msgspec
import numpy as np
import psutil

import mutoscope
from chaos import model
from chaos.promise import Promise, Promises
from chaos.stack import Memory, Stack, running, time_until
from chaos.traffic import PICTURE, steadily
from mutoscope.protocol import subjects
from mutoscope.protocol.http import ANIMATIONS

WORKERS, PER_S, QUIET_S, HARM_S = 4, 8.0, 5.0, 10.0
STALLED, UPLOAD_BYTES, HALF_OPEN = 40, 40_000_000, 200
MOST_MB, MOST_DELAY_S, LET_GO_S = 1250, 0.5, 35.0
SLOW_CONSUMER_S = 10.0  # nats-server slows a gateway that writes to one, until it hangs up on it
LARGE = {
    "job_id": "large",
    "size": 768,
    "frames": 32,
    "format": "gif",
    "params": {"video": "noise"},
}
ONE_MESSAGE = LARGE | {"job_id": "one message", "frames": 6}


async def trial() -> Promises:
    """Uploads stall, readers stop reading and callers vanish, while others send small jobs."""
    flags = ["--workers", str(WORKERS), "--model", model.SPEC, "--max-wait", "5"]
    async with running(*flags) as stack, mutoscope.connect(stack.facts.nats_url) as client:

        async def bystander(number: int) -> float:
            """Its latency, which is infinite if it is not served. Every other one uses the bus."""
            sent_s, params = time.monotonic(), {"seconds": 0.0}
            with suppress(mutoscope.JobError):
                if number % 2:
                    await client.animate(PICTURE, "", params=params)
                if number % 2 or (await stack.post(PICTURE, params=params))[0] == 200:
                    return time.monotonic() - sent_s
            return float("inf")

        video_bytes = len((await stack.post(PICTURE, **LARGE))[1]["video"]) * 3 // 4
        reply_bytes = len((await client.animate(PICTURE, "", **ONE_MESSAGE)).video) * 4 // 3
        usual_s = np.percentile(await steadily(bystander, PER_S, QUIET_S), 95)
        with ExitStack() as sockets:
            rude = Rude(stack, sockets)
            harms = {
                rude.stall_upload: f"uploads stall after {UPLOAD_BYTES / 1e6:.0f} MB",
                rude.stop_reading: f"readers leave {video_bytes / 1e6:.0f} MB unread",
                rude.vanish: f"callers hang up, and {HALF_OPEN} never end a request",
                rude.go_deaf: f"replies of {reply_bytes / 1e6:.0f} MB go unread on the bus",
            }
            for harm, text in harms.items():
                memory = Memory(stack.pids("gateway")[0])
                latencies_s, _ = await asyncio.gather(
                    steadily(bystander, PER_S, HARM_S), repeat(harm)
                )
                p95_s = np.percentile(latencies_s, 95, method="higher")
                delay_s = SLOW_CONSUMER_S if harm == rude.go_deaf else MOST_DELAY_S
                yield Promise(
                    f"{STALLED} {text}. The gateway stays under {MOST_MB:,} MB, and others' p95 "
                    f"grows by under {delay_s:g} s",
                    memory.peak_mb < MOST_MB
                    and p95_s < usual_s + delay_s
                    and max(latencies_s) < float("inf"),
                    f"{memory.peak_mb:,.0f} MB; from {usual_s * 1000:.0f} to {p95_s * 1000:.0f} ms",
                )

            async def has_let_go() -> bool:
                return not rude.open_transfers() and not any(p.jobs for p in await stack.status())

            let_go_s = await time_until(has_let_go, LET_GO_S)
            yield Promise(
                "The gateway lets every one of them go, and no worker stays held",
                let_go_s <= LET_GO_S,
                f"{rude.open_transfers()} transfers open after {min(let_go_s, LET_GO_S):.0f} s "
                f"more; {memory.now_mb:,.0f} MB",
            )


async def repeat(harm: Callable[[int], Awaitable[None]]) -> None:
    for number in range(STALLED):
        await asyncio.gather(harm(number), asyncio.sleep(HARM_S / STALLED))


class Rude:
    """Callers on plain sockets, which read nothing."""

    def __init__(self, stack: Stack, sockets: ExitStack) -> None:
        self._facts, self._sockets = stack.facts, sockets
        self._transfers: list[socket.socket] = []
        self._bus: socket.socket | None = None

    def open_transfers(self) -> int:
        """Those that the gateway has neither answered with an error nor given up on."""
        ours = {each.getsockname()[1] for each in self._transfers}
        gateway_port = urlsplit(self._facts.http_url).port
        return sum(
            each.status == "ESTABLISHED"
            and each.laddr.port == gateway_port
            and each.raddr.port in ours
            for each in psutil.net_connections("tcp4")
        )

    async def stall_upload(self, _: int) -> None:
        head = self._head("POST", ANIMATIONS, 2 * UPLOAD_BYTES)
        self._transfers.append(await self._send(self._facts.http_url, head + b"A" * UPLOAD_BYTES))

    async def stop_reading(self, number: int) -> None:
        """By turns the file, JSON, and a stream of events."""
        request = self._head("GET", f"{ANIMATIONS}/large/video")
        if accept := (None, "application/json", "text/event-stream")[number % 3]:
            request = self._head("POST", ANIMATIONS, len(body := job(**LARGE)), accept) + body
        self._transfers.append(await self._send(self._facts.http_url, request))

    async def go_deaf(self, _: int) -> None:
        if self._bus is None:
            url = urlsplit(self._facts.nats_url)
            who = msgspec.json.encode(
                {"user": url.username, "pass": url.password, "verbose": False}
            )
            self._bus = await self._send(url.geturl(), b"CONNECT %b\r\nSUB _INBOX.deaf 1\r\n" % who)
        subject, body = subjects.animate(subjects.DEFAULT_REGION).encode(), job(**ONE_MESSAGE)
        with suppress(OSError):  # the server hangs up on a slow consumer
            self._bus.send(b"PUB %b _INBOX.deaf %d\r\n%b\r\n" % (subject, len(body), body))

    async def vanish(self, _: int) -> None:
        body = job(params={"seconds": 600})
        for _ in range(HALF_OPEN // STALLED):
            await self._send(self._facts.http_url, self._head("POST", ANIMATIONS)[:-2])
        caller = await self._send(
            self._facts.http_url, self._head("POST", ANIMATIONS, len(body)) + body
        )
        await asyncio.sleep(0.1)
        caller.close()

    def _head(self, method: str, path: str, size_bytes: int = 0, accept: str = "*/*") -> bytes:
        return (
            f"{method} {path} HTTP/1.1\r\nHost: gateway\r\nAccept: {accept}\r\n"
            f"Authorization: Bearer {self._facts.api_key}\r\nContent-Length: {size_bytes}\r\n\r\n"
        ).encode()

    async def _send(self, url: str, data: bytes) -> socket.socket:
        address = urlsplit(url)
        caller = socket.create_connection((address.hostname, address.port), timeout=10)
        self._sockets.enter_context(caller)
        with suppress(ConnectionError):
            await asyncio.to_thread(caller.sendall, data)
        return caller


def job(**fields: object) -> bytes:
    return msgspec.json.encode({"image": base64.b64encode(PICTURE).decode(), "prompt": ""} | fields)
