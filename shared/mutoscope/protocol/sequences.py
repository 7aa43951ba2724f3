"""Reads of the sequence store, as MessagePack. Arrays of integers travel as little-endian int64."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Kind = Literal["integer", "float", "boolean", "time", "text", "empty"]
"""`empty` is a column that has had no value yet. The first load with one settles it."""


class Column(Struct, frozen=True):
    name: str
    kind: Kind
    is_list: bool = False
    has_missing: bool = False

    @property
    def type(self) -> str:
        return f"list of {self.kind}" if self.is_list else self.kind


class Schema(Struct, frozen=True):
    """One version of a table. The first column is the time."""

    table: str
    identity: str  # differs between two tables that had the same name
    version: int
    user: str
    columns: list[Column]


class Tables(Struct, tag=True):
    """Asks for the names of the tables."""


class Describe(Struct, tag=True):
    """Asks for a Schema. Without a version, for the latest."""

    table: str
    version: int | None = None


class Pinned(Struct, tag=True):
    table: str
    identity: str
    version: int


class Scan(Pinned):
    """`users`, `after`, `before` and `position` have an entry for each history."""

    users: bytes
    after: bytes
    before: bytes
    position: bytes | None
    last: Annotated[int, Meta(ge=0)] | None
    columns: list[str]
    where: dict[str, list[int]]


class Words(Pinned):
    """Asks for the text behind ids: a column's or, for None, the users'."""

    column: str | None
    ids: bytes


class Distinct(Pinned):
    """Asks for a column's distinct values."""

    column: str


class Users(Pinned):
    """Asks for one of `pages` equal shares of the users."""

    page: Annotated[int, Meta(ge=0)]
    pages: Annotated[int, Meta(ge=1)]


class Measure(Pinned):
    """Asks for Stats."""


Read = Tables | Describe | Scan | Words | Distinct | Users | Measure


class Join(Struct, tag=True):
    """A batch of rows for a connector: the scan for each of the batch's parts, by name."""

    parts: dict[str, Scan]


class Stats(Struct):
    """`inline_bytes` estimates a row for each event that holds a copy of its last 2,000."""

    table: str
    version: int
    users: int
    events: int
    columns: dict[str, str]
    lengths: dict[str, int]
    partitions: list[str]
    segments: int
    stored_bytes: int
    inline_bytes: int
    saved_bytes: int


class Endpoint(Struct):
    """One process that serves reads."""

    address: str
    flight_url: str | None


class Ticket(Struct):
    """What one process's Flight server demands of each call."""

    token: str
    life_s: float


class Call(Struct):
    """A read or a join, with the trace that it belongs to."""

    request: Read | Join
    trace: dict[str, str]
    token: str = ""


class Reply(Struct):
    """Named arrays as an Arrow IPC stream, or else what went wrong."""

    arrays: bytes = b""
    error: str | None = None
