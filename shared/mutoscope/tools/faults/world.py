"""A seeded clock, processes that can crash or freeze, and a bus that can fail them.

Processes are coroutines, as the services are. One that crashes is never resumed.
"""

from collections import defaultdict
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any

from mutoscope.traffic.liveness import Probed

NEAR_S, FAR_S = 0.001, 0.025
ASK_TIMEOUT_S = 1.0

# What `ask` gives in place of an answer: the bus knows that nobody listens, or time ran out.
NOBODY, NO_ANSWER = object(), object()

Handler = Callable[[Any], Any]


class Signal:
    """A value for one coroutine to await. The first that is set counts."""

    __slots__ = ("_waiter", "is_set", "value")

    def __init__(self) -> None:
        self.is_set = False
        self.value: Any = None
        self._waiter: Coroutine[Signal, None, None] | None = None

    def set(self, value: Any = None) -> None:
        if not self.is_set:
            self.is_set, self.value = True, value
            if self._waiter:
                spawn(self._waiter)

    def __await__(self) -> Generator["Signal", None, Any]:
        if not self.is_set:
            yield self
        return self.value


def spawn(work: Coroutine[Signal, None, None]) -> None:
    try:  # noqa: SIM105, as this is the innermost loop
        work.send(None)._waiter = work
    except StopIteration:
        pass


@dataclass(frozen=True)
class Noise:
    """The chances that a message is lost, is late by up to `late_s`, or arrives twice."""

    lost: float = 0.0
    late: float = 0.0
    late_s: float = 0.0
    repeated: float = 0.0


@dataclass(frozen=True)
class Cut:
    """Messages from `starts` to `ends` vanish or, if it `holds` them, arrive when it heals."""

    starts: frozenset[str]
    ends: frozenset[str]
    until_s: float
    holds: bool


class World:
    """No message is late past `calm_s`, when the faults end."""

    def __init__(self, rng: Random, calm_s: float) -> None:
        self.rng, self.calm_s = rng, calm_s
        self.now_s = 0.0
        self.noises: list[Noise] = []
        self.cuts: list[Cut] = []
        self.story: list[tuple[float, str, tuple[object, ...]]] = []
        self.listeners: defaultdict[tuple[str, str], dict[Process, Handler]] = defaultdict(dict)
        self.numbers = count(1)
        self._events: list[tuple[float, int, Process | None, Handler, Any]] = []

    def note(self, text: str, *values: object) -> None:
        self.story.append((self.now_s, text, values))

    def at(
        self, at_s: float, handle: Handler, value: Any, process: "Process | None" = None
    ) -> None:
        heappush(self._events, (at_s, next(self.numbers), process, handle, value))

    def run(self, until_s: float) -> None:
        events = self._events
        while events and events[0][0] <= until_s:
            self.now_s, _, process, handle, value = heappop(events)
            if process is None or process.awake_at_s <= self.now_s:
                handle(value)
            elif process.is_alive:
                self.at(process.awake_at_s, handle, value, process)
        self.now_s = until_s

    def carry(self, start: "Process", end: "Process", handle: Handler, message: Any) -> None:
        at_s = self.now_s + (NEAR_S if start.region == end.region else FAR_S)
        for cut in self.cuts:
            if start.place in cut.starts and end.place in cut.ends:
                if not cut.holds:
                    return
                at_s = max(at_s, cut.until_s)
        draw = self.rng.random
        for noise in self.noises:
            if draw() < noise.lost:
                return
            if draw() < noise.repeated:
                self.at(self._delayed_s(at_s, noise), handle, message, end)
            if draw() < noise.late:
                at_s = self._delayed_s(at_s, noise)
        self.at(at_s, handle, message, end)

    def _delayed_s(self, at_s: float, noise: Noise) -> float:
        return max(min(at_s + noise.late_s * self.rng.random() ** 3, self.calm_s), at_s)


class Process:
    """`place` outlasts a crash, and `address` does not. Its clock is its own."""

    def __init__(self, world: World, place: str, region: str, skew: float) -> None:
        self.world, self.place, self.region = world, place, region
        self.address = f"{place}#{next(world.numbers)}"
        self.is_alive = True
        self.awake_at_s = world.now_s
        self._pace = 1 + world.rng.uniform(-skew, skew)
        self._offset_s = world.rng.uniform(0, 1e6) if skew else 0.0

    @property
    def now_s(self) -> float:
        return self._offset_s + self._pace * self.world.now_s

    def crash(self) -> None:
        self.is_alive, self.awake_at_s = False, float("inf")
        for listeners in self.world.listeners.values():
            listeners.pop(self, None)

    def freeze(self, until_s: float) -> None:
        self.awake_at_s = max(self.awake_at_s, until_s)

    def after(self, delay_s: float, handle: Handler, value: Any = None) -> None:
        self.world.at(self.world.now_s + delay_s / self._pace, handle, value, self)

    def sleep(self, delay_s: float) -> Signal:
        self.after(delay_s, (woken := Signal()).set)
        return woken

    def serve(self, channel: str, address: str, handle: Handler) -> None:
        """A handler that answers later returns a Signal."""
        self.world.listeners[channel, address][self] = handle

    def unserve(self, channel: str, address: str, handle: Handler) -> None:
        if (listeners := self.world.listeners[channel, address]).get(self) is handle:
            del listeners[self]

    def tell(self, channel: str, address: str, message: Any) -> None:
        for listener, handle in self.world.listeners[channel, address].items():
            self.world.carry(self, listener, handle, message)

    def ask(
        self, channel: str, address: str, message: Any, timeout_s: float = ASK_TIMEOUT_S
    ) -> Signal:
        self.request(channel, address, message, (answer := Signal()).set)
        self.after(timeout_s, answer.set, NO_ANSWER)
        return answer

    def request(self, channel: str, address: str, message: Any, on_answer: Handler) -> None:
        """To one of those that listen, as in a queue group."""
        world = self.world
        if not (listeners := list(world.listeners[channel, address].items())):
            self.after(NEAR_S, on_answer, NOBODY)
            return
        listener, handle = listeners[0] if len(listeners) == 1 else world.rng.choice(listeners)

        async def answer_later(answer: Signal) -> None:
            world.carry(listener, self, on_answer, await answer)

        def deliver(message: Any) -> None:
            if isinstance(answer := handle(message), Signal):
                spawn(answer_later(answer))
            else:
                world.carry(listener, self, on_answer, answer)

        world.carry(self, listener, deliver, message)

    async def try_asking(self, channel: str, address: str, message: Any) -> Any:
        """As Link's: the answer, or why there is none. One that is cut from itself has no bus."""
        if (answer := await self.ask(channel, address, message)) is NO_ANSWER:
            has_no_bus = any(self.place in cut.starts & cut.ends for cut in self.world.cuts)
            return Probed.NO_BUS if has_no_bus else Probed.SILENT
        return Probed.GONE if answer is NOBODY else answer
