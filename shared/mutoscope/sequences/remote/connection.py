"""One process's calls to stores and connectors, over NATS or Arrow Flight.

Reads change nothing, so one that a frozen process holds is hedged: sent to a replica as well. One
that a slow process holds is not, as a copy of its work would only add to the load.
"""

import asyncio
import logging
import os
import secrets
import ssl
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import msgspec
from nats.errors import Error as NatsError

from mutoscope.bus.connection import check_role, demands_tls, files_of, open_connection
from mutoscope.bus.link import LONGEST_CALL_S, Link
from mutoscope.bus.loop_thread import LoopThread
from mutoscope.bus.tracing import trace_headers
from mutoscope.errors import Behind, MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.sequences import Call, Endpoint, Join, Read, Reply, Scan, Tables
from mutoscope.sequences.history import Arrays
from mutoscope.sequences.remote import wire
from mutoscope.sequences.remote.daemon_pool import DaemonPool
from mutoscope.sequences.remote.inbox import Inbox, Mailbox
from mutoscope.traffic.liveness import Liveness, Probed

log = logging.getLogger(__name__)
T = TypeVar("T")

FIND_TIMEOUT_S, FIND_AGAIN_S = 2.0, 0.02
HEDGE_S = 0.2  # for an answer, and then as long again for a sign of life
DOUBT_S = 20.0  # after so long, a call to a process that lives may have been lost on its way
GREETING_S, TICKET_S = 2.0, 5.0
FAN_OUT_THREADS = 32
_flight_pid: int | None = None  # gRPC does not survive a fork of a process that has used it
TLS = "grpc+tls://"


class Lost(Exception):
    """The process that was called has died or frozen, or there was none."""


class Untrusted(MutoscopeError):
    """A Flight server failed verification, which is no reason to read in some other way."""


@dataclass
class Peer:
    endpoint: Endpoint
    flight: Any = None
    tried_url: str | None = None
    tls_url: str | None = None
    tls_name: str | None = None
    ticket: str = field(default="", repr=False)
    renew_at_s: float = 0.0
    lock: threading.RLock = field(default_factory=threading.RLock)


Wanted = Callable[[], bool]
Attempt = Callable[[Peer, Wanted], T]
"""A call to one peer. It gives up, where it can, once its answer is wanted no more."""


class Connection:
    def __init__(self, url: str, wants_flight: bool) -> None:
        self.threads = ThreadPoolExecutor(FAN_OUT_THREADS, "shards")
        self.chosen: dict[str, Peer] = {}  # by the name that it was found under
        self.prefers_connector = None if wants_flight else False  # None until the first join
        self._wants_flight = wants_flight
        self._files = files_of(url)
        self._should_warn = wants_flight and not demands_tls(url)
        self._peers: dict[str, Peer] = {}  # by address
        self._calls = DaemonPool()
        self._loop = LoopThread()
        try:
            self.link, self._inbox = self._loop.run(_open(url))
        except BaseException:
            self._loop.close()
            raise

    def close(self) -> None:
        self._loop.run(self.link.close())
        self._loop.close()
        # A Flight client closes with its last reference, which a hedged call may still hold.
        self._peers.clear()
        self.chosen.clear()
        self._calls.close()

    def find(self, name: str) -> Peer:
        """Any of the processes that answer to the name. It stays the choice until it fails."""
        if (peer := self.chosen.get(name)) is None:
            if not (peer := self._find(name, (), FIND_TIMEOUT_S)):
                raise Lost
            self.chosen[name] = peer
        return peer

    def call(self, name: str, request: Read | Join) -> Arrays:
        peer = self.find(name)
        if not (isinstance(request, Scan) and request.is_small and not request.where):
            return self._hedged(name, peer, partial(self._call, request))
        # With no thread and no watch on the other end, which would cost as much as the read.
        mailbox: Mailbox = SimpleQueue()
        reconnects = self._reconnects
        subject = self._inbox.send(peer.endpoint.address, Call(request, trace_headers()), mailbox)
        try:
            return _arrays_of(mailbox.get(timeout=HEDGE_S))
        except Empty:
            overdue = partial(self._overdue, mailbox, reconnects)
            return self._hedged(name, peer, partial(self._call, request), overdue)
        finally:
            self._inbox.discard(subject)

    def has_flight(self, name: str) -> bool:
        """Whether bulk reads from that service can take Flight."""
        return self._hedged(name, self.find(name), lambda peer, _: bool(self._flight(peer)))

    @property
    def _reconnects(self) -> int:
        """When this changes, a call or its answer may have gone down with the bus."""
        return self.link.nats.stats["reconnects"]

    def _hedged(
        self, name: str, first: Peer, attempt: Attempt[T], overdue: Attempt[T] | None = None
    ) -> T:
        """`overdue` waits for a call that the `first` peer has had for a while already."""
        asked: dict[str, Peer] = {}
        ended: SimpleQueue[tuple[str, T | Exception]] = SimpleQueue()

        def run(attempt: Attempt[T], peer: Peer, address: str) -> None:
            try:
                ended.put((address, attempt(peer, lambda: address in asked)))
            except Exception as error:
                ended.put((address, error))

        def begin(attempt: Attempt[T], peer: Peer) -> None:
            asked[address := peer.endpoint.address] = peer
            self._calls.submit(partial(run, attempt, peer, address))

        begin(overdue or attempt, first)
        wait_s, liveness = 0 if overdue else HEDGE_S, Liveness(time.monotonic())
        doubt_at_s = time.monotonic() + DOUBT_S
        try:
            while True:
                try:
                    address, outcome = ended.get(timeout=wait_s)
                except Empty:
                    if any(map(self._is_alive, asked.values())) or not ended.empty():
                        if time.monotonic() >= doubt_at_s:
                            if all(map(self._is_cut_off, asked.values())):
                                raise Lost from None
                            doubt_at_s = time.monotonic() + DOUBT_S
                        liveness.hear(time.monotonic())
                        wait_s = HEDGE_S
                    elif other := self._find(name, asked, HEDGE_S):
                        self.chosen[name] = other  # so that only reads under way are sent twice
                        begin(attempt, other)
                        wait_s = HEDGE_S
                    elif liveness.is_lost(Probed.SILENT, time.monotonic()):
                        raise Lost from None
                    else:
                        wait_s = FIND_AGAIN_S
                    continue
                del asked[address]
                if not isinstance(outcome, Exception):
                    return outcome
                if isinstance(outcome, Lost):
                    self._peers.pop(address, None)
                if not (asked and isinstance(outcome, Lost | Behind)):
                    raise outcome
        finally:
            asked.clear()

    def _overdue(self, mailbox: Mailbox, reconnects: int, _: Peer, is_wanted: Wanted) -> Arrays:
        """A busy store may also have dropped the call."""
        until_s = time.monotonic() + DOUBT_S
        while is_wanted() and reconnects == self._reconnects and time.monotonic() < until_s:
            with suppress(Empty):
                return _arrays_of(mailbox.get(timeout=HEDGE_S))
        raise Lost

    def _is_alive(self, peer: Peer) -> bool:
        with suppress(NatsError):
            return self._loop.run(
                self.link.ask(subjects.ALIVE, peer.endpoint.address, None, HEDGE_S)
            )
        return False

    def _is_cut_off(self, peer: Peer) -> bool:
        """Whether Flight has stopped reaching it. If so, the next call tries that way afresh."""
        client = peer.flight
        if not client or _over_flight(client, Call(Tables(), {}, self._ticket(peer)), TICKET_S):
            return False
        peer.tried_url = None
        return True

    def _find(self, name: str, but: Collection[str], timeout_s: float) -> Peer | None:
        found = self._loop.run(_find(self.link, name, but, timeout_s))
        return self._peers.setdefault(found.address, Peer(found)) if found else None

    def _call(self, request: Read | Join, peer: Peer, is_wanted: Wanted) -> Arrays:
        is_bulk = isinstance(request, Join) or (isinstance(request, Scan) and not request.is_small)
        if is_bulk and (found := self._flight(peer)):
            client, ticket = found
            call = Call(request, trace_headers(), ticket)
            if (arrays := _over_flight(client, call, LONGEST_CALL_S)) is not None:
                return arrays
        reply = self._loop.run(self._over_nats(peer, Call(request, trace_headers()), is_wanted))
        if is_bulk and self._should_warn and (peer.endpoint.flight_url or "").startswith(TLS):
            self._should_warn = False
            log.warning(
                "This process could not use %s, so it read histories over NATS, whose URL does "
                "not ask for TLS.",
                peer.tried_url or peer.endpoint.flight_url,
            )
        return wire.from_reply(reply)

    async def _over_nats(self, peer: Peer, call: Call, is_wanted: Wanted) -> Reply:
        reconnects, address = self._reconnects, peer.endpoint.address
        asking = asyncio.create_task(self.link.ask(subjects.CALL, address, call, LONGEST_CALL_S))
        try:
            while is_wanted() and reconnects == self._reconnects:
                if (await asyncio.wait([asking], timeout=HEDGE_S))[0]:
                    return asking.result()
        except NatsError as error:
            raise Lost from error
        finally:
            asking.cancel()
        raise Lost

    def _flight(self, peer: Peer) -> tuple[Any, str] | None:
        """A client and a ticket, if this process may use Flight and it leads to the same peer."""
        global _flight_pid
        may = self._wants_flight and _flight_pid in (None, os.getpid())
        if not (may and peer.endpoint.flight_url) or (peer.tried_url and not peer.flight):
            return None
        self._ticket(peer)  # which says where Flight listens now
        with peer.lock:
            if (url := peer.tls_url or peer.endpoint.flight_url) != peer.tried_url:
                _flight_pid = os.getpid()
                peer.flight, peer.tried_url = self._greet(peer, url), url
            return peer.flight and (peer.flight, self._ticket(peer))

    def _greet(self, peer: Peer, url: str) -> Any:
        from pyarrow import flight

        if "flight_ca" in self._files and not url.startswith(TLS):
            raise Untrusted(
                f"The NATS URL has a `flight_ca`, but {url} offers no TLS. Give that service "
                "--tls-cert and --tls-key."
            )
        # A pod's address is in no certificate. The bus, which named the address, names the host.
        client = flight.connect(
            url,
            tls_root_certs=self._authorities() if url.startswith(TLS) else None,
            override_hostname=peer.tls_name,
            generic_options=[("grpc.enable_http_proxy", 0)],
        )
        try:
            greeting = Call(Tables(), trace_headers(), self._ticket(peer))
            if _over_flight(client, greeting, GREETING_S):
                return client
        except Untrusted:
            raise
        except MutoscopeError:
            return None
        with suppress(NatsError):
            self._loop.run(self.link.ask(subjects.ALIVE, peer.endpoint.address, None, GREETING_S))
            return None
        raise Lost  # which says nothing about the way there

    def _authorities(self) -> bytes | None:
        named = self._files.get("flight_ca") or self._files.get("ca")
        if not (path := named or ssl.get_default_verify_paths().cafile):
            return None
        try:
            ssl.create_default_context(cafile=path)  # gRPC would only say that nobody answers
            return Path(path).read_bytes()
        except OSError as error:
            raise Untrusted(f"{path} holds no certificate authority in PEM: {error}") from error

    def _ticket(self, peer: Peer) -> str:
        if (now_s := time.monotonic()) >= peer.renew_at_s:
            try:
                pending = self.link.ask(subjects.TICKET, peer.endpoint.address, None, TICKET_S)
                ticket = self._loop.run(pending)
            except NatsError as error:
                raise Lost from error
            with peer.lock:
                peer.tls_url, peer.tls_name = ticket.tls_url, ticket.tls_name
                peer.ticket, peer.renew_at_s = ticket.value, now_s + ticket.life_s / 2
        return peer.ticket


async def _open(url: str) -> tuple[Link, Inbox]:
    address = subjects.reader(secrets.token_hex(8))
    link = Link(await open_connection(url, address, subjects.READER_INBOX), address)
    try:
        await link.open()
        await (inbox := Inbox(link)).open()
        await check_role(link.nats, "read sequences", "reader_nats_url")
    except BaseException:
        await link.close()
        raise
    return link, inbox


async def _find(link: Link, name: str, but: Collection[str], timeout_s: float) -> Endpoint | None:
    """NATS gives each request to one process at random, frozen or not, so this keeps asking."""
    asking: list[asyncio.Task[Endpoint]] = []
    try:
        with suppress(NatsError, TimeoutError):
            async with asyncio.timeout(timeout_s):
                while True:
                    asking.append(
                        asyncio.create_task(link.ask(subjects.FIND, name, None, timeout_s))
                    )
                    waiting = [task for task in asking if not task.done()]
                    await asyncio.wait(waiting, timeout=FIND_AGAIN_S, return_when="FIRST_COMPLETED")
                    for task in asking:
                        if task.done() and task.result().address not in but:
                            return task.result()
        return None
    finally:
        for task in asking:
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log it


def _arrays_of(reply: Reply | NatsError) -> Arrays:
    if isinstance(reply, NatsError):
        raise Lost from reply
    return wire.from_reply(reply)


def _over_flight(client: Any, call: Call, timeout_s: float) -> Arrays | None:
    from pyarrow import flight

    ticket = flight.Ticket(msgspec.msgpack.encode(call))
    try:
        table = client.do_get(ticket, flight.FlightCallOptions(timeout_s)).read_all()
    except flight.FlightError as error:
        if isinstance(error, flight.FlightServerError) and error.extra_info:
            return wire.from_reply(msgspec.msgpack.decode(error.extra_info, type=Reply))
        if isinstance(error, flight.FlightUnavailableError) and "certificate" in str(error):
            raise Untrusted(
                "An Arrow Flight server's certificate is not trusted. If its authority is a "
                "private one, add ?flight_ca=FILE to the NATS URL. gRPC said: "
                + str(error).rpartition("last error: ")[2]
            ) from None
        return None
    except OSError:
        return None
    return wire.from_batch(table.to_batches()[0])
