"""Kills at random points of everything that writes to a table."""

import asyncio
import multiprocessing
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from random import Random

import numpy as np

import mutoscope
from chaos import events, forked
from chaos.promise import Promise, Promises
from chaos.stack import time_until
from chaos.traffic import tally
from mutoscope.live.jetstream import LOCK_S
from mutoscope.sequences import Store, load_events, restore
from mutoscope.stack import nats_server

KILLS, BATCH, LIVE = 1000, 50, 10**9
DEEDS = ("load", "compact", "forget", "backup")
FORKS = multiprocessing.get_context("forkserver")


class Trial:
    def __init__(self, folder: Path) -> None:
        self.folder, self.store = folder, folder / "store"
        self.port, self.rng, self.firsts = (
            nats_server.choose_port(0),
            Random(0),
            count(0, forked.LOAD),
        )
        self.url = f"nats://127.0.0.1:{self.port}"
        self.running: dict[str, subprocess.Popen | multiprocessing.Process] = {}
        self.kills: Counter[str] = Counter()
        self.took_s = dict.fromkeys(DEEDS, 1.0)
        self.loads: dict[int, bool] = {}  # by first number: whether it was acknowledged
        self.forgets: dict[int, bool] = {}
        self.sent, self.backups, self.on_bus_s = 0, Counter[str](), 0.0

    def start(self, service: str) -> None:
        if service == "nats":
            command = nats_server.nats_command(self.folder, self.port, "")
            self.running[service] = subprocess.Popen(command)
            return
        flags = [
            "--nats-url",
            self.url,
            "--http-port",
            "0",
            "--store",
            str(self.store),
            "--no-flight",
        ]
        arguments = (self.folder / "log", service, *flags, "--fold", "300")
        self.running[service] = FORKS.Process(target=forked.serve, args=arguments)
        self.running[service].start()

    def kill(self, service: str) -> None:
        (process := self.running.pop(service)).kill()
        process.wait() if isinstance(process, subprocess.Popen) else process.join()

    def revive(self) -> None:
        """A service that starts while the bus is away ends at once."""
        for service in ("store", "gateway"):
            if self.running[service].exitcode is not None:
                self.start(service)

    def harm(self) -> None:
        self.revive()
        if self.rng.random() < 0.2:
            time.sleep(self.rng.uniform(0.3, 1.2))
            self.kill(service := self.rng.choices(["store", "gateway", "nats"], [6, 1, 1])[0])
            self.start(service)
            self.kills[service] += 1
            return
        deed = min(self.rng.sample(DEEDS, 2), key=self.kills.__getitem__)
        users, saved = self.rng.randrange(events.USERS), self.folder / f"backup-{time.time_ns()}"
        argument = {"load": next(self.firsts), "forget": users, "backup": str(saved)}.get(deed, 0)
        # A writer that is killed on the bus keeps its turn a while.
        if on_bus := time.monotonic() - self.on_bus_s > LOCK_S + 1:
            self.on_bus_s = time.monotonic()
        ours, theirs = FORKS.Pipe()
        arguments = (theirs, self.url if on_bus else str(self.store), deed, argument)
        (writer := FORKS.Process(target=forked.change, args=arguments)).start()
        ours.recv_bytes()
        began_s = time.monotonic()
        writer.join(self.rng.uniform(0, 1.2 * self.took_s[deed] + 0.5 * on_bus))
        writer.kill()
        writer.join()
        if (is_done := writer.exitcode == 0) and not on_bus:
            self.took_s[deed] = time.monotonic() - began_s
        self.kills[deed] += (writer.exitcode or 0) < 0
        if deed == "load":
            self.loads[argument] = is_done
        elif deed == "forget":
            self.forgets[users] = is_done or self.forgets.get(users, False)
        elif deed == "backup":
            self.backups[self.restored(saved, is_done)] += 1

    def restored(self, saved: Path, is_done: bool) -> str:
        with tempfile.TemporaryDirectory() as elsewhere:
            try:
                restore(elsewhere, "t", saved)
            except mutoscope.MutoscopeError as error:
                return (
                    "refused" if "no finished backup" in str(error) and not is_done else str(error)
                )
            return next(self.faults(Path(elsewhere), sent=0), "restored")

    def faults(self, store: Path, sent: int) -> Iterator[str]:
        numbers = events.numbers_in(Store.open(store).table("t"))
        gone = set(range(events.USERS)) - set((numbers % events.USERS).tolist())
        if len(np.unique(numbers)) < len(numbers):
            yield "an event is there twice"
        if (
            not {user for user, is_done in self.forgets.items() if is_done}
            <= gone
            <= set(self.forgets)
        ):
            yield "the wrong users are forgotten"
        spans = {(first, first + forked.LOAD): is_done for first, is_done in self.loads.items()}
        for (start, end), is_done in (spans | {(LIVE, LIVE + sent): True}).items():
            wanted = np.arange(start, end)[
                ~np.isin(np.arange(start, end) % events.USERS, list(gone))
            ]
            found = np.diff(numbers.searchsorted([start, end]))[0]
            if found != len(wanted) and (found or is_done):
                yield f"{found} of the {len(wanted)} events from {start} are there"


async def trial() -> Promises:
    """1,000 kills, of loads, compactions, forgets, backups, and the services behind live events."""
    FORKS.set_forkserver_preload(["chaos.forked"])
    with ExitStack() as exits:
        it, faults = Trial(Path(exits.enter_context(tempfile.TemporaryDirectory()))), list[str]()
        exits.callback(lambda: [it.kill(service) for service in list(it.running)])
        load_events(
            events.loadable(next(it.firsts), forked.LOAD), it.store, "t", user="user", time="time"
        )
        it.loads[0] = True
        for service in ("nats", "store", "gateway"):
            it.start(service)
        await asyncio.sleep(2)

        def harm_and_check() -> None:
            while it.kills.total() < KILLS:
                it.harm()
                faults.extend(it.faults(it.store, sent=0))

        async def has_all() -> bool:
            it.revive()
            return not list(it.faults(it.store, it.sent))

        async with mutoscope.connect(it.url) as client:
            harming = asyncio.create_task(asyncio.to_thread(harm_and_check))
            while not harming.done():
                await client.send_events("t", events.sendable(LIVE + it.sent, BATCH), timeout_s=120)
                it.sent += BATCH
                await asyncio.sleep(0.05)
            await harming
        await time_until(has_all, 20)
        faults.extend(it.faults(it.store, it.sent))
        yield Promise(
            "The store opens after each kill, and holds every acknowledged event exactly once",
            not faults,
            f"killed: {tally(it.kills.elements())}. Acknowledged: {sum(it.loads.values())} loads "
            f"and {it.sent:,} live events. Faults: {tally(faults) or 'none'}",
        )
        yield Promise(
            "A backup restores whole, or else was killed and is refused",
            it.backups.keys() == {"refused", "restored"},
            tally(it.backups.elements()),
        )
