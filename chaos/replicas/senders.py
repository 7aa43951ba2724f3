"""Those who change the table: gateways with live events, and writers with loads and forgets."""

from contextlib import suppress
from copy import copy

from chaos.replicas.bus import TABLE, Away, call
from chaos.replicas.disk import command_of
from mutoscope.protocol.stream import ReceiptId, Record, Synced, Tombstones
from mutoscope.replication.membership import Concerned, Membership, Quorum
from mutoscope.tools.faults.world import Process, Signal

ANSWER_S, POLL_S, POLLS = 1.0, 0.25, 16


class Sender:
    def __init__(self, process: Process) -> None:
        self.process = process
        self._waiting: dict[int, tuple[Quorum, Signal]] = {}
        process.serve("synced", process.address, self._on_synced)

    async def commit(self, record: Record, of: Concerned, tries: int, probes: bool = False) -> bool:
        """Whether it was acknowledged. Without `probes`, it may beat the stores to a new bus."""
        for _ in range(tries):
            if probes:
                receipt, level = self._expect(of)
                self.process.tell("ready", TABLE, receipt)
                if not await level:
                    continue
            record = copy(record)
            record.receipt, synced = self._expect(of)
            with suppress(Away):
                await call(self.process, "publish", record)
            if await synced:
                return True
        return False

    def _expect(self, of: Concerned) -> tuple[ReceiptId, Signal]:
        number, answer = next(self.process.world.numbers), Signal()
        self._waiting[number] = Quorum(of), answer
        self.process.after(ANSWER_S, answer.set, False)
        return ReceiptId(self.process.address, number), answer

    def _on_synced(self, synced: Synced) -> None:
        for quorum, answer in map(self._waiting.__getitem__, synced.numbers):
            if not synced.trouble:
                quorum.hear(synced.shard, synced.shards)
            if quorum.is_met:
                answer.set(True)


class Writer(Sender):
    """Each call returns whether its change was acknowledged."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._membership = Membership()
        process.serve("status", TABLE, lambda report: self._membership.hear(report, process.now_s))

    async def forget(self, user: int) -> bool:
        return await self.commit(Tombstones(bytes([user])), None, tries=4, probes=True)

    async def load(self, name: int) -> bool:
        try:
            if not (before := await self._versions()):
                return False
            for replicas in self._membership.by_shard(self.process.now_s):
                if not [r for r in replicas if await self._stage(r.address, name)]:
                    return False
            command = command_of(len(before) + 1, name)
            if not await self.commit(command, None, tries=4):
                return False
            return name in await self._versions()
        except Away:
            return False

    async def _stage(self, address: str, name: int) -> bool:
        with suppress(Away):
            await call(self.process, "stage", name, address=address)
            return True
        return False

    async def _versions(self) -> list[int]:
        """Those of the first shard, once all have carried out what the stream holds, and agree."""
        receipt, level = self._expect(None)
        self.process.tell("ready", TABLE, receipt)
        if not await level or not (extent := await call(self.process, "extent")):
            return []
        for _ in range(POLLS):
            shards = [
                [r for r in replicas if not r.tables[TABLE].trouble]
                for replicas in self._membership.by_shard(self.process.now_s)
            ]
            statuses = [r.tables[TABLE] for replicas in shards for r in replicas]
            are_there = all(s.applied >= extent.last and s.has_run_commands for s in statuses)
            if shards and all(shards) and are_there:
                disks = [await call(self.process, "borrow", address=r[0].address) for r in shards]
                return disks[0].versions if len({len(d.versions) for d in disks}) == 1 else []
            await self.process.sleep(POLL_S)
        return []
