"""One table in one store: what to fetch, apply, acknowledge and copy. It does no I/O.

A round goes Inspect, Look, and then Fetch and Append until the replica is level with the stream.
Each Append is one sync for all the records that came meanwhile, and only then are they
acknowledged. So the stores' disks hold the truth, and the stream may lose anything:

- A replica that finds the stream gone back has it made anew, past every serial in use.
- Replicas of a shard that joined the new stream from different places hold different histories.
  The one that ranks lower copies the other, and first commits the events that the copy lacks.
"""

from collections import deque

from msgspec.structs import replace

from mutoscope.errors import Behind, Damaged, MutoscopeError
from mutoscope.protocol.stream import Batch, Entry, Extent, Growth, ReceiptId, ReplicaStatus
from mutoscope.replication import actions as act
from mutoscope.replication.actions import Action, Flush, Purge, RepeatCommand, Stored, Trim
from mutoscope.replication.cursor import Cursor, outranks
from mutoscope.replication.membership import MISSED_S, SILENCE_S, Membership

FETCH_BYTES, FETCH_RECORDS = 4_000_000, 256
RENEWAL_STEP = 1_000_000  # more records than one store is likely to have been ahead of another
MOST_PROBES = 1000
FLUSH_AFTER_S, RETRY_S, PURGE_EVERY_S, SOONEST_TRIM_S = 600.0, 2.0, 0.25, 60.0
MOST_LOG_BYTES = 8 * 10**9


class Diverged(MutoscopeError):
    """This replica and another each have a version that the other lacks."""


class Maintenance:
    """When a replica flushes its log, purges the stream, and publishes commands of its own.

    `failure` is what the last flush raised, until one succeeds.
    """

    def __init__(
        self,
        table: str,
        membership: Membership,
        flush_events: int,
        backlog_bytes: int,
        now_s: float,
    ) -> None:
        self.is_flushing = False
        self.failure: Exception | None = None
        self._table, self._membership = table, membership
        self._flush_events, self._backlog_bytes = flush_events, backlog_bytes
        self._started_s = self._flushed_s = self._trimmed_s = now_s
        self._purged_s = self._repeated_s = now_s

    def flush(self, stored: Stored, now_s: float) -> list[Action]:
        if stored.cursor.serial == stored.flushed:
            self._flushed_s, self.failure = now_s, None
        is_due = (
            stored.last_command > stored.flushed
            or stored.log_events >= self._flush_events
            or stored.log_bytes >= MOST_LOG_BYTES
            or now_s - self._flushed_s > FLUSH_AFTER_S
        )
        if self.failure:
            is_due = now_s - self._flushed_s > RETRY_S
        if self.is_flushing or not is_due:
            return []
        self.is_flushing = True
        return [Flush()]

    def flushed(self, failure: Exception | None, now_s: float) -> None:
        self.is_flushing, self.failure, self._flushed_s = False, failure, now_s

    def purge(self, extent: Extent, now_s: float) -> list[Action]:
        """While the stream has room it waits for silent replicas, to spare them a copy."""
        has_room = extent.size_bytes < self._backlog_bytes / 2
        has_heard_all = now_s - self._started_s > SILENCE_S
        if now_s - self._purged_s < PURGE_EVERY_S or (has_room and not has_heard_all):
            return []
        self._purged_s, within_s = now_s, MISSED_S if has_room else SILENCE_S
        held = self._membership.safe_to_purge(self._table, extent.identity, now_s, within_s)
        before = min(held, extent.last)
        return [Purge(extent, before)] if before > extent.first else []

    def commands(
        self, stored: Stored, ours: ReplicaStatus, shard: int, now_s: float
    ) -> list[Action]:
        """A trim waits until the shards are level, so none is ever two versions behind.

        One that is a version behind, and has read past its command, lost that command with the bus.
        """
        shards = self._membership.followers(self._table, ours.identity, now_s)
        others = [each for n, replicas in enumerate(shards) if n != shard for each in replicas]
        if not ours.has_run_commands:
            return []
        if now_s - self._repeated_s > RETRY_S and any(
            each.has_run_commands
            and each.version == ours.version - 1
            and each.applied >= ours.last_command
            for each in others
        ):
            self._repeated_s = now_s
            return [RepeatCommand()]
        is_level = all(shards) and all(
            e.has_run_commands and e.version == ours.version for e in others
        )
        is_due = stored.needs_trim and now_s - self._trimmed_s > SOONEST_TRIM_S
        if shard == 0 and is_level and is_due:
            self._trimmed_s = now_s
            return [Trim()]
        return []


class Replica:
    """`trouble` is why it is stuck, and `unfit` why it must answer no read.

    `has_news` asks for a report now, as a writer may be waiting.
    """

    def __init__(
        self,
        table: str,
        address: str,
        shard: tuple[int, int],
        membership: Membership,
        maintenance: Maintenance,
    ) -> None:
        self.trouble: str | None = None
        self.unfit: str | None = None
        self.has_news = False
        self.behind = self.rounds = 0
        self._table, self._address, self._shard = table, address, shard
        self._membership, self._maintenance = membership, maintenance
        self._stored: Stored | None = None
        self._stream: tuple[Extent, Cursor] | None = None  # while it follows one
        self._probes: deque[ReceiptId] = deque(maxlen=MOST_PROBES)
        self._answerable: list[ReceiptId] = []
        self._is_busy = self._is_woken = self._is_copying = self._has_missed = False
        self._growth: Growth | None = None
        self._is_look_due = False
        self._flushed = 0
        self._copy: Stored | None = None
        self._copied_s = -RETRY_S
        self._diverged: tuple[str, Diverged] | None = None

    @property
    def status(self) -> ReplicaStatus:
        if (stored := self._stored) is None:
            return ReplicaStatus("", 0, 0, 0, 0, 0, 0, self.trouble)
        serial = stored.cursor.serial
        # The stream must wait for a copy, and for the replica that has a command's files.
        durable = 0 if self._is_copying else stored.unstaged - 1 if stored.unstaged else serial
        return ReplicaStatus(
            identity=stored.cursor.identity,
            version=stored.version,
            applied=max(serial, self._stream[0].base) if self._stream else serial,
            durable=durable,
            flushed=self._flushed,
            last_command=stored.last_command,
            forgotten=stored.forgotten,
            trouble=self.trouble,
            joins=self._stream[1].joins if self._stream else None,
            dropped=stored.dropped,
        )

    @property
    def is_busy(self) -> bool:
        return self._is_busy

    def is_catching_up(self, now_s: float) -> bool:
        ours = self.status
        lacks_a_version = any(
            theirs.identity == ours.identity and theirs.version > ours.version
            for _, theirs in self._peers(now_s)
        )
        return not self.trouble and (bool(self.unfit) or lacks_a_version)

    def wake(self) -> list[Action]:
        """Some time has passed, or a flush has ended."""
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
        growth, self._growth = self._growth, None
        if extent := self._as_told(growth, stored):
            return self._fetch(extent, stored.cursor, now_s)
        self._is_look_due = False
        self._answerable += self._probes
        self._probes.clear()
        is_idle = not (growth or self._answerable or self.behind)
        return [act.Look(self._stream[0] if self._stream and is_idle else None)]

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
            return [act.Truncate()] if can_refill else self._log_is_damaged(now_s)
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
            *self._maintenance.flush(stored, now_s),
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
            self._is_copying, self._maintenance.failure = False, None
        self.has_news = True
        return self._begin()

    def flushed(self, failure: Exception | None, now_s: float) -> list[Action]:
        self._maintenance.flushed(failure, now_s)
        return self.wake()

    def failed(self, error: Exception | None, now_s: float) -> list[Action]:
        """A step raised. None stands for the bus being away, which is no trouble of ours."""
        self._stream = None
        if self._is_copying:
            self._copied_s = now_s
            return self._rest(error or Behind("The bus went away during a copy."), is_unfit=True)
        if error is None:
            return self._end_round()
        ours, peers = self.status, self._peers(now_s)
        if isinstance(error, Damaged | Behind):
            healthy = [
                address
                for address, theirs in peers
                if (theirs.identity, theirs.version) > (ours.identity, ours.version)
                or (theirs.identity == ours.identity and theirs.flushed >= ours.last_command)
            ]
            if healthy:
                return self._copy_from(healthy[0], error, now_s)
        is_outrun = any(_progress(theirs) > _progress(ours) for _, theirs in peers)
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

    def _as_told(self, growth: Growth | None, stored: Stored) -> Extent | None:
        """The stream by a sender's word, which spares a Look. The fetch will show if it is so."""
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
        old, self._stored = self.status, stored
        if not stored or stored.cursor.identity != old.identity:
            self._stream, self._flushed = None, 0
        if (
            stored and not self._maintenance.is_flushing
        ):  # a flush counts once its old files are gone
            self._flushed = stored.flushed
        new = self.status
        self.has_news |= (new.identity, new.flushed) != (old.identity, old.flushed)

    def _renew(self, old: Extent | None, now_s: float) -> list[Action]:
        assert self._stored
        self._stream = None
        if self._stored.damaged_to is not None and old:
            return self._log_is_damaged(now_s)
        reached = max(self._stored.cursor.serial, old.last if old else 0)
        return [act.Renew(old, reached and (reached // RENEWAL_STEP + 2) * RENEWAL_STEP)]

    def _log_is_damaged(self, now_s: float) -> list[Action]:
        cause = f"The log of {self._table} is damaged, and the stream cannot fill it again."
        return self.failed(Damaged(cause), now_s)

    def _close_gap(self, extent: Extent, now_s: float) -> list[Action]:
        self._stream, ours = None, self.status
        error = Behind(
            f"This store has read {self._table} up to record {ours.applied}, and the stream now "
            f"begins at {extent.first}. It needs a replica, or `events restore --replace`."
        )
        # One that is stuck on a command may be waiting for files that only this one has.
        for address, theirs in self._peers(now_s) or self._peers(now_s, are_stuck=True):
            is_final = theirs.has_run_commands or theirs.trouble
            if theirs.identity == ours.identity and is_final and ours.has_run_commands:
                if theirs.version < ours.version:  # then it is they who must copy from us
                    return self._renew(extent, now_s)
                return self._copy_from(address, error, now_s)
        assert self._stored
        return self._maintenance.flush(self._stored, now_s) + (
            self.failed(self._maintenance.failure, now_s)
            if self._maintenance.failure
            else self._rest(error, is_unfit=True)
        )

    def _fetch(self, extent: Extent, cursor: Cursor, now_s: float) -> list[Action]:
        assert self._stored
        position = max(cursor.serial, extent.base)
        self.behind = extent.last - position
        if not self.behind:
            return self._level(extent, now_s)
        if self._stored.log_bytes >= MOST_LOG_BYTES:
            error = MutoscopeError(f"The log of {self._table} is full, until a compaction ends.")
            return self._maintenance.flush(self._stored, now_s) + self.failed(error, now_s)
        held = extent.last - extent.first + 1
        count = min(FETCH_BYTES * held // max(extent.size_bytes, 1) + 1, FETCH_RECORDS)
        # Our last record comes again, to show that the stream still has it.
        first, last = max(position, extent.first), min(position + count, extent.last)
        return [act.Fetch(extent, first, last, cursor)]

    def _level(self, extent: Extent, now_s: float) -> list[Action]:
        assert self._stored
        answers, self._answerable = self._answerable, []
        ours, maintenance = self.status, self._maintenance
        aside = [
            act.Acknowledge(answers),
            *maintenance.flush(self._stored, now_s),
            *maintenance.purge(extent, now_s),
            *maintenance.commands(self._stored, ours, self._shard[0], now_s),
        ]
        if isinstance(maintenance.failure, Damaged):
            stream = self._stream
            steps = self.failed(maintenance.failure, now_s)
            self._stream = None if self._is_copying else stream
            return aside + steps
        return aside + self._compare(ours, now_s)

    def _compare(self, ours: ReplicaStatus, now_s: float) -> list[Action]:
        """A peer may have what the stream has lost, or what was done in its own folder."""
        for address, theirs in self._peers(now_s):
            if theirs.identity != ours.identity:
                continue
            has_read_as_far = theirs.applied <= ours.applied
            if has_read_as_far and theirs.forgotten > ours.forgotten:
                return [act.CopyTombstones(address)]
            if not (ours.has_run_commands and theirs.has_run_commands):
                continue
            if has_read_as_far and theirs.version > ours.version:
                cause = f"A replica has version {theirs.version} of {self._table}."
                return self._copy_from(address, Behind(cause), now_s)
            if theirs.version == ours.version and outranks(theirs.joins or (), ours.joins or ()):
                cause = f"A replica has records of {self._table} that the bus has lost."
                return self._copy_from(address, Behind(cause), now_s)
        return self._rest(self._maintenance.failure)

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

    def _peers(self, now_s: float, are_stuck: bool = False) -> list[tuple[str, ReplicaStatus]]:
        """The shard's other replicas that follow the stream, the most advanced first."""
        found = self._membership.replicas(self._address, self._shard, self._table, now_s)
        found = (pair for pair in found if bool(pair[1].trouble) == are_stuck)
        return sorted(found, key=lambda pair: _progress(pair[1]), reverse=True)


def _progress(status: ReplicaStatus) -> tuple[str, int, int]:
    return status.identity, status.version, status.applied


def _has_gone_back(extent: Extent, cursor: Cursor) -> bool:
    if cursor.serial <= extent.base:
        return False
    if cursor.stream not in ("", extent.name) or extent.last < cursor.serial:
        return True
    return extent.last == cursor.serial and cursor.at_ns not in (0, extent.last_ns)
