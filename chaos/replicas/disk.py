"""What one store has synced of the table, as plain lists. An event is its user and its id."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field

from chaos.replicas.bus import IDENTITY
from mutoscope.errors import Damaged
from mutoscope.protocol.stream import Batch, Entry, Note, Order, Record, Salvaged
from mutoscope.replication.actions import Stored
from mutoscope.replication.cursor import Cursor
from mutoscope.replication.quorum import shard_of

TRIM = 0  # in place of a load's name
Event = tuple[int, str]


def order_of(version: int, load: int) -> Order:
    return Order(bytes([version, load]))


def batch_of(events: list[Event]) -> Batch:
    return Batch([user for user, _ in events], [name for _, name in events], [], [])


@dataclass
class Disk:
    """`versions` has the name of each one's load, and `staged` those whose files it was given."""

    shard: tuple[int, int]
    cursor: Cursor = field(default_factory=lambda: Cursor(IDENTITY, 0, 0, 0))
    events: list[tuple[int, Event]] = field(default_factory=list)  # with their serials
    seen: set[str] = field(default_factory=set)
    forgotten: set[int] = field(default_factory=set)
    versions: list[int] = field(default_factory=lambda: [TRIM])
    staged: set[int] = field(default_factory=set)
    orders: list[tuple[int, Order]] = field(default_factory=list)  # those that wait for a fold
    folded: int = 0
    ordered: int = 0
    last_order: Order | None = None

    @property
    def visible(self) -> list[Event]:
        return [event for _, event in self.events if event[0] not in self.forgotten]

    def stored(self, needs_trim: bool = False) -> Stored:
        unstaged = (at for at, order in self.orders if order.change[1] not in {TRIM, *self.staged})
        return Stored(
            self.cursor, len(self.versions), frozenset(self.versions), self.folded, self.ordered,
            len(self.forgotten), sum(serial > self.folded for serial, _ in self.events),
            unstaged=next(unstaged, None), needs_trim=needs_trim,
        )  # fmt: skip

    def snapshot(self) -> "Disk":
        return Disk(**{name: copy(value) for name, value in vars(self).items()})

    def append(self, cursor: Cursor, entries: list[Entry]) -> None:
        for entry in entries:
            match record := entry.record:
                case Batch():
                    self.seen |= self._add(entry.serial, record, self.seen)
                case Salvaged():
                    self.seen |= set(record.seen.decode().split())
                    if record.events:
                        self._add(entry.serial, record.events, {e[1] for _, e in self.events})
                case Note():
                    self.forgotten |= set(record.forgotten)
                case Order():
                    self.orders.append((entry.serial, record))
                    self.ordered = entry.serial
            self.cursor = cursor = cursor.past(entry)

    def fold(self, serial: int) -> None:
        """All or nothing, of the tail as it was when the fold began."""
        versions, last_order = list(self.versions), self.last_order
        for order in (order for at, order in self.orders if at <= serial):
            version, load = order.change
            if version == len(versions) + 1:
                if load != TRIM and load not in self.staged:
                    raise Damaged(f"This store lacks the files of version {version}.")
                versions.append(load)
                last_order = Order(order.change)
        self.orders = [(at, order) for at, order in self.orders if at > serial]
        self.versions, self.last_order, self.folded = versions, last_order, serial

    def salvage(self, theirs: "Disk", since: int) -> Iterator[Record]:
        if users := self.forgotten - theirs.forgotten:
            yield Note(bytes(users))
        held, gone = set(theirs.visible), self.forgotten | theirs.forgotten
        late = (event for serial, event in self.events if serial > since)
        if lacking := [event for event in late if event not in held and event[0] not in gone]:
            yield Salvaged(batch_of(lacking), " ".join(sorted(self.seen)).encode())

    def adopt(self, theirs: "Disk") -> None:
        forgotten, staged = self.forgotten | theirs.forgotten, self.staged
        vars(self).update(vars(theirs), forgotten=forgotten, staged=staged)

    def _add(self, serial: int, batch: Batch, known: set[str]) -> set[str]:
        """Returns the ids of the events that it kept."""
        (shard, shards), sent = self.shard, zip(batch.users, batch.ids, strict=True)
        new = [(u, name) for u, name in sent if shard_of(u, shards) == shard and name not in known]
        self.events += [(serial, event) for event in new]
        return {name for _, name in new}
