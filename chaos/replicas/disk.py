"""What one store has synced of the table, as plain lists. An event is its user and its id."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field

from chaos.replicas.bus import IDENTITY
from mutoscope.errors import Damaged
from mutoscope.protocol.stream import Batch, Command, Entry, Record, Salvaged, Tombstones
from mutoscope.replication.actions import Stored
from mutoscope.replication.cursor import Cursor
from mutoscope.replication.membership import shard_of

TRIM = 0  # in place of a load's name
Event = tuple[int, str]


def command_of(version: int, load: int) -> Command:
    return Command(bytes([version, load]))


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
    commands: list[tuple[int, Command]] = field(default_factory=list)  # those that wait for a flush
    flushed: int = 0
    last_command: int = 0
    version_command: Command | None = None

    @property
    def visible(self) -> list[Event]:
        return [event for _, event in self.events if event[0] not in self.forgotten]

    def stored(self, needs_trim: bool = False) -> Stored:
        unstaged = (
            at for at, command in self.commands if command.change[1] not in {TRIM, *self.staged}
        )
        return Stored(
            self.cursor, len(self.versions), frozenset(self.versions), self.flushed,
            self.last_command,
            len(self.forgotten), sum(serial > self.flushed for serial, _ in self.events),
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
                case Tombstones():
                    self.forgotten |= set(record.forgotten)
                case Command():
                    self.commands.append((entry.serial, record))
                    self.last_command = entry.serial
            self.cursor = cursor = cursor.past(entry)

    def flush(self, serial: int) -> None:
        """All or nothing, of the log as it was when the flush began."""
        versions, version_command = list(self.versions), self.version_command
        for command in (command for at, command in self.commands if at <= serial):
            version, load = command.change
            if version == len(versions) + 1:
                if load != TRIM and load not in self.staged:
                    raise Damaged(f"This store lacks the files of version {version}.")
                versions.append(load)
                version_command = Command(command.change)
        self.commands = [(at, command) for at, command in self.commands if at > serial]
        self.versions, self.version_command, self.flushed = versions, version_command, serial

    def salvage(self, theirs: "Disk", since: int) -> Iterator[Record]:
        if users := self.forgotten - theirs.forgotten:
            yield Tombstones(bytes(users))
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
