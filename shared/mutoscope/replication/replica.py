"""One table in one store: what to fetch, apply, acknowledge and copy. It does no I/O.

A round goes Inspect, Look, and then Fetch and Append until the replica is level with the stream.
Each Append is one sync for all the records that came meanwhile, and only then are they
acknowledged. So the stores' disks hold the truth, and the stream may lose anything:

- A replica that finds the stream gone back has it made anew, past every serial in use.
- Replicas of a shard that joined the new stream from different places hold different histories.
  The one that ranks lower copies the other, and first commits the events that the copy lacks.
"""

from collections import deque
from operator import attrgetter

from msgspec.structs import replace

from mutoscope.errors import Behind, Damaged, MutoscopeError
from mutoscope.protocol.stream import Batch, Entry, Extent, Growth, ReceiptId, Standing
from mutoscope.replication import actions as act
from mutoscope.replication.actions import Action, Stored
from mutoscope.replication.cursor import Cursor, outranks
from mutoscope.replication.roster import Roster
from mutoscope.replication.upkeep import MOST_TAIL_BYTES, RETRY_S, Upkeep

FETCH_BYTES, FETCH_RECORDS = 4_000_000, 256
RENEWAL_STEP = 1_000_000  # more records than one store is likely to have been ahead of another
MOST_PROBES = 1000


class Diverged(MutoscopeError):
    """This replica and another each have a version that the other lacks."""


class Replica:
    """`trouble` is why it is stuck, and `unfit` why it must answer no read.

    `has_news` asks for a report now, as a writer may be waiting.
    """

    def __init__(
        self, table: str, address: str, shard: tuple[int, int], roster: Roster, upkeep: Upkeep
    ) -> None:
        self.trouble: str | None = None
        self.unfit: str | None = None
        self.has_news = False
        self.behind = self.rounds = 0
        self._table, self._address, self._shard = table, address, shard
        self._roster, self._upkeep = roster, upkeep
        self._stored: Stored | None = None
        self._stream: tuple[Extent, Cursor] | None = None  # while it follows one
        self._probes: deque[ReceiptId] = deque(maxlen=MOST_PROBES)
        self._answerable: list[ReceiptId] = []
        self._is_busy = self._is_woken = self._is_copying = self._has_missed = False
        self._growth: Growth | None = None
        self._is_look_due = False
        self._folded = 0
        self._copy: Stored | None = None
        self._copied_s = -RETRY_S
        self._diverged: tuple[str, Diverged] | None = None

    @property
    def standing(self) -> Standing:
        if (stored := self._stored) is None:
            return Standing("", 0, 0, 0, 0, 0, 0, self.trouble)
        serial = stored.cursor.serial
        # The stream must wait for a copy, and for the replica that has an order's files.
        durable = 0 if self._is_copying else stored.unstaged - 1 if stored.unstaged else serial
        return Standing(
            identity=stored.cursor.identity,
            version=stored.version,
            applied=max(serial, self._stream[0].base) if self._stream else serial,
            durable=durable,
            folded=self._folded,
            ordered=stored.ordered,
            forgotten=stored.forgotten,
            trouble=self.trouble,
            joins=self._stream[1].joins if self._stream else None,
            dropped=stored.dropped,
        )

    @property
    def is_busy(self) -> bool:
        return self._is_busy

    def is_level_with(self, extent: Extent) -> bool:
        """Whether the stream ends where it did when this replica last followed it."""
        if not self._stream:
            return False
        end_of = attrgetter("name", "last", "last_ns")
        return not self.behind and bool(end_of(self._stream[0]) == end_of(extent))

    def is_catching_up(self, now_s: float) -> bool:
        ours = self.standing
        lacks_a_version = any(
            theirs.identity == ours.identity and theirs.version > ours.version
            for _, theirs in self._twins(now_s)
        )
        return not self.trouble and (bool(self.unfit) or lacks_a_version)

    def wake(self) -> list[Action]:
        """Some time has passed, or a fold has ended."""
        self._is_look_due = True
        return self._soon()

    def grown(self, growth: Growth) -> list[Action]:
        self._growth = growth
        return self._soon()

    def probe(self, receipt: ReceiptId) -> list[Action]:
        """Acknowledged once the replica has all that the stream holds now."""
        self._probes.append(receipt)
        return self.wake()

    def inspected(self, stored: Stored | None, listed: str, now_s: float) -> list[Action]:
        """`listed` is the identity of the table that the bus lists by this name."""
        self._keep(stored)
        identity = stored.cursor.identity if stored else ""
        if listed > identity:
            self._stream = None
            return [act.Install()]
        if self._diverged and self._diverged[0] == identity:
            return self._rest(self._diverged[1], is_unfit=True)
        if stored is None:
            return self._rest()
        if extent := self._as_told(stored):
            return self._fetch(extent, stored.cursor, now_s)
        self._is_look_due = False
        self._answerable += self._probes
        self._probes.clear()
        return [act.Look()]

    def looked(self, extent: Extent | None, now_s: float) -> list[Action]:
        assert self._stored
        cursor = self._stored.cursor
        if extent is None or _has_gone_back(extent, cursor):
            return self._renew(extent, now_s)
        if extent.first > max(cursor.serial, extent.base) + 1:
            return self._close_gap(extent, now_s)
        if cursor.serial <= extent.base or extent.first > cursor.serial:
            cursor = cursor.joining(extent)
        cursor = replace(cursor, stream=extent.name)
        if (damaged_to := self._stored.damaged_to) is not None:
            can_refill = extent.base <= cursor.serial and extent.last >= damaged_to
            return [act.Truncate()] if can_refill else self._tail_is_damaged(now_s)
        if max(cursor.serial, extent.base) == extent.last:  # or else the fetch will show
            self._stream, self._has_missed = (extent, cursor), False
        return self._fetch(extent, cursor, now_s)

    def fetched(self, fetch: act.Fetch, entries: list[Entry], now_s: float) -> list[Action]:
        """`entries` stop at the first record that the stream does not give."""
        extent, cursor = fetch.extent, fetch.cursor
        known = [entry for entry in entries if entry.serial == cursor.serial]
        new = entries[len(known) :]
        if known and cursor.at_ns not in (0, known[0].at_ns):
            return self._renew(extent, now_s)
        if not new:
            # Once, it may be a purge or stale news. Twice, the stream has a hole.
            self._has_missed, self._is_look_due = not self._has_missed, True
            return self._begin() if self._has_missed else self._renew(extent, now_s)
        self._stream, self._has_missed = (extent, cursor), False
        return [act.Append(cursor, new)]

    def appended(self, entries: list[Entry], stored: Stored, now_s: float) -> list[Action]:
        assert self._stream
        self._stream = extent, cursor = self._stream[0], stored.cursor
        self._keep(stored)
        self.has_news |= not all(isinstance(entry.record, Batch) for entry in entries)
        receipts = [entry.record.receipt for entry in entries if entry.record.receipt]
        return [
            act.Acknowledge(receipts),
            *self._upkeep.fold(stored, now_s),
            *self._fetch(extent, cursor, now_s),
        ]

    def copied(self, copy: Stored, now_s: float) -> list[Action]:
        self._copy, stored = copy, self._stored
        identity = stored.cursor.identity if stored else ""
        if stored is None or copy.cursor.identity > identity:
            return [act.Adopt()]
        if copy.cursor.identity < identity:
            return self.failed(Behind("The replica that was copied has an older table."), now_s)
        return [act.Salvage(stored.cursor.shared_with(copy.cursor))]

    def salvaged(self, now_s: float) -> list[Action]:
        assert self._stored and self._copy
        if self._stored.changes <= self._copy.changes:
            return [act.Adopt()]
        if self._copy.changes <= self._stored.changes and self._copy.version < self._stored.version:
            return self.failed(Behind("The replica that was copied lacks a version."), now_s)
        error = Diverged(
            f"This store has a version of {self._table} that the others lack, as the bus lost it "
            "and they went on. Its live events have been passed to them. Make that change again, "
            "and remove the table's folder from this store."
        )
        self._diverged = self._stored.cursor.identity, error
        return self._rest(error, is_unfit=True)

    def done(self, now_s: float) -> list[Action]:
        if self._is_copying:
            self._is_copying, self._upkeep.failure = False, None
        self.has_news = True
        return self._begin()

    def folded(self, failure: Exception | None, now_s: float) -> list[Action]:
        self._upkeep.folded(failure, now_s)
        return self.wake()

    def failed(self, error: Exception | None, now_s: float) -> list[Action]:
        """A step raised. None stands for the bus being away, which is no trouble of ours."""
        self._stream = None
        if self._is_copying:
            self._copied_s = now_s
            return self._rest(error or Behind("The bus went away during a copy."), is_unfit=True)
        if error is None:
            return self._end_round()
        ours, twins = self.standing, self._twins(now_s)
        if isinstance(error, Damaged | Behind):
            sound = [
                address
                for address, theirs in twins
                if (theirs.identity, theirs.version) > (ours.identity, ours.version)
                or (theirs.identity == ours.identity and theirs.folded >= ours.ordered)
            ]
            if sound:
                return self._copy_from(sound[0], error, now_s)
        is_outrun = any(_progress(theirs) > _progress(ours) for _, theirs in twins)
        return self._rest(error, is_outrun or (isinstance(error, Behind) and not self._stored))

    def unreadable(self, error: Exception, now_s: float) -> list[Action]:
        """The folder cannot be inspected, so there is nothing in it to keep."""
        self._keep(None)
        return self.failed(error, now_s)

    def _begin(self) -> list[Action]:
        self._is_busy, self._is_woken = True, False
        return [act.Inspect()]

    def _soon(self) -> list[Action]:
        self._is_woken = True
        return [] if self._is_busy else self._begin()

    def _as_told(self, stored: Stored) -> Extent | None:
        """The stream by a sender's word, which spares a Look. The fetch will show if it is so."""
        growth, self._growth = self._growth, None
        if self._is_look_due or not (growth and self._stream) or stored.damaged_to is not None:
            return None
        extent, cursor = self._stream
        last = extent.base + growth.number
        if growth.stream != extent.name or cursor != stored.cursor or last <= cursor.serial:
            return None
        held = extent.last - extent.first + 1
        size_bytes = extent.size_bytes * (last - extent.first + 1) // max(held, 1)
        return extent._replace(last=last, last_ns=0, size_bytes=size_bytes)

    def _keep(self, stored: Stored | None) -> None:
        old, self._stored = self.standing, stored
        if not stored or stored.cursor.identity != old.identity:
            self._stream, self._folded = None, 0
        if stored and not self._upkeep.is_folding:  # a fold counts once its old files are gone
            self._folded = stored.folded
        new = self.standing
        self.has_news |= (new.identity, new.folded) != (old.identity, old.folded)

    def _renew(self, old: Extent | None, now_s: float) -> list[Action]:
        assert self._stored
        self._stream = None
        if self._stored.damaged_to is not None and old:
            return self._tail_is_damaged(now_s)
        reached = max(self._stored.cursor.serial, old.last if old else 0)
        return [act.Renew(old, reached and (reached // RENEWAL_STEP + 2) * RENEWAL_STEP)]

    def _tail_is_damaged(self, now_s: float) -> list[Action]:
        cause = f"The tail of {self._table} is damaged, and the stream cannot fill it again."
        return self.failed(Damaged(cause), now_s)

    def _close_gap(self, extent: Extent, now_s: float) -> list[Action]:
        self._stream, ours = None, self.standing
        error = Behind(
            f"This store has read {self._table} up to record {ours.applied}, and the stream now "
            f"begins at {extent.first}. It needs a replica, or `events restore --replace`."
        )
        # One that is stuck on an order may be waiting for files that only this one has.
        for address, theirs in self._twins(now_s) or self._twins(now_s, are_stuck=True):
            is_final = theirs.is_settled or theirs.trouble
            if theirs.identity == ours.identity and is_final and ours.is_settled:
                if theirs.version < ours.version:  # then it is they who must copy from us
                    return self._renew(extent, now_s)
                return self._copy_from(address, error, now_s)
        assert self._stored
        return self._upkeep.fold(self._stored, now_s) + (
            self.failed(self._upkeep.failure, now_s)
            if self._upkeep.failure
            else self._rest(error, is_unfit=True)
        )

    def _fetch(self, extent: Extent, cursor: Cursor, now_s: float) -> list[Action]:
        assert self._stored
        position = max(cursor.serial, extent.base)
        self.behind = extent.last - position
        if not self.behind:
            return self._level(extent, now_s)
        if self._stored.tail_bytes >= MOST_TAIL_BYTES:
            error = MutoscopeError(f"The tail of {self._table} is full, until a compaction ends.")
            return self._upkeep.fold(self._stored, now_s) + self.failed(error, now_s)
        held = extent.last - extent.first + 1
        count = min(FETCH_BYTES * held // max(extent.size_bytes, 1) + 1, FETCH_RECORDS)
        # Our last record comes again, to show that the stream still has it.
        first, last = max(position, extent.first), min(position + count, extent.last)
        return [act.Fetch(extent, first, last, cursor)]

    def _level(self, extent: Extent, now_s: float) -> list[Action]:
        assert self._stored
        answers, self._answerable = self._answerable, []
        ours, upkeep = self.standing, self._upkeep
        aside = [
            act.Acknowledge(answers),
            *upkeep.fold(self._stored, now_s),
            *upkeep.purge(extent, now_s),
            *upkeep.order(self._stored, ours, self._shard[0], now_s),
        ]
        if isinstance(upkeep.failure, Damaged):
            stream = self._stream
            steps = self.failed(upkeep.failure, now_s)
            self._stream = None if self._is_copying else stream
            return aside + steps
        return aside + self._compare(ours, now_s)

    def _compare(self, ours: Standing, now_s: float) -> list[Action]:
        """A twin may have what the stream has lost, or what was done in its own folder."""
        for address, theirs in self._twins(now_s):
            if theirs.identity != ours.identity:
                continue
            has_read_as_far = theirs.applied <= ours.applied
            if has_read_as_far and theirs.forgotten > ours.forgotten:
                return [act.CopyNotes(address)]
            if not (ours.is_settled and theirs.is_settled):
                continue
            if has_read_as_far and theirs.version > ours.version:
                cause = f"A replica has version {theirs.version} of {self._table}."
                return self._copy_from(address, Behind(cause), now_s)
            if theirs.version == ours.version and outranks(theirs.joins or (), ours.joins or ()):
                cause = f"A replica has records of {self._table} that the bus has lost."
                return self._copy_from(address, Behind(cause), now_s)
        return self._rest(self._upkeep.failure)

    def _copy_from(self, address: str, cause: Exception, now_s: float) -> list[Action]:
        if now_s - self._copied_s < RETRY_S:
            return self._rest(cause, is_unfit=True)
        # With no trouble to report, the stream waits for us, and so do writers.
        self._is_copying, self._stream, self._copied_s = True, None, now_s
        self.trouble, self.unfit, self.has_news = None, str(cause), True
        return [act.Copy(address)]

    def _rest(self, error: Exception | None = None, is_unfit: bool = False) -> list[Action]:
        self.trouble, self._is_copying = str(error) if error else None, False
        self.unfit = self.trouble if is_unfit else None
        if not error:
            return self._end_round()
        refused = [*self._answerable, *self._probes] if self._stream is None else []
        if refused:
            self._probes.clear()
        return [act.Acknowledge(refused, self.trouble), *self._end_round()]

    def _end_round(self) -> list[Action]:
        self._is_busy, self._answerable = False, []
        self.rounds += 1
        return self._begin() if self._is_woken else []

    def _twins(self, now_s: float, are_stuck: bool = False) -> list[tuple[str, Standing]]:
        """The shard's other replicas that follow the stream, the most advanced first."""
        found = self._roster.replicas(self._address, self._shard, self._table, now_s)
        found = (pair for pair in found if bool(pair[1].trouble) == are_stuck)
        return sorted(found, key=lambda pair: _progress(pair[1]), reverse=True)


def _progress(standing: Standing) -> tuple[str, int, int]:
    return standing.identity, standing.version, standing.applied


def _has_gone_back(extent: Extent, cursor: Cursor) -> bool:
    if cursor.serial <= extent.base:
        return False
    if cursor.stream not in ("", extent.name) or extent.last < cursor.serial:
        return True
    return extent.last == cursor.serial and cursor.at_ns not in (0, extent.last_ns)
