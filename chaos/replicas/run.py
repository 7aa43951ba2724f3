"""One seed's fleet, senders and faults, checked against a list of what was acknowledged.

`python -m chaos.replicas.run SEED` tells that run, event by event.
"""

import sys
from collections import Counter
from random import Random

from chaos.replicas.bus import BUS, UNSYNCED_S, Bus
from chaos.replicas.disk import Disk, Event, batch_of
from chaos.replicas.senders import Sender, Writer
from chaos.replicas.store import FLUSH_EVENTS, Store
from mutoscope.replication.membership import shard_of
from mutoscope.tools.faults.world import Cut, Noise, Process, World, spawn

CALM_S, LAST_S, END_S = 14.0, 30.0, 36.0
USERS, GATEWAY, WRITER = 12, "gateway", "writer"
FAULTS = {"crash": 4, "freeze": 1, "partition": 3, "noise": 1, "power cut": 4, "lost bus": 1}


class Broken(Exception):
    """A promise, and how it was broken."""


class Run:
    def __init__(self, seed: int) -> None:
        self.rng = rng = Random(seed)
        self.world = world = World(rng, CALM_S)
        self.shards, replicas = rng.choice([1, 1, 2, 3]), rng.choice([1, 2, 2, 3])
        self.bus, self._trims = Bus(world), rng.random() < 0.3
        self.disks = {
            f"store-{shard}.{replica}": Disk((shard, self.shards))
            for shard in range(self.shards)
            for replica in range(replicas)
        }
        self.stores: dict[str, Store] = {}
        self.tally: Counter[str] = Counter()
        # The oracle: what senders were told is kept, and all that they ever sent.
        self.events: list[Event] = []
        self.loads: list[int] = []
        self.forgotten: list[int] = []
        self.sent: set[Event] = set()
        self.asked_to_forget: set[int] = set()
        self._gateway = Sender(Process(world, GATEWAY, "", 0))
        self._writer = Writer(Process(world, WRITER, "", 0))

    def play(self) -> None:
        rng, world = self.rng, self.world
        for place in self.disks:
            world.at(rng.uniform(0, 0.5), self._start, place)
        for _ in range(rng.choice([5, 20, 40])):
            world.at(rng.uniform(0, CALM_S), lambda _: spawn(self._send()), None)
        for _ in range(rng.randint(0, 2)):
            world.at(rng.uniform(0, CALM_S), lambda u: spawn(self._forget(u)), rng.randrange(USERS))
        spawn(self._keep_loading(rng.randint(0, 3)))
        for kind in rng.choices(list(FAULTS), list(FAULTS.values()), k=rng.randint(1, 7)):
            world.at(rng.uniform(1, CALM_S - 1), self._harm, kind)
        world.run(LAST_S)
        before = len(self.events)
        spawn(self._send(list(range(USERS))))
        world.run(END_S)
        self._check_end(has_taken_more=len(self.events) > before)

    async def _send(self, users: list[int] | None = None) -> None:
        rng = self.rng
        users = users or rng.sample(range(USERS), rng.randint(1, 3))
        events = [(user, f"e{next(self.world.numbers)}") for user in users]
        self.sent.update(events)
        if await self._gateway.commit(
            batch_of(events), users, rng.randint(1, 8), rng.random() < 0.5
        ):
            self.world.note("acknowledged: %s", events)
            self.events += events
            self._check_disks()

    async def _forget(self, user: int) -> None:
        self.asked_to_forget.add(user)
        if await self._writer.forget(user):
            self.forgotten.append(user)

    async def _keep_loading(self, count: int) -> None:
        for name in range(1, count + 1):
            await self._writer.process.sleep(self.rng.uniform(0.5, CALM_S / count))
            if self.world.now_s < CALM_S and await self._writer.load(name):
                self.world.note("acknowledged: load %d", name)
                self.loads.append(name)

    def _start(self, place: str) -> None:
        if place not in self.stores:
            self.world.note("%s starts", place)
            disk = self.disks[place]
            self.stores[place] = Store(self.world, place, disk, self._trims, self._check_disks)

    def _crash(self, place: str, until_s: float) -> None:
        if store := self.stores.pop(place, None):
            store.crash()
            self.world.at(until_s, self._start, place)

    def _harm(self, kind: str) -> None:
        rng, world, place = self.rng, self.world, self.rng.choice(list(self.disks))
        until_s = min(world.now_s + rng.choice([0.05, 1, 4, 10]) * rng.random(), CALM_S)
        everyone = frozenset([*self.disks, BUS, GATEWAY, WRITER])
        self.tally[kind] += 1
        world.note("FAULT: %s (%s), until %.2f", kind, place, until_s)
        if kind == "crash":
            self._crash(place, until_s)
        elif kind == "freeze" and place in self.stores:
            self.stores[place].process.freeze(until_s)
        elif kind == "partition":
            ways = [(frozenset([place]), everyone), (everyone, frozenset([place]))]
            for starts, ends in rng.sample(ways, rng.randint(1, 2)):
                self._for_a_while(
                    world.cuts, Cut(starts, ends, until_s, rng.random() < 0.5), until_s
                )
        elif kind == "noise":
            self._for_a_while(world.noises, Noise(0.2, 0.3, 1.0, 0.1), until_s)
        elif kind in ("power cut", "lost bus"):
            back_s = min(world.now_s + rng.uniform(0.01, 1.5), CALM_S)
            self._for_a_while(
                world.cuts, Cut(everyone, everyone, back_s, rng.random() < 0.5), back_s
            )
            if kind == "lost bus":
                self.bus.lose_all()
            else:
                self.bus.go_back(rng.uniform(0, 0.95 * UNSYNCED_S))
            share = rng.choice([0, 0.5, 1])  # of the stores, which are on the same supply
            for each in (each for each in self.disks if rng.random() < share):
                self._crash(each, min(back_s + rng.choice([0.5, 6]) * rng.random(), CALM_S))

    def _for_a_while(self, faults: list, fault: object, until_s: float) -> None:
        faults.append(fault)
        self.world.at(until_s, faults.remove, fault)

    def _check_disks(self) -> None:
        held = set()
        for place, disk in self.disks.items():
            own = [event for _, event in disk.events]
            if len(set(own)) < len(own):
                raise Broken("No event is stored twice", place)
            held.update(own)
        if lost := [e for e in self.events if e not in held and e[0] not in self.asked_to_forget]:
            raise Broken("An acknowledged event is always on some disk", lost)

    def _check_end(self, has_taken_more: bool) -> None:
        troubles = {place: store.replica.trouble for place, store in self.stores.items()}
        diverged = {place for place, text in troubles.items() if "others lack" in (text or "")}
        healthy = [disk for place, disk in self.disks.items() if place not in diverged]
        self.tally["diverged"] = bool(diverged)
        if stuck := {
            place: text for place, text in troubles.items() if text and place not in diverged
        }:
            raise Broken("The stores mend themselves", stuck)
        if not has_taken_more:
            raise Broken("The stores mend themselves", "they take no events")
        for shard in range(self.shards):
            self._check_shard(shard, [disk for disk in healthy if disk.shard[0] == shard])
        self._check_versions(healthy, diverged)
        if not self.bus.has_lost and (self.bus.renewals or diverged):
            raise Broken("A stream that lost nothing is kept", self.bus.renewals)
        extent = self.bus.extent()
        if extent.first < extent.last or any(
            d.stored().log_events >= FLUSH_EVENTS for d in healthy
        ):
            raise Broken("Logs are flushed, and the stream is purged", extent)

    def _check_shard(self, shard: int, disks: list[Disk]) -> None:
        wanted = [event for event in self.events if shard_of(event[0], self.shards) == shard]
        for disk in disks:
            seen = set(disk.visible)
            if not set(self.forgotten) <= disk.forgotten <= self.asked_to_forget:
                raise Broken("Exactly the forgotten users are hidden", disk.forgotten)
            if lost := [e for e in wanted if e not in seen and e[0] not in disk.forgotten]:
                raise Broken("Every replica ends with every acknowledged event", lost)
            if not seen <= self.sent or disk.visible != disks[0].visible:
                raise Broken("Replicas end with one history", [d.visible for d in disks])

    def _check_versions(self, healthy: list[Disk], diverged: set[str]) -> None:
        """Two loads may each be made on replicas that know nothing of the other. That is told."""
        histories = {tuple(disk.versions) for disk in healthy}
        kept = {load for place in diverged for load in self.disks[place].versions}
        if len(histories) > 1 and not diverged:
            raise Broken("All shards end with the same versions", histories)
        if lost := [n for n in self.loads if n not in kept and any(n not in h for h in histories)]:
            raise Broken("An acknowledged load is kept", lost)


def play(seed: int) -> tuple[str | None, Counter[str]]:
    """The promise that the seed breaks, if any, and what happened in it."""
    run, broken = Run(seed), None
    try:
        run.play()
    except Broken as error:
        broken = error.args[0]
    steps = [values[1] for _, text, values in run.world.story if text == "%s: %s"]
    return broken, run.tally + Counter(
        {"events": len(run.events), "loads": len(run.loads), "forgets": len(run.forgotten)}
        | {"renewals": run.bus.renewals, "copies": sum("Adopt" in repr(step) for step in steps)}
    )


if __name__ == "__main__":
    told = Run(int(sys.argv[1]))
    try:
        told.play()
    finally:
        for at_s, text, values in told.world.story:
            print(f"{at_s:7.3f}  {text % values}")
