"""Sends each job at its time, whatever became of the others, as a bare NATS client would."""

import asyncio
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

import msgspec
import uvloop
from nats.aio.client import Client as Nats
from nats.errors import Error as NatsError

from mutoscope.bus.connection import fits_as_json, open_connection
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.public import AnimateRequest, Problem
from mutoscope.tools.simulation.summary import SERVED, Fate
from mutoscope.tools.simulation.workload import Arrival

MAX_IN_FLIGHT, MAX_IN_FLIGHT_BYTES = 10_000, 1_000_000_000
LATE_REPLY_S = 2.0


class _Reply(msgspec.Struct):
    region: str = ""
    timings: dict[str, float] = {}
    quality: str | None = None
    error: Problem | None = None


class Sender:
    """`is_timed` sends each job's seconds as a parameter. `lag_s` is the latest that one left."""

    def __init__(self, nats: Nats, request: AnimateRequest, is_timed: bool) -> None:
        size_bytes = len(request.image or b"")
        if not fits_as_json(nats, size_bytes):
            raise MutoscopeError("A load test's picture must fit in one message. Give a smaller.")
        self.fates: list[Fate] = []
        self.lag_s = 0.0
        self._nats, self._request, self._is_timed = nats, request, is_timed
        self._most = min(MAX_IN_FLIGHT, MAX_IN_FLIGHT_BYTES // max(size_bytes, 1))
        self._in_flight = 0
        self._fault: JobError | None = None

    async def run(self, arrivals: Iterable[Arrival], on_fate: Callable[[Fate], None]) -> None:
        """Raises JobError at once if the request itself is at fault."""
        start_s = time.perf_counter()

        async def send(arrival: Arrival) -> None:
            outcome, reply = await self._ask(arrival)
            # From when it was due, so that a sender that falls behind cannot hide a delay.
            latency_s = max(time.perf_counter() - start_s - arrival.at_s, 0.0)
            work_s, is_quick = reply.timings.get("work_s", 0.0), reply.quality == "quick"
            fate = Fate(arrival, outcome, latency_s, reply.region, work_s, is_quick=is_quick)
            self.fates.append(fate)
            on_fate(fate)

        async with asyncio.TaskGroup() as group:
            for arrival in arrivals:
                await asyncio.sleep(start_s + arrival.at_s - time.perf_counter())
                if self._fault:
                    break
                self.lag_s = max(self.lag_s, time.perf_counter() - start_s - arrival.at_s)
                group.create_task(send(arrival))
        if self._fault:
            raise self._fault

    async def _ask(self, arrival: Arrival) -> tuple[str, _Reply]:
        if self._in_flight >= self._most:
            return "unsent", _Reply()
        request = msgspec.structs.replace(self._request, priority=arrival.priority)
        if self._is_timed:
            request.params = request.params | {"seconds": arrival.seconds}
        self._in_flight += 1
        try:
            message = await self._nats.request(
                subjects.animate(arrival.region),
                msgspec.json.encode(request),
                request.timeout_s + LATE_REPLY_S,
            )
        except NatsError:
            return "unanswered", _Reply()
        finally:
            self._in_flight -= 1
        reply = msgspec.json.decode(message.data, type=_Reply)
        if reply.error and reply.error.code in ("invalid", "too_large"):
            self._fault = reply.error.error()
        return reply.error.code if reply.error else SERVED, reply


def send_all(
    url: str,
    request: AnimateRequest,
    is_timed: bool,
    arrivals: list[Arrival],
    show: Callable[[str, float], None],
) -> Sender:
    """Returns early on SIGINT or SIGTERM."""
    counts: Counter[str] = Counter()

    def on_fate(fate: Fate) -> None:
        counts[{SERVED: "served", "overloaded": "refused"}.get(fate.outcome, "failed")] += 1
        label = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        show(label, counts.total() / len(arrivals))

    async def send() -> Sender:
        async with await open_connection(url, "mutoscope-load") as nats:
            sender = Sender(nats, request, is_timed)
            sending = asyncio.create_task(sender.run(arrivals, on_fate))
            with suppress(asyncio.CancelledError), ExitStack() as handlers:
                for number in (signal.SIGINT, signal.SIGTERM):
                    asyncio.get_running_loop().add_signal_handler(number, sending.cancel)
                    handlers.callback(asyncio.get_running_loop().remove_signal_handler, number)
                await sending
            return sender

    return uvloop.run(send())
