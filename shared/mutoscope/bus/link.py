"""Typed messages between services, of any size, over core NATS alone.

A body too big for one message goes as its first chunk, with a header that says where the rest
is. The receiver pulls the other chunks one at a time, so it can never be flooded.
"""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import cache
from types import CoroutineType
from typing import Any, cast

import msgspec
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.errors import Error as NatsError
from nats.errors import NoRespondersError
from nats.errors import TimeoutError as NatsTimeout
from opentelemetry import context

from mutoscope.bus.connection import room_bytes
from mutoscope.bus.nats_client import Inline
from mutoscope.bus.tasks import end_task
from mutoscope.bus.tracing import continue_trace, trace_context, trace_headers
from mutoscope.protocol.internal import ChunkRequest, Loan
from mutoscope.protocol.subjects import (
    ALIVE,
    CHUNK,
    READER_INBOX,
    SERVICE_INBOX,
    Answer,
    Channel,
    Sent,
)
from mutoscope.traffic.liveness import PROBE_EVERY_S, Liveness, Probed

log = logging.getLogger(__name__)

REST_HEADER = "Mutoscope-Rest"
CHUNK_BYTES = 1_000_000
CHUNK_TIMEOUT_S, ECHO_TIMEOUT_S = 5.0, 0.5
ECHO = ChunkRequest("", 0)  # which every process answers, with nothing
KEEP_BODY_S = 60.0
LONGEST_CALL_S = 86_400.0
NO_RESPONDERS = "503"  # the `Status` that the server answers with
ANSWERED = {"internal": (f"{SERVICE_INBOX}.",), "bulk": (f"{SERVICE_INBOX}.", f"{READER_INBOX}.")}


class Link:
    """One process's end of the bus. `address` is unique to the process."""

    def __init__(self, nats: Nats, address: str) -> None:
        self.nats = nats
        self.address = address
        self._bodies: dict[str, bytes] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._inbox = ""
        self._asked: dict[str, asyncio.Future[Msg]] = {}  # by the subject of the reply

    async def open(self) -> None:
        await self.serve(CHUNK, self.address, self._next_chunk)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def close(self) -> None:
        for task in self._tasks:
            end_task(task)
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.nats.close()

    async def listen(
        self, subject: str, handle: Callable[[Msg], Awaitable[None]], queue: str = ""
    ) -> Subscription:
        """Handles each message in a task of its own, within the trace that it came with."""

        async def traced(message: Msg) -> None:
            context.attach(trace_context(message.headers))
            await handle(message)

        async def on_message(message: Msg) -> None:
            if _is_published(message):
                self.spawn(traced(message))

        return await self.nats.subscribe(subject, queue, on_message)

    async def serve(
        self,
        channel: Channel[Sent, Answer],
        address: str,
        handle: Callable[[Sent], Coroutine[Any, Any, Answer] | Answer],
        queue: str = "",
    ) -> Subscription:
        """A handler that has to wait gives a coroutine, which gets a task. Any other is spared."""
        answered, decode = ANSWERED[channel.area], _decoder(channel.sent).decode

        async def answer(message: Msg, result: Any) -> None:
            if isinstance(result, CoroutineType):
                result = await result
            if message.reply.startswith(answered):
                body, headers = self._pack(result)
                await self.nats.publish(message.reply, body, headers=headers)

        async def pull_and_answer(message: Msg) -> None:
            await answer(message, handle(await self._unpack(message, channel.sent)))

        def begin(message: Msg) -> Any:
            if message.headers:
                continue_trace(message.headers)
                if REST_HEADER in message.headers:
                    return self.spawn(pull_and_answer(message))
            if isinstance(result := handle(decode(message.data)), CoroutineType):
                task = self.spawn(answer(message, result))
                task.add_done_callback(lambda _: result.close())  # if it never began
                return task
            return result

        async def on_message(message: Msg) -> None:
            try:
                if _is_published(message):
                    result = Context().run(begin, message)
                    if message.reply and not isinstance(result, asyncio.Task):
                        await answer(message, result)
            except Exception as error:
                _log_dropped(error)

        return await self.nats.subscribe(channel.subject(address), queue, Inline(on_message))

    async def tell(self, channel: Channel[Sent, Any], address: str, message: Sent) -> None:
        """Sends what may be lost. While the bus is away it is dropped, as it would arrive stale."""
        if self.nats.is_connected:
            body, headers = self._pack(message, channel.is_traced)
            await self.nats.publish(channel.subject(address), body, headers=headers)

    async def ask(
        self, channel: Channel[Sent, Answer], address: str, message: Sent, timeout_s: float = 1.0
    ) -> Answer:
        """Raises NoRespondersError if nobody listens, and another NatsError if nobody answers.

        It does the work of nats-py's `request`, without the `wait_for` that makes that costly.
        """
        if not self._inbox:
            self._inbox = self.nats.new_inbox()
            await self.nats.subscribe(f"{self._inbox}.*", cb=Inline(self._on_reply))
        body, headers = self._pack(message, channel.is_traced)
        # It is random, or a process that has seen one could forge the answers to others.
        reply_to, loop = f"{self._inbox}.{os.urandom(8).hex()}", asyncio.get_running_loop()
        waiting = self._asked[reply_to] = loop.create_future()
        timer = loop.call_later(timeout_s, _time_out, waiting)
        try:
            await self.nats.publish(channel.subject(address), body, reply_to, headers)
            reply = await waiting
        finally:
            timer.cancel()
            del self._asked[reply_to]
            if headers and REST_HEADER in headers:  # or each unanswered try would leave a copy
                self._bodies.pop(headers[REST_HEADER].split()[1], None)
        if reply.headers and reply.headers.get("Status") == NO_RESPONDERS:
            raise NoRespondersError
        answer: Answer = await self._unpack(reply, channel.answer)
        return answer

    async def _on_reply(self, reply: Msg) -> None:
        if (waiting := self._asked.get(reply.subject)) and not waiting.done():
            waiting.set_result(reply)

    async def ask_patiently(
        self, channel: Channel[Sent, Answer], address: str, message: Sent
    ) -> Answer:
        """Waits for as long as the process answers on ALIVE, and then raises a NatsError."""
        asking = asyncio.create_task(self.ask(channel, address, message, LONGEST_CALL_S))
        watching = asyncio.create_task(self.until_lost(ALIVE, address, None))
        reconnects = self.nats.stats["reconnects"]
        try:
            either: list[asyncio.Task[Any]] = [asking, watching]
            while not (await asyncio.wait(either, timeout=1, return_when="FIRST_COMPLETED"))[0]:
                if reconnects != self.nats.stats["reconnects"]:
                    break  # the call or its answer went down with the bus
            if not asking.done():
                raise NatsError(f"{address} was lost")
            return asking.result()
        finally:
            asking.cancel()
            end_task(watching)

    async def probe(self, channel: Channel[Sent, bool], address: str, about: Sent) -> Probed:
        return Probed.of(await self.try_asking(channel, address, about))

    async def try_asking(
        self, channel: Channel[Sent, Answer], address: str, message: Sent, timeout_s: float = 1.0
    ) -> Answer | Probed:
        """The answer, or why there is none."""
        if not self.nats.is_connected:
            return Probed.NO_BUS
        reconnects = self.nats.stats["reconnects"]
        try:
            return await self.ask(channel, address, message, timeout_s)
        except NoRespondersError:
            why = Probed.GONE
        except NatsError:
            why = Probed.SILENT if await self.hears_itself() else Probed.NO_BUS
        # When the server has just come back, the other process may not have found it yet.
        return why if reconnects == self.nats.stats["reconnects"] else Probed.NO_BUS

    async def has_left(self, address: str) -> bool:
        """True if nobody listens at the address. A process that is frozen still does."""
        return await self.try_asking(CHUNK, address, ECHO, ECHO_TIMEOUT_S / 2) is Probed.GONE

    async def hears_itself(self) -> bool:
        """A server that is frozen or out of reach leaves the connection looking sound."""
        with suppress(NatsError):
            if self.nats.is_connected:
                await self.ask(CHUNK, self.address, ECHO, ECHO_TIMEOUT_S)
                return True
        return False

    async def until_lost(self, channel: Channel[Sent, bool], address: str, about: Sent) -> None:
        """Returns once the process at `address` has died, frozen or let go."""
        liveness = Liveness(time.monotonic())
        while True:
            await asyncio.sleep(PROBE_EVERY_S)
            if liveness.is_lost(await self.probe(channel, address, about), time.monotonic()):
                return

    @property
    def _chunk_bytes(self) -> int:
        return min(CHUNK_BYTES, room_bytes(self.nats))

    @contextmanager
    def lending(self, body: bytes) -> Iterator[Loan]:
        """Lets another process `pull` these bytes, which spares the copy that a message makes."""
        self._bodies[key := secrets.token_hex(8)] = body
        try:
            yield Loan(self.address, key, len(body))
        finally:
            self._bodies.pop(key, None)

    async def pull(self, loan: Loan, first: bytes = b"") -> bytearray:
        body = bytearray(first)
        async for chunk in self.chunks(loan, len(first)):
            body += chunk
        return body

    async def chunks(self, loan: Loan, offset: int = 0) -> AsyncIterator[bytes]:
        while offset < loan.size_bytes:
            request = ChunkRequest(loan.key, offset)
            if not (chunk := await self.ask(CHUNK, loan.process, request, CHUNK_TIMEOUT_S)):
                raise NatsError(f"{loan.process} no longer has the rest of its message")
            offset += len(chunk)
            yield chunk

    def _pack(self, message: object, traced: bool = False) -> tuple[bytes, dict[str, str] | None]:
        body, headers = msgspec.msgpack.encode(message), trace_headers() if traced else {}
        if len(body) > (chunk_bytes := self._chunk_bytes):
            key = secrets.token_hex(8)
            self._bodies[key] = body
            asyncio.get_running_loop().call_later(KEEP_BODY_S, self._bodies.pop, key, None)
            headers[REST_HEADER] = f"{self.address} {key} {len(body)}"
        return body[:chunk_bytes], headers or None

    def _next_chunk(self, request: ChunkRequest) -> bytes:
        body = self._bodies.get(request.key, b"")
        end = request.offset + self._chunk_bytes - 16  # leaves room for MessagePack's own framing
        if end >= len(body):
            self._bodies.pop(request.key, None)
        return cast(bytes, memoryview(body)[request.offset : end])

    async def _unpack(self, message: Msg, kind: Any) -> Any:
        body: bytes | bytearray = message.data
        if message.headers and (rest := message.headers.get(REST_HEADER)):
            address, key, size_bytes = rest.split()
            body = await self.pull(Loan(address, key, int(size_bytes)), message.data)
        return _decoder(kind).decode(body)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _log_dropped(error)


def _is_published(message: Msg) -> bool:
    """A client can have JetStream deliver a file of its own to any subject, but the message then
    still bears the file's.
    """
    return not message.subject.startswith("$")


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)


def _time_out(waiting: asyncio.Future[Msg]) -> None:
    if not waiting.done():
        waiting.set_exception(NatsTimeout())


def _log_dropped(error: BaseException) -> None:
    expected = isinstance(error, NatsError | msgspec.DecodeError)
    log.error("Dropped a message: %r", error, exc_info=None if expected else error)
