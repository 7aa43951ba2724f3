"""One process's calls to stores and connectors, over NATS or over Flight."""

import os
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import msgspec
from nats.errors import Error as NatsError

from mutoscope.bus.connection import check_role, open_connection
from mutoscope.bus.link import Link
from mutoscope.bus.loop_thread import LoopThread
from mutoscope.bus.tracing import trace_headers
from mutoscope.errors import MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.sequences import Call, Endpoint, Join, Read, Reply, Scan, Tables
from mutoscope.sequences.arrays import Arrays
from mutoscope.sequences.remote import wire

FIND_TIMEOUT_S, SMALL_TIMEOUT_S = 2.0, 1.0
FLIGHT_TIMEOUT_S = 20.0  # a longer call is tried again over NATS, which can tell slow from frozen
FAN_OUT_THREADS = 32

_flight_pid: int | None = None  # gRPC does not survive a fork of a process that has used it


class Lost(Exception):
    """The process that was called has died or frozen, or there was none."""


@dataclass
class Peer:
    endpoint: Endpoint
    flight: Any = None
    has_tried_flight: bool = False
    ticket: str = field(default="", repr=False)
    renew_at_s: float = 0.0


class Connection:
    def __init__(self, url: str, wants_flight: bool) -> None:
        self.threads = ThreadPoolExecutor(FAN_OUT_THREADS, "shards")
        self.chosen: dict[str, Peer] = {}  # by the name that it was found under
        self._wants_flight = wants_flight
        self._peers: dict[str, Peer] = {}  # by address
        self._lock = threading.Lock()
        self._loop = LoopThread()
        try:
            self.link = self._loop.run(_open_link(url))
        except BaseException:
            self._loop.close()
            raise

    def close(self) -> None:
        self._loop.run(self.link.close())
        self._loop.close()
        for peer in self._peers.values():
            if peer.flight:
                peer.flight.close()

    def find(self, name: str) -> Peer:
        """Any of the processes that answer to the name. It stays the choice until it fails."""
        if (peer := self.chosen.get(name)) is None:
            try:
                found = self._loop.run(self.link.ask(subjects.FIND, name, None, FIND_TIMEOUT_S))
            except NatsError as error:
                raise Lost from error
            peer = self.chosen[name] = self._peers.setdefault(found.address, Peer(found))
        return peer

    def call(self, peer: Peer, request: Read | Join) -> Arrays:
        address = peer.endpoint.address
        try:
            if isinstance(request, Scan) and request.is_small:
                work = _quickly(self.link, address, Call(request, trace_headers()))
                return wire.from_reply(self._loop.run(work))
            if isinstance(request, Scan | Join) and (client := self._flight(peer)):
                call = Call(request, trace_headers(), self._ticket(peer))
                if (arrays := _over_flight(client, call, FLIGHT_TIMEOUT_S)) is not None:
                    return arrays
            work = _patiently(self.link, address, Call(request, trace_headers()))
            return wire.from_reply(self._loop.run(work))
        except Lost:
            self._peers.pop(address, None)
            raise

    def _flight(self, peer: Peer) -> Any:
        """A Flight client, if this process may use one and the address leads to the same peer."""
        global _flight_pid
        url = peer.endpoint.flight_url
        with self._lock:
            may = self._wants_flight and _flight_pid in (None, os.getpid())
            if url and may and not peer.has_tried_flight:
                from pyarrow import flight

                _flight_pid, peer.has_tried_flight = os.getpid(), True
                client = flight.connect(url, generic_options=[("grpc.enable_http_proxy", 0)])
                try:
                    greeting = Call(Tables(), trace_headers(), self._ticket(peer))
                    peer.flight = client if _over_flight(client, greeting, 2.0) else None
                except MutoscopeError:
                    peer.flight = None
        return peer.flight

    def _ticket(self, peer: Peer) -> str:
        if (now_s := time.monotonic()) >= peer.renew_at_s:
            try:
                asking = self.link.ask(subjects.TICKET, peer.endpoint.address, None, 5.0)
                ticket = self._loop.run(asking)
            except NatsError as error:
                raise Lost from error
            peer.ticket, peer.renew_at_s = ticket.token, now_s + ticket.life_s / 2
        return peer.ticket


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


async def _quickly(link: Link, address: str, call: Call) -> Reply:
    """With no watch on the other end, which would cost as much as the read."""
    try:
        return await link.ask(subjects.CALL, address, call, SMALL_TIMEOUT_S)
    except NatsError:
        return await _patiently(link, address, call)


async def _patiently(link: Link, address: str, call: Call) -> Reply:
    try:
        return await link.ask_patiently(subjects.CALL, address, call)
    except NatsError as error:
        raise Lost from error


def _over_flight(client: Any, call: Call, timeout_s: float) -> Arrays | None:
    from pyarrow import flight

    ticket = flight.Ticket(msgspec.msgpack.encode(call))
    try:
        table = client.do_get(ticket, flight.FlightCallOptions(timeout_s)).read_all()
    except flight.FlightError as error:
        if isinstance(error, flight.FlightServerError) and error.extra_info:
            return wire.from_reply(msgspec.msgpack.decode(error.extra_info, type=Reply))
        return None
    except OSError:
        return None
    return wire.from_batch(table.to_batches()[0])
