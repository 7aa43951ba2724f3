"""What stores, gateways and loaders tell each other about tables, as MessagePack.

Every change to a served table is a record in the table's stream, which all its stores read. A
record's *serial* is its number there. Users travel as little-endian int64 ids. A `tag` or a
`field(name=...)` gives the name on the wire and on disk, which never changes.
"""

from typing import Any, NamedTuple

from msgspec import Struct, field

from mutoscope.protocol.sequences import Column, Schema

FORMAT = 2


class ReceiptId(Struct, frozen=True):
    """Whom to tell once a record is synced, and the number that they know it by."""

    address: str
    number: int


class _Record(Struct, tag=True, kw_only=True):
    format: int = FORMAT
    receipt: ReceiptId | None = None


class Batch(_Record):
    """Checked events, by column. A time is in microseconds, and null is a missing value."""

    users: list[int | str]
    ids: list[str | None]
    columns: list[Column]
    values: list[list[Any]]


class Salvaged(_Record):
    """What one replica kept of records that the bus lost: events, and hashes of its event ids.

    A store leaves out the events that it has already.
    """

    events: Batch | None = None
    seen: bytes = b""


class Tombstones(_Record, tag="Note"):
    """Users to forget, and the address of a backup that must hear of those forgotten later.

    Of the `forgotten`, the `unnumbered` went in format 2, and leave no holes in vocabularies.
    """

    forgotten: bytes = b""
    backups: list[str] = []
    unnumbered: bytes = b""


class Command(_Record, tag="Order"):
    """A new version whose files the stores have staged, or a compaction, or both."""

    change: bytes | None = None
    compacts: bool = False


class Padding(_Record):
    """Moves the stream on to a new file, so that the server can delete the one before."""

    filler: bytes = b""


Record = Batch | Salvaged | Tombstones | Command | Padding


class Entry(NamedTuple):
    """A record as it is read back, with the time at which the stream took it."""

    serial: int
    at_ns: int
    record: Record
    trace: dict[str, str]


class Extent(NamedTuple):
    """A stream holds the serials from `first` to `last`. Its own numbers count from `base`."""

    name: str
    table: str
    identity: str
    base: int
    first: int
    last: int
    last_ns: int
    size_bytes: int

    @property
    def end(self) -> tuple[str, int, int]:
        """What changes when the stream takes a record, loses one, or is made anew."""
        return self.name, self.last, self.last_ns


class JoinPoint(Struct, frozen=True, order=True):
    """The last record that a replica had read when it took up a `stream`. See Cursor for `safe`."""

    serial: int
    at_ns: int
    stream: str
    safe: int


class Growth(Struct):
    """A table's stream has taken a record, of this number by the stream's own count."""

    table: str
    stream: str
    number: int


class Probe(Struct):
    """Asks a table's stores to acknowledge this receipt once they are level with its stream."""

    table: str
    receipt: ReceiptId


class Synced(Struct):
    """The numbers of receipts that a store acknowledges or, with `trouble`, cannot."""

    shard: int
    shards: int
    numbers: list[int]
    trouble: str | None = None


class Listing(Struct):
    """A table in the bus's catalog. A `blank` one began with no files: each store makes it."""

    schema: Schema
    blank: bool = False
    format: int = FORMAT

    def supersedes(self, other: "Listing | None") -> bool:
        """Whether it is of a later table of that name, or of a later version."""
        if other is None:
            return True
        ours, theirs = self.schema, other.schema
        return (ours.identity, ours.version) > (theirs.identity, theirs.version)


class ReplicaStatus(Struct):
    """How far one store has come with one table, in serials. `trouble` says why it is stuck.

    Replicas that follow the stream have `joins`, and those with the same ones have one history.
    """

    identity: str
    version: int
    applied: int
    durable: int
    flushed: int = field(name="folded")
    last_command: int = field(name="ordered")
    forgotten: int
    trouble: str | None = None
    joins: tuple[JoinPoint, ...] | None = None
    dropped: bool = False

    @property
    def is_following(self) -> bool:
        return self.joins is not None and not self.trouble

    @property
    def has_run_commands(self) -> bool:
        """Whether it has run every command that it has read."""
        return self.flushed >= self.last_command


class StoreReport(Struct):
    """One store, and its tables."""

    address: str
    shard: int
    shards: int
    tables: dict[str, ReplicaStatus]


class FileSet(Struct):
    """Files that the process at `address` lets others copy: each one's size and checksum."""

    address: str
    name: str
    files: dict[str, tuple[int, str]]


class CheckpointRequest(Struct):
    """Asks a store for a checkpoint of a table as it is now, with its events or without."""

    table: str
    whole: bool


class Piece(Struct):
    """Asks for some of a file. With no file, it releases the file set."""

    file_set: str = field(name="shelf")
    file: str | None
    offset: int = 0


class Stage(Struct):
    """Has a store copy a file set into a table's folder, under this name, until it is committed."""

    table: str
    name: str
    file_set: FileSet = field(name="shelf")


class Done(Struct):
    """A file set if one was asked for, or what went wrong."""

    file_set: FileSet | None = field(default=None, name="shelf")
    error: str | None = None
