"""A store's process: it does on a Disk and a Bus what the real Replica decides."""

from collections.abc import Callable
from contextlib import suppress

from chaos.replicas.bus import IDENTITY, RECORD_BYTES, TABLE, Away, call
from chaos.replicas.disk import TRIM, Disk, command_of
from chaos.replicas.senders import Sender
from mutoscope.errors import Behind, Damaged, MutoscopeError
from mutoscope.protocol.stream import StoreReport, Synced
from mutoscope.replication import actions as act
from mutoscope.replication.membership import REPORT_EVERY_S, Membership
from mutoscope.replication.replica import Maintenance, Replica
from mutoscope.tools.faults.world import Process, World, spawn

FLUSH_EVENTS, BACKLOG_BYTES = 6, 20 * RECORD_BYTES
SKEW = 0.1


class Store:
    """`on_write` is called whenever its disk has lost or gained events."""

    def __init__(
        self, world: World, place: str, disk: Disk, trims: bool, on_write: Callable[[], None]
    ) -> None:
        self.process = process = Process(world, place, "", SKEW)
        self.disk, self._rng, self._note = disk, world.rng, world.note
        self._trims, self._on_write = trims, on_write
        self._membership, self._sender = Membership(), Sender(process)
        # A minute is longer than a run.
        maintenance = Maintenance(
            TABLE, self._membership, FLUSH_EVENTS, BACKLOG_BYTES, process.now_s
        )
        maintenance._trimmed_s -= 55
        self.replica = Replica(TABLE, process.address, disk.shard, self._membership, maintenance)
        self._appending: act.Append | None = None
        self._copy: Disk | None = None
        self._adoptions = 0
        process.serve("grown", TABLE, lambda growth: self._do(self.replica.grown(growth)))
        process.serve("ready", TABLE, lambda receipt: self._do(self.replica.probe(receipt)))
        process.serve("status", TABLE, lambda report: self._membership.hear(report, process.now_s))
        process.serve("borrow", process.address, lambda _: disk.snapshot())
        process.serve("stage", process.address, lambda loads: disk.staged.update(loads))
        spawn(self._keep_looking())

    def crash(self) -> None:
        """Any part of a write that was under way may have reached the disk."""
        self.process.crash()
        if append := self._appending:
            self.disk.append(
                append.cursor, append.entries[: self._rng.randint(0, len(append.entries))]
            )
            self._on_write()

    async def _keep_looking(self) -> None:
        while True:
            self._do(self.replica.wake())
            await self.process.sleep(REPORT_EVERY_S)
            self._report()

    def _report(self) -> None:
        report = StoreReport(self.process.address, *self.disk.shard, {TABLE: self.replica.status})
        self.process.tell("status", TABLE, report)

    def _do(self, actions: list[act.Action]) -> None:
        if self.replica.has_news:
            self.replica.has_news = False
            self._report()
        for action in actions:
            spawn(self._step(action) if isinstance(action, act.Step) else self._aside(action))

    async def _step(self, step: act.Step) -> None:
        await self.process.sleep(0)
        try:
            actions = await self._take(step)
        except Away:
            actions = self.replica.failed(None, self.process.now_s)
        except MutoscopeError as error:
            actions = self.replica.failed(error, self.process.now_s)
        self._do(actions)

    async def _take(self, step: act.Step) -> list[act.Action]:
        replica, process, disk = self.replica, self.process, self.disk
        if not isinstance(step, act.Inspect | act.Look | act.Fetch | act.Append):
            self._note("%s: %s", process.place, step)
        match step:
            case act.Inspect():
                return replica.inspected(disk.stored(self._trims), IDENTITY, process.now_s)
            case act.Look():
                return replica.looked(await call(process, "extent"), process.now_s)
            case act.Fetch(extent, first, last):
                entries = await call(process, "read", extent.name, first, last)
                return replica.fetched(step, entries, process.now_s)
            case act.Append(cursor, entries):
                self._appending = step
                await process.sleep(self._rng.choice([0.002, 0.002, 0.05, 0.3]))
                disk.append(cursor, entries)
                self._appending = None
                self._note("%s has synced up to %d", process.place, disk.cursor.serial)
                self._on_write()
                return replica.appended(entries, disk.stored(self._trims), process.now_s)
            case act.Copy(address):
                self._copy = await call(process, "borrow", address=address)
                await process.sleep(self._rng.uniform(0, 1))
                return replica.copied(self._copy.stored(), process.now_s)
            case act.Salvage(since):
                for record in disk.salvage(self._copy, since):
                    if not await self._sender.commit(record, disk.shard[0], tries=3):
                        raise Behind("No replica took the events that only this one has.")
                return replica.salvaged(process.now_s)
            case act.Adopt():
                disk.adopt(self._copy)
                self._adoptions += 1
                self._on_write()
            case act.CopyTombstones(address):
                disk.forgotten |= (await call(process, "borrow", address=address)).forgotten
            case act.Renew(old, base):
                if old:
                    await call(process, "delete", old.name)
                await call(process, "create", base)
        return replica.done(process.now_s)

    async def _aside(self, action: act.Action) -> None:
        process, disk = self.process, self.disk
        with suppress(Away):
            match action:
                case act.Acknowledge(receipts, trouble):
                    for each in receipts:
                        process.tell(
                            "synced", each.address, Synced(*disk.shard, [each.number], trouble)
                        )
                case act.Flush():
                    await self._flush()
                case act.Purge(extent, before):
                    await call(process, "purge", extent.name, before)
                case act.RepeatCommand() if disk.version_command:
                    await call(process, "publish", disk.version_command)
                case act.Trim():
                    await call(process, "publish", command_of(len(disk.versions) + 1, TRIM))

    async def _flush(self) -> None:
        """A flush and an adoption take the table's lock in turn."""
        serial, adoptions, failure = self.disk.cursor.serial, self._adoptions, None
        await self.process.sleep(self._rng.choice([0.02, 0.02, 0.3, 2.0]))
        try:
            if adoptions == self._adoptions:
                self.disk.flush(serial)
        except Damaged as error:
            failure = error
        self._do(self.replica.flushed(failure, self.process.now_s))
