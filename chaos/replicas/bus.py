"""One table's stream, on a server that syncs nothing."""

from dataclasses import dataclass, field
from itertools import count, takewhile

from mutoscope.protocol.stream import Entry, Extent, Growth, Record
from mutoscope.replication.cursor import UNSYNCED_NS
from mutoscope.tools.faults.world import NO_ANSWER, NOBODY, Process, World

TABLE, IDENTITY, BUS = "t", "0", "bus"
UNSYNCED_S = 3.0  # the stream's clock runs fast, so that records grow old within a run
RECORD_BYTES = 100


class Away(Exception):
    """The bus did not answer."""


@dataclass
class Stream:
    name: str
    base: int
    first: int
    entries: dict[int, Entry] = field(default_factory=dict)
    last: int = 0
    last_ns: int = 0


class Bus:
    """`has_lost` once a power cut has taken a record."""

    def __init__(self, world: World) -> None:
        self.world, self.stream, self.has_lost = world, None, False
        self.renewals = 0
        self._names, self._purges = count(), list[tuple[float, int]]()
        self._ticks = count()
        self.process = Process(world, BUS, "", 0)
        for verb in ("extent", "create", "delete", "publish", "read", "purge"):
            handle = getattr(self, verb)
            self.process.serve(verb, BUS, lambda arguments, handle=handle: handle(*arguments))

    def extent(self) -> Extent | None:
        if (it := self.stream) is None:
            return None
        size_bytes = RECORD_BYTES * (it.last - it.first + 1)
        return Extent(it.name, TABLE, IDENTITY, it.base, it.first, it.last, it.last_ns, size_bytes)

    def create(self, base: int) -> None:
        if self.stream is None:
            self.stream = Stream(f"stream-{next(self._names)}", base, base + 1, last=base)
            self._purges = []
            self.world.note("%s counts from %d", self.stream.name, base)

    def delete(self, name: str) -> None:
        if self.stream and self.stream.name == name:
            self.stream, self.renewals = None, self.renewals + 1

    def publish(self, record: Record) -> bool:
        if it := self.stream:
            it.last += 1
            it.last_ns = self._stream_ns(self.world.now_s) + next(self._ticks)
            it.entries[it.last] = Entry(it.last, it.last_ns, record, {})
            self.world.note("record %d is %s", it.last, record)
            self.process.tell("grown", TABLE, Growth(TABLE, it.name, it.last - it.base))
        return bool(it)

    def read(self, name: str, first: int, last: int) -> list[Entry] | object:
        if not (it := self.stream) or it.name != name:
            return NOBODY
        found = (it.entries.get(n) if n >= it.first else None for n in range(first, last + 1))
        return list(takewhile(bool, found))

    def purge(self, name: str, before: int) -> None:
        """Past its end, it empties the stream, as nats-server does."""
        if (it := self.stream) and it.name == name and before > it.first:
            self._purges.append((self.world.now_s, it.first))
            it.first = min(before, it.last + 1)

    def go_back(self, span_s: float) -> None:
        """Its last records go, and perhaps its last purges too."""
        if (it := self.stream) is None:
            return
        since_s = self.world.now_s - span_s
        while it.last > it.base and it.entries[it.last].at_ns > self._stream_ns(since_s):
            del it.entries[it.last]
            it.last, self.has_lost = it.last - 1, True
        it.last_ns = it.entries[it.last].at_ns if it.last > it.base else 0
        undone = [first for at_s, first in self._purges if at_s > since_s]
        it.first = min(
            undone[0] if undone and self.world.rng.random() < 0.7 else it.first, it.last + 1
        )

    def lose_all(self) -> None:
        self.stream, self.has_lost = None, True

    def _stream_ns(self, at_s: float) -> int:
        return round((at_s / UNSYNCED_S + 1) * UNSYNCED_NS)


async def call(process: Process, verb: str, *arguments: object, address: str = BUS):
    answer = await process.ask(verb, address, arguments)
    if answer is NOBODY or answer is NO_ANSWER:
        raise Away
    return answer
