"""What the store and the connector share as services: one `respond`, behind NATS and Flight."""

import asyncio
import hmac
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import pyarrow as pa
from opentelemetry.trace import SpanKind
from pyarrow import flight

from mutoscope.bus.certificate import Certificate
from mutoscope.bus.link import Link
from mutoscope.bus.metrics import meter, seconds
from mutoscope.bus.service import Service
from mutoscope.bus.settings import Settings
from mutoscope.bus.tracing import trace_context, tracer
from mutoscope.errors import MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.sequences import Call, Endpoint, Join, Read, Reply, Ticket
from mutoscope.sequences.history import Arrays
from mutoscope.sequences.remote import wire

log = logging.getLogger(__name__)
THREADS = 8
RECORD_EVERY_S, RECORDS_A_TURN = 0.25, 16
CALLS = seconds("read.duration", "Reads and joins, by their result.")
SENT = meter.create_counter("mutoscope.read.size", "By", "What reads and joins gave.")


class Tickets:
    """Flight's admission: only the bus hands tickets out, so only the bus's readers have one.

    ticket = expiry, on the issuer's monotonic clock, ":", hex(HMAC-SHA256(expiry))
    """

    def __init__(self, life_s: float) -> None:
        self.life_s = life_s
        self._secret = secrets.token_bytes(32)

    def issue(self, now_s: float) -> str:
        return self._signed(str(now_s + self.life_s))

    def admits(self, ticket: str, now_s: float) -> bool:
        expiry = ticket.partition(":")[0]
        is_ours = hmac.compare_digest(ticket.encode(), self._signed(expiry).encode())
        return is_ours and now_s < float(expiry)

    def _signed(self, expiry: str) -> str:
        return f"{expiry}:{hmac.digest(self._secret, expiry.encode(), 'sha256').hex()}"


class _FlightServer(flight.FlightServerBase):  # type: ignore[misc]
    def __init__(
        self, host: str, certificate: Certificate | None, handle: Callable[[Call], Arrays]
    ) -> None:
        self.host, self.certificate, self._handle = host, certificate, handle
        locate = flight.Location.for_grpc_tls if certificate else flight.Location.for_grpc_tcp
        pairs = [(certificate.chain, certificate.key)] if certificate else None
        try:
            super().__init__(locate(host, 0), tls_certificates=pairs)
        except pa.ArrowException as error:
            raise MutoscopeError(f"Arrow Flight cannot listen on {host}.") from error
        self.url: str = locate(host, self.port).uri.decode()

    def do_get(self, _: Any, ticket: flight.Ticket) -> flight.RecordBatchStream:
        try:
            batch = wire.to_batch(self._handle(msgspec.msgpack.decode(ticket.ticket, type=Call)))
        except (MutoscopeError, msgspec.DecodeError) as error:
            reply = msgspec.msgpack.encode(wire.of_error(error))
            raise flight.FlightServerError("refused", reply) from None
        return flight.RecordBatchStream(pa.Table.from_batches([batch]))


class BulkService(Service):
    """It keeps nothing for a caller, who pulls each answer. So a slow one holds nothing up."""

    inbox = subjects.BULK_INBOX

    def __init__(self, link: Link, settings: Settings) -> None:
        super().__init__(link, settings)
        self._tickets = Tickets(settings.ticket_s)
        self._threads = ThreadPoolExecutor(THREADS, self.name)
        self._flight: _FlightServer | None = None
        self._retiring: list[_FlightServer] = []
        self._unrecorded: deque[tuple[type, float, int | None]] = deque()
        self._files = self.certificate_files() if settings.flight_host else None

    @property
    def found_as(self) -> list[str]:
        return [self.name]

    def is_quick(self, request: Read | Join) -> bool:
        """Whether it can be answered on the event loop."""
        return False

    def respond(self, request: Read | Join) -> Arrays:
        """Called from many threads."""
        raise NotImplementedError

    async def start(self) -> None:
        link = self.link
        if host := self.settings.flight_host:
            certificate = self._files.current() if self._files else None
            self._flight = _FlightServer(host, certificate, self._handle_with_ticket)

        def on_find(_: None) -> Endpoint:
            url = self._flight.url if self._flight else None
            return Endpoint(link.address, url, *self.settings.shard)

        def on_ticket(_: None) -> Ticket:
            ticket = Ticket(self._tickets.issue(time.monotonic()), self._tickets.life_s)
            if self._flight and self._files:
                self._flight = self._renewed(self._flight, certificate := self._files.current())
                ticket.tls_url, ticket.tls_name = self._flight.url, certificate.names[0]
            return ticket

        link.spawn(self._keep_recording())
        await link.serve(subjects.CALL, link.address, self._on_call)
        await link.serve(subjects.TICKET, link.address, on_ticket)
        await link.serve(subjects.ALIVE, link.address, lambda _: True)
        for name in self.found_as:
            await link.serve(subjects.FIND, name, on_find, queue=self.name)

    async def stop(self) -> None:
        for server in filter(None, [self._flight, *self._retiring]):
            await asyncio.to_thread(server.shutdown)
        self._record(len(self._unrecorded))

    def _renewed(self, server: _FlightServer, certificate: Certificate) -> _FlightServer:
        """A Flight server cannot change its certificate, so another takes over from it."""
        if server.certificate is certificate:
            return server
        successor = _FlightServer(server.host, certificate, self._handle_with_ticket)
        self._retiring.append(server)
        self.link.spawn(self._retire(server))
        return successor

    async def _retire(self, server: _FlightServer) -> None:
        await asyncio.sleep(self._tickets.life_s)  # until no ticket leads to it
        if not self.stopping:
            self._retiring.remove(server)
            await asyncio.to_thread(server.shutdown)

    def _on_call(self, call: Call) -> Reply | Coroutine[Any, Any, Reply]:
        return self._reply(call) if self.is_quick(call.request) else self._reply_in_thread(call)

    async def _reply_in_thread(self, call: Call) -> Reply:
        return await asyncio.wrap_future(self._threads.submit(self._reply, call))

    def _reply(self, call: Call) -> Reply:
        try:
            return wire.to_reply(self._handle(call))
        except MutoscopeError as error:
            return wire.of_error(error)

    def _handle_with_ticket(self, call: Call) -> Arrays:
        if not self._tickets.admits(call.ticket, time.monotonic()):
            raise flight.FlightUnauthenticatedError("Ask over NATS for a fresh ticket.")
        return self._handle(call)

    def _handle(self, call: Call) -> Arrays:
        """A read has a span only if its caller has, as one costs a serving read dearly."""
        if not call.trace:
            return self._timed(call.request)
        name = type(call.request).__name__.lower()
        with tracer.start_as_current_span(name, trace_context(call.trace), SpanKind.SERVER):
            return self._timed(call.request)

    def _timed(self, request: Read | Join) -> Arrays:
        start_s, size_bytes = time.monotonic(), None
        try:
            arrays = self.respond(request)
            size_bytes = sum([array.nbytes for array in arrays.values()])
            return arrays
        except MutoscopeError:
            raise
        except Exception as error:
            log.exception("A call failed.")
            raise MutoscopeError(f"The {self.name} failed: {error!r}") from error
        finally:
            self._unrecorded.append((type(request), time.monotonic() - start_s, size_bytes))

    async def _keep_recording(self) -> None:
        """Recording each call as it ends would take a fifth of the work for a serving read."""
        while True:
            await asyncio.sleep(0 if self._unrecorded else RECORD_EVERY_S)
            self._record(min(len(self._unrecorded), RECORDS_A_TURN))

    def _record(self, count: int) -> None:
        sent_bytes = 0
        for _ in range(count):
            kind, took_s, size_bytes = self._unrecorded.popleft()
            call, result = kind.__name__.lower(), "failed" if size_bytes is None else "answered"
            CALLS.record(took_s, {"service": self.name, "call": call, "result": result})
            sent_bytes += size_bytes or 0
        if sent_bytes:
            SENT.add(sent_bytes, {"service": self.name})
