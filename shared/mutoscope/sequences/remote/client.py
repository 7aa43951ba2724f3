"""A served store as one source, whatever its shards and replicas."""

import contextvars
import os
import threading
import time
from contextlib import suppress
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanKind

from mutoscope.bus.connection import default_url
from mutoscope.bus.tracing import tracer
from mutoscope.errors import Behind, MutoscopeError
from mutoscope.protocol.sequences import Join, Read, Scan, shard_name
from mutoscope.sequences.history import Arrays
from mutoscope.sequences.remote import shards
from mutoscope.sequences.remote.connection import Connection, Lost, Untrusted

RETRY_S = 0.05
STORE, CONNECTOR = "store", "connector"
ONLY_SHARD = shard_name(0, 1)


class _Resharded(Exception):
    pass


class Remote:
    """`known` are the services that are worth waiting for, as each one is once it has answered."""

    def __init__(
        self, nats_url: str | None, flight: bool, patience_s: float, known: set[str] | None = None
    ) -> None:
        self._url, self._wants_flight = nats_url or default_url(), flight
        self._patience_s, self._known = patience_s, known or set()
        self._connections: dict[int, Connection] = {}
        self._lock = threading.Lock()
        self._shards = 0
        if known is None:
            self._connection()

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._url, self._wants_flight, self._patience_s, self._known)

    def close(self) -> None:
        if connection := self._connections.pop(os.getpid(), None):
            connection.close()

    def prefers_connector(self) -> bool:
        """Its hop pays only for a process that Flight takes to a connector, and not to the stores.

        Each process finds that out at its first join. Had its parent, it could not use Flight.
        """
        connection = self._connection()
        if connection.prefers_connector is None:
            with suppress(Lost):  # a store that is away says nothing about the way to it
                connection.prefers_connector = not self._has_flight_to_stores(
                    connection
                ) and self._has_flight_to_connector(connection)
        return bool(connection.prefers_connector)

    def _has_flight_to_stores(self, connection: Connection) -> bool:
        count = self._shards or self._count_shards(connection, patient=True)
        names = [shard_name(shard, count) for shard in range(count)]
        try:
            return all(connection.threads.map(connection.has_flight, names))
        except Untrusted:  # and so says a direct read, if there is no connector to trust
            return False

    def _has_flight_to_connector(self, connection: Connection) -> bool:
        with suppress(Lost):
            if connection.has_flight(CONNECTOR):
                self._known.add(CONNECTOR)
                return True
        return False

    def answer(self, request: Read | Join) -> Arrays:
        if isinstance(request, Scan):
            request.check_size()
        connection = self._connection()  # once, so that a call in flight never undoes `close`
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            return self._answer(connection, request)
        service = CONNECTOR if isinstance(request, Join) else STORE
        with tracer.start_as_current_span(f"call {service}", kind=SpanKind.CLIENT):
            return self._answer(connection, request)

    def _answer(self, connection: Connection, request: Read | Join) -> Arrays:
        if isinstance(request, Join):
            return self._call(connection, CONNECTOR, request)
        while True:
            try:
                count = self._shards or self._count_shards(connection, patient=True)
                if count == 1:
                    return self._call(connection, ONLY_SHARD, request)
                return shards.answer(request, count, _Fan(self, connection, count))
            except _Resharded:
                pass

    def _call(
        self, connection: Connection, name: str, request: Read | Join, patient: bool = True
    ) -> Arrays:
        service, count = CONNECTOR if name == CONNECTOR else STORE, self._shards
        start_s = time.monotonic()
        while True:
            try:
                arrays = connection.call(name, request)
                self._known.add(service)
                return arrays
            except (Lost, Behind) as error:
                connection.chosen.pop(name, None)
                if service == STORE and self._count_shards(connection, patient=False) != count:
                    raise _Resharded from None
                patience_s = self._patience_s if patient and service in self._known else 0
                if time.monotonic() - start_s >= patience_s:
                    raise error if isinstance(error, Behind) else _absent(service) from None
                time.sleep(RETRY_S)

    def _count_shards(self, connection: Connection, patient: bool) -> int:
        until_s = time.monotonic() + self._patience_s * (STORE in self._known)
        while True:
            connection.chosen.pop(STORE, None)
            try:
                self._shards = connection.find(STORE).endpoint.shards
                self._known.add(STORE)
            except Lost:
                if patient and time.monotonic() >= until_s:
                    raise _absent(STORE) from None
                if patient:
                    time.sleep(RETRY_S)
                    continue
            return self._shards

    def _connection(self) -> Connection:
        """A forked DataLoader worker makes its own, and leaves its parent's alone."""
        if connection := self._connections.get(os.getpid()):
            return connection
        with self._lock:
            if os.getpid() not in self._connections:
                self._connections[os.getpid()] = Connection(self._url, self._wants_flight)
            return self._connections[os.getpid()]


class _Fan:
    """Calls several shards at once."""

    def __init__(self, remote: Remote, connection: Connection, count: int) -> None:
        self._remote, self._connection, self._count = remote, connection, count

    def __call__(self, requests: dict[int, Read], needs_all: bool = True) -> list[Arrays]:
        *others, last = requests.items()
        submit, copy = self._connection.threads.submit, contextvars.copy_context
        pending = [submit(copy().run, self._one, n, each, needs_all) for n, each in others]
        own = self._one(*last, needs_all)
        return [found for found in (*(each.result() for each in pending), own) if found]

    def _one(self, shard: int, request: Read, is_needed: bool) -> Arrays | None:
        name = shard_name(shard, self._count)
        try:
            return self._remote._call(self._connection, name, request, is_needed)
        except MutoscopeError as error:
            if not is_needed and isinstance(error, Behind | Absent):
                return None
            raise type(error)(f"Shard {shard} of {self._count}: {error}") from None


class Absent(MutoscopeError):
    pass


def _absent(service: str) -> Absent:
    return Absent(
        f"No {service} answers. `mutoscope status` shows what is running, and `mutoscope up --data "
        "DIR` starts a stack."
    )
