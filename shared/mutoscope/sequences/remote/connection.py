"""One process's calls to stores and connectors, over NATS or Arrow Flight.

Reads change nothing, so one that a frozen process holds is hedged: sent to a replica as well. One
that a slow process holds is not, as a copy of its work would only add to the load.
"""

import asyncio
import contextvars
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
from mutoscope.bus.link import Link
from mutoscope.bus.loop_thread import LoopThread
from mutoscope.bus.tracing import trace_headers
from mutoscope.errors import Behind, MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.sequences import Call, Endpoint, Join, Read, Reply, Scan, Tables
from mutoscope.sequences.history import Arrays
from mutoscope.sequences.remote import wire
from mutoscope.sequences.remote.inbox import Inbox, Mailbox
from mutoscope.traffic.liveness import Liveness, Probed

log = logging.getLogger(__name__)
T = TypeVar("T")

FIND_TIMEOUT_S, FIND_AGAIN_S = 2.0, 0.02
HEDGE_S = 0.2  # for an answer, and then as long again for a sign of life
TIMEOUT_S = 20.0  # at first, for a call that may have been lost on its way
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
    timeout_s: float = field(default_factory=lambda: TIMEOUT_S)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Connection:
    def __init__(self, url: str, wants_flight: bool) -> None:
        self.threads = ThreadPoolExecutor(FAN_OUT_THREADS, "shards")
        self.chosen: dict[str, Peer] = {}  # by the name that it was found under
        self.prefers_connector: bool | None = None  # until the first join
        self._wants_flight = wants_flight
        self._files = files_of(url)
        self._should_warn = wants_flight and not demands_tls(url)
        self._peers: dict[str, Peer] = {}  # by address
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
            return self._hedged(name, peer, partial(self._call, request=request))
        # With no thread and no watch on the other end, which would cost as much as the read.
        mailbox: Mailbox = SimpleQueue()
        reconnects = self.link.nats.stats["reconnects"]
        subject = self._inbox.send(peer.endpoint.address, Call(request, trace_headers()), mailbox)
        try:
            with suppress(Empty):
                return _arrays_of(mailbox.get(timeout=HEDGE_S))
            late = partial(self._late_reply, mailbox, reconnects)
            return self._hedged(name, peer, partial(self._call, request=request), late)
        finally:
            self._inbox.discard(subject)

    def has_flight(self, name: str) -> bool:
        """Whether bulk reads from that service can take Flight."""
        return self._hedged(name, self.find(name), lambda peer: bool(self._flight(peer)))

    def _hedged(
        self, name: str, first: Peer, work: Callable[[Peer], T], late: Callable[[], T] | None = None
    ) -> T:
        """`late` waits for an overdue call to the `first` peer, which is not to get another."""
        asked: dict[str, Peer] = {}
        ended: SimpleQueue[tuple[str, T | Exception]] = SimpleQueue()

        def attempt(address: str, call: Callable[[], T]) -> None:
            try:
                ended.put((address, call()))
            except Exception as error:
                ended.put((address, error))

        def begin(peer: Peer, call: Callable[[], T]) -> None:
            # A Flight call cannot be interrupted, and a pool would wait for it at the exit.
            asked[address := peer.endpoint.address] = peer
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(attempt, address, call), daemon=True).start()

        begin(first, late or partial(work, first))
        wait_s, liveness = 0 if late else HEDGE_S, Liveness(time.monotonic())
        while True:
            try:
                address, outcome = ended.get(timeout=wait_s)
            except Empty:
                is_silent = not any(map(self._is_alive, asked.values())) and ended.empty()
                if is_silent and (other := self._find(name, asked, HEDGE_S)):
                    self.chosen[name] = other  # so that only the reads under way are sent twice
                    if ended.empty():
                        begin(other, partial(work, other))
                elif liveness.is_lost(
                    Probed.SILENT if is_silent else Probed.HOLDS, time.monotonic()
                ):
                    raise Lost from None
                wait_s = FIND_AGAIN_S if is_silent else HEDGE_S
                continue
            del asked[address]
            if not isinstance(outcome, Exception):
                return outcome
            if isinstance(outcome, Lost):
                self._peers.pop(address, None)
            if not (asked and isinstance(outcome, Lost | Behind)):
                raise outcome

    def _late_reply(self, mailbox: Mailbox, reconnects: int) -> Arrays:
        """The call or its answer may have gone down with the bus."""
        until_s = time.monotonic() + TIMEOUT_S
        while reconnects == self.link.nats.stats["reconnects"] and time.monotonic() < until_s:
            with suppress(Empty):
                return _arrays_of(mailbox.get(timeout=HEDGE_S))
        raise Lost

    def _is_alive(self, peer: Peer) -> bool:
        with suppress(NatsError):
            return self._loop.run(
                self.link.ask(subjects.ALIVE, peer.endpoint.address, None, HEDGE_S)
            )
        return False

    def _find(self, name: str, but: Collection[str], timeout_s: float) -> Peer | None:
        found = self._loop.run(_find(self.link, name, but, timeout_s))
        return self._peers.setdefault(found.address, Peer(found)) if found else None

    def _call(self, peer: Peer, request: Read | Join) -> Arrays:
        is_bulk = isinstance(request, Join) or (isinstance(request, Scan) and not request.is_small)
        if is_bulk and (found := self._flight(peer)):
            (client, ticket), timeout_s, start_s = found, peer.timeout_s, time.monotonic()
            arrays = _over_flight(client, Call(request, trace_headers(), ticket), timeout_s)
            if arrays is not None:
                return arrays
            if time.monotonic() - start_s >= timeout_s:
                # The way there is cut, which the next greeting shows, or else reads take so long.
                peer.tried_url, peer.timeout_s = None, 4 * timeout_s
        try:
            call = Call(request, trace_headers())
            reply = self._loop.run(
                self.link.ask_patiently(subjects.CALL, peer.endpoint.address, call)
            )
        except NatsError as error:
            raise Lost from error
        if is_bulk and self._should_warn and (peer.endpoint.flight_url or "").startswith(TLS):
            self._should_warn = False
            log.warning(
                "This process could not use %s, so it read histories over NATS, whose URL does "
                "not ask for TLS.",
                peer.tried_url or peer.endpoint.flight_url,
            )
        return wire.from_reply(reply)

    def _flight(self, peer: Peer) -> tuple[Any, str] | None:
        """A client and a ticket, if this process may use Flight and it leads to the same peer."""
        global _flight_pid
        may = self._wants_flight and _flight_pid in (None, os.getpid())
        if not (may and peer.endpoint.flight_url) or (peer.tried_url and not peer.flight):
            return None
        ticket = self._ticket(peer)
        with peer.lock:
            if (url := peer.tls_url or peer.endpoint.flight_url) != peer.tried_url:
                _flight_pid = os.getpid()
                peer.flight, peer.tried_url = self._greet(peer, url), url
            return peer.flight and (peer.flight, ticket)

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
            greeting = Call(Tables(), trace_headers(), peer.ticket)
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
