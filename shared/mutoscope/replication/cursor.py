"""A replica's place in a table's stream, which it stores with every frame of its log.

The bus does not sync its files, so after a power cut a stream may have lost its end, and give those
numbers to other records. A cursor therefore also holds the time at which the stream took its last
record, which no other record shares.
"""

from msgspec import Struct
from msgspec.structs import replace

from mutoscope.protocol.stream import Entry, Extent, JoinPoint

UNSYNCED_NS = 600 * 10**9  # nats-server syncs every two minutes, and the kernel more often
MOST_JOINS = 16


class Cursor(Struct, frozen=True, array_like=True):
    """The records up to `safe` are so old that only a stream that is gone whole can have lost them.

    `recent` is the next `safe`. A table that has not read a record yet has no `stream`.
    """

    identity: str
    serial: int
    safe: int
    recent: int
    stream: str = ""
    at_ns: int = 0
    joins: tuple[JoinPoint, ...] = ()

    def past(self, entry: Entry) -> "Cursor":
        moved = replace(self, serial=entry.serial, at_ns=entry.at_ns)
        if entry.at_ns // UNSYNCED_NS == self.at_ns // UNSYNCED_NS:
            return moved
        return replace(moved, safe=self.recent, recent=self.serial)

    def joining(self, extent: Extent) -> "Cursor":
        """For a stream that cannot show that it holds what this cursor has passed."""
        joins = (*self.joins, JoinPoint(self.serial, self.at_ns, extent.name, self.safe))
        return replace(self, stream=extent.name, joins=joins[-MOST_JOINS:])

    def shared_with(self, other: "Cursor") -> int:
        """A serial up to which the other replica has every record that this one has.

        Either may have joined a stream, and read nothing yet by which to store that.
        """
        parted = set(self.joins) ^ set(other.joins)
        return min([self.safe, other.safe, *(join.safe for join in parted)])


def outranks(theirs: tuple[JoinPoint, ...], ours: tuple[JoinPoint, ...]) -> bool:
    """Of two histories, the one that had read more where they parted keeps more tokens true."""
    return [j for j in theirs if j not in ours] > [j for j in ours if j not in theirs]
