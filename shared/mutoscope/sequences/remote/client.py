"""Calls a store or a connector. Reads change nothing, so any can be tried again elsewhere."""

import asyncio
import os
import secrets
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
from nats.errors import Error as NatsError
from opentelemetry.trace import SpanKind

from mutoscope.bus.background import Background
from mutoscope.bus.connection import check_role, default_url, open_connection
from mutoscope.bus.link import Link
from mutoscope.bus.tracing import trace_headers, tracer
from mutoscope.errors import MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.sequences import Call, Endpoint, Join, Read, Reply, Scan, Tables
from mutoscope.sequences.arrays import Arrays
from mutoscope.sequences.remote import wire

PATIENCE_S = 30.0
CALL_TIMEOUT_S = 600.0
FLIGHT_TIMEOUT_S = 20.0  # a longer call is tried again over NATS, which can tell slow from frozen

_flight_pid: int | None = None  # gRPC does not survive a fork of a process that has used it


class _Lost(Exception):
    pass


@dataclass
class _Peer:
    endpoint: Endpoint
    flight: Any = None
    has_tried_flight: bool = False
    token: str = field(default="", repr=False)
    renew_at_s: float = 0.0


@dataclass
class _Connection:
    background: Background
    link: Link
    peers: dict[str, _Peer] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Remote:
    def __init__(self, nats_url: str | None, flight: bool, known: set[str] | None = None) -> None:
        self._url, self._wants_flight = nats_url or default_url(), flight
        self._known = known or set()  # the services that have answered, and are worth waiting for
        self._connections: dict[int, _Connection] = {}
        self._lock = threading.Lock()
        if known is None:
            self._connection()

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._url, self._wants_flight, self._known)

    def close(self) -> None:
        if connection := self._connections.pop(os.getpid(), None):
            connection.background.run(connection.link.close())
            connection.background.close()
            for peer in connection.peers.values():
                if peer.flight:
                    peer.flight.close()

    def has(self, service: str) -> bool:
        try:
            return bool(self._peer(self._connection(), service))
        except _Lost:
            return False

    def answer(self, request: Read | Join) -> Arrays:
        service = "connector" if isinstance(request, Join) else "store"
        until_s = time.monotonic() + (PATIENCE_S if service in self._known else 0)
        connection = self._connection()  # once, so that a call in flight never undoes `close`
        with tracer.start_as_current_span(f"call {service}", kind=SpanKind.CLIENT):
            while True:
                try:
                    return self._call(connection, self._peer(connection, service), request)
                except _Lost as error:
                    connection.peers.pop(service, None)
                    if time.monotonic() >= until_s:
                        raise MutoscopeError(
                            f"No {service} answers. `mutoscope status` shows what is running, "
                            "and `mutoscope up --data DIR` starts a stack."
                        ) from error
                    time.sleep(0.1)

    def _call(self, connection: _Connection, peer: _Peer, request: Read | Join) -> Arrays:
        if isinstance(request, Scan | Join) and (client := self._flight(connection, peer)):
            call = Call(request, trace_headers(), _token(connection, peer))
            if (arrays := _over_flight(client, call, FLIGHT_TIMEOUT_S)) is not None:
                return arrays
        call = Call(request, trace_headers())
        reply = connection.background.run(_over_nats(connection.link, peer.endpoint.address, call))
        if reply.error is not None:
            raise MutoscopeError(reply.error)
        return wire.from_bytes(reply.arrays)

    def _flight(self, connection: _Connection, peer: _Peer) -> Any:
        """A Flight client, if this process may use one and the address leads to the same peer."""
        global _flight_pid
        url = peer.endpoint.flight_url
        with connection.lock:
            may = self._wants_flight and _flight_pid in (None, os.getpid())
            if url and may and not peer.has_tried_flight:
                from pyarrow import flight

                _flight_pid, peer.has_tried_flight = os.getpid(), True
                client = flight.connect(url, generic_options=[("grpc.enable_http_proxy", 0)])
                try:
                    greeting = Call(Tables(), trace_headers(), _token(connection, peer))
                    peer.flight = client if _over_flight(client, greeting, 2.0) else None
                except MutoscopeError:
                    peer.flight = None
        return peer.flight

    def _peer(self, connection: _Connection, service: str) -> _Peer:
        with connection.lock:
            if (peer := connection.peers.get(service)) is None:
                try:
                    finding = connection.link.ask(subjects.FIND, service, None, 5.0)
                    peer = connection.peers[service] = _Peer(connection.background.run(finding))
                except NatsError as error:
                    raise _Lost from error
                self._known.add(service)
            return peer

    def _connection(self) -> _Connection:
        """A forked DataLoader worker makes its own, and leaves its parent's alone."""
        if connection := self._connections.get(os.getpid()):
            return connection
        with self._lock:
            if os.getpid() not in self._connections:
                background = Background()
                try:
                    link = background.run(_open_link(self._url))
                except BaseException:
                    background.close()
                    raise
                self._connections[os.getpid()] = _Connection(background, link)
            return self._connections[os.getpid()]


async def _open_link(url: str) -> Link:
    address = subjects.reader(secrets.token_hex(8))
    link = Link(await open_connection(url, address, subjects.READER_INBOX), address)
    try:
        await link.open()
        await check_role(link.nats, "read sequences", "reader_nats_url")
    except BaseException:
        await link.close()
        raise
    return link


def _token(connection: _Connection, peer: _Peer) -> str:
    if (now_s := time.monotonic()) >= peer.renew_at_s:
        try:
            asking = connection.link.ask(subjects.TICKET, peer.endpoint.address, None, 5.0)
            ticket = connection.background.run(asking)
        except NatsError as error:
            raise _Lost from error
        peer.token, peer.renew_at_s = ticket.token, now_s + ticket.life_s / 2
    return peer.token


async def _over_nats(link: Link, address: str, call: Call) -> Reply:
    asking = asyncio.create_task(link.ask(subjects.CALL, address, call, CALL_TIMEOUT_S))
    watching = asyncio.create_task(link.until_lost(subjects.ALIVE, address, None))
    reconnects = link.nats.stats["reconnects"]
    try:
        either: list[asyncio.Task[Any]] = [asking, watching]
        while not (await asyncio.wait(either, timeout=1, return_when="FIRST_COMPLETED"))[0]:
            if reconnects != link.nats.stats["reconnects"]:
                break  # the call or its answer went down with the bus
        if not asking.done() or isinstance(asking.exception(), NatsError):
            raise _Lost
        return asking.result()
    finally:
        asking.cancel()
        watching.cancel()


def _over_flight(client: Any, call: Call, timeout_s: float) -> Arrays | None:
    from pyarrow import flight

    ticket = flight.Ticket(msgspec.msgpack.encode(call))
    try:
        table = client.do_get(ticket, flight.FlightCallOptions(timeout_s)).read_all()
    except flight.FlightError as error:
        if isinstance(error, flight.FlightServerError) and error.extra_info:
            raise MutoscopeError(error.extra_info.decode()) from None
        return None
    except OSError:
        return None
    return wire.from_batch(table.to_batches()[0])
