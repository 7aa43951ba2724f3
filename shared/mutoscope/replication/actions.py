"""What a replica asks of the process around it, and what it is told of its folder.

A *step* is answered by the method of `Replica` that it names, or by `failed`, and there is one at
a time. The other actions run beside the steps.
"""

from msgspec import Struct

from mutoscope.protocol.stream import Entry, Extent, ReceiptId
from mutoscope.replication.cursor import Cursor


class Stored(Struct, frozen=True):
    """A table as it is on a store's disk, synced. `last_command` is the serial of its last Command.

    `changes` tells one of its versions from another of that number, and leaves out mere trims.
    `unstaged` is the first Command in the log whose files this store was not given.
    If the log is damaged, `cursor` stops before the damage, and `damaged_to` is where it ended.
    """

    cursor: Cursor
    version: int
    changes: frozenset[int]
    flushed: int
    last_command: int
    forgotten: int
    log_events: int = 0
    log_bytes: int = 0
    unstaged: int | None = None
    damaged_to: int | None = None
    needs_trim: bool = False
    dropped: bool = False


class Inspect(Struct, frozen=True):
    """Step: read the folder, and the table's listing on the bus. `inspected`."""


class Install(Struct, frozen=True):
    """Step: make the listed table from what its writer staged. `done`, or raise Behind."""


class Look(Struct, frozen=True):
    """Step: list the table on the bus, and ask what its stream holds. `looked`.

    `known` is the stream that the replica is level with, if no sender has told of a record since.
    A recent answer that ends at the same record will then do.
    """

    known: Extent | None


class Renew(Struct, frozen=True):
    """Step: delete the `old` stream, if any, and make one that counts from `base`. `done`."""

    old: Extent | None
    base: int


class Fetch(Struct, frozen=True):
    """Step: get the records from `first` to `last`, all from one run of the server. `fetched`."""

    extent: Extent
    first: int
    last: int
    cursor: Cursor


class Append(Struct, frozen=True):
    """Step: write the records that follow `cursor` to the log, and sync it once. `appended`."""

    cursor: Cursor
    entries: list[Entry]


class Truncate(Struct, frozen=True):
    """Step: cut the log back to its last whole frame. `done`."""


class Copy(Struct, frozen=True):
    """Step: copy another replica's table to beside our own. `copied`."""

    address: str


class Salvage(Struct, frozen=True):
    """Step: commit our forgets, and our events after `since`, if the copy lacks any. `salvaged`."""

    since: int


class Adopt(Struct, frozen=True):
    """Step: make the copy our table. `done`."""


class CopyTombstones(Struct, frozen=True):
    """Step: forget whom another replica has forgotten. `done`."""

    address: str


class Acknowledge(Struct, frozen=True):
    """Tell senders that their records are synced, or why they cannot be."""

    receipts: list[ReceiptId]
    trouble: str | None = None


class Flush(Struct, frozen=True):
    """Write the log as a segment, and run the commands in it. `flushed`."""


class Purge(Struct, frozen=True):
    """Drop the stream's records before this serial."""

    extent: Extent
    before: int


class Trim(Struct, frozen=True):
    """Publish the command that applies the table's retention."""


class RepeatCommand(Struct, frozen=True):
    """Publish the command that made our latest version again."""


Step = (
    Inspect | Install | Look | Renew | Fetch | Append | Truncate | Copy | Salvage | Adopt
    | CopyTombstones
)  # fmt: skip
Action = Step | Acknowledge | Flush | Purge | Trim | RepeatCommand
