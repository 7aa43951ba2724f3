"""Power cuts under real servers: every process is killed, and what none had synced is thrown away.

Stores note each file that they sync. nats-server is taken to have synced its files some moments
before the cut, though it does so only every two minutes.
"""

import asyncio
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count, product
from pathlib import Path
from random import Random

import numpy as np

import mutoscope
from chaos import events, forked
from chaos.promise import Promise, Promises
from chaos.stack import frozen, time_until
from chaos.traffic import tally
from mutoscope.sequences import Store, load_events
from mutoscope.sequences.scan.reader import FolderReader
from mutoscope.sequences.table import Table
from mutoscope.stack import nats_server

CUTS, SENDERS, BATCH, LOAD = 24, 4, 50, 1000
LOSSES = ("went back", "was torn", "went back", "was lost")
FORKS = multiprocessing.get_context("forkserver")


class Machine:
    """A bus, a gateway, and stores that each have a folder."""

    def __init__(self, folder: Path, shards: int, replicas: int) -> None:
        self.folder, self.shards, self.rng = folder, shards, Random(shards)
        self.stores = list(product(range(shards), range(replicas)))
        self.port = nats_server.choose_port(0)
        self.url = f"nats://127.0.0.1:{self.port}"
        self.services: dict[object, multiprocessing.Process] = {}
        self.thrown_bytes = 0

    def path(self, store: tuple[int, int]) -> Path:
        return self.folder / "store-{}.{}".format(*store)

    def start_bus(self) -> None:
        (log := self.folder / "nats.log").write_text("")
        self.bus = subprocess.Popen(nats_server.nats_command(self.folder, self.port, ""))
        while "Server is ready" not in log.read_text() and self.bus.poll() is None:
            time.sleep(0.02)
        self._start("gateway", "gateway")

    def start_stores(self, stores: list[tuple[int, int]]) -> None:
        for store in stores:
            flags = ("--store", str(self.path(store)), "--shard", f"{store[0]}/{self.shards}")
            self._start(store, "store", *flags, "--fold", "2000", "--no-flight")

    def kill(self, *names: object) -> None:
        processes = [self.services.pop(name) for name in names if name in self.services]
        for process in processes:
            process.kill()
        for process in processes:
            process.join()

    def stop(self) -> None:
        self.bus.kill()
        self.kill(*self.services)
        self.bus.wait()

    def sync_bus(self) -> None:
        with frozen(self.bus.pid):
            time.sleep(0.05)
            shutil.copytree(self.folder / "jetstream", self.folder / "synced")

    def cut(self, loss: str) -> None:
        self.stop()
        files, synced = self.folder / "jetstream", self.folder / "synced"
        if loss == "was torn":  # each of its files of messages keeps only some of its new bytes
            for path in files.rglob("*.blk"):
                old = synced / path.relative_to(files)
                self._tear(path, old.stat().st_size if old.exists() else 0)
        else:
            shutil.rmtree(files)
            if loss == "went back":
                synced.rename(files)
        shutil.rmtree(synced, ignore_errors=True)
        sizes = dict(np.fromfile(self.folder / "syncs", np.int64).reshape(-1, 2).tolist())
        for path in (path for store in self.stores for path in self.path(store).rglob("*")):
            if path.is_file():
                self._tear(path, sizes.get(path.stat().st_ino, 0))

    def _tear(self, path: Path, synced_bytes: int) -> None:
        """Some file systems keep the new size, and give zeros for what never reached the disk."""
        if (size_bytes := path.stat().st_size) > synced_bytes:
            os.truncate(path, kept := self.rng.randint(synced_bytes, size_bytes - 1))
            os.truncate(path, self.rng.choice([kept, size_bytes]))
            self.thrown_bytes += size_bytes - kept

    def _start(self, name: object, *arguments: str) -> None:
        flags = (*arguments, "--nats-url", self.url, "--http-port", "0")
        self.services[name] = FORKS.Process(
            target=forked.serve_noting_syncs,
            args=(self.folder / "syncs", self.folder / "log", *flags),
        )
        self.services[name].start()

    def held(self, replica: int) -> np.ndarray:
        """The numbers of the events in one replica of each shard, read from their folders."""
        folders = (
            FolderReader(self.path((n, replica)), shard=(n, self.shards))
            for n in range(self.shards)
        )
        return np.sort(np.concatenate([events.numbers_in(Table(each, "t")) for each in folders]))


async def cuts(shards: int, replicas: int) -> Promises:
    with ExitStack() as exits:
        it = Machine(Path(exits.enter_context(tempfile.TemporaryDirectory())), shards, replicas)
        exits.callback(it.stop)
        it.start_bus()
        it.start_stores(it.stores)
        await asyncio.sleep(3)
        first = events.loadable(0, LOAD)
        await asyncio.to_thread(load_events, first, it.url, "t", user="user", time="time")
        firsts, acknowledged, is_over = count(LOAD, BATCH), LOAD, False
        losses, tokens = Counter[str](), dict[str, np.ndarray]()

        async def keep_sending(client: mutoscope.Client) -> None:
            nonlocal acknowledged
            while not is_over:
                await client.send_events("t", events.sendable(next(firsts), BATCH), timeout_s=300)
                acknowledged += BATCH
                await asyncio.sleep(0.02)

        async def flows() -> None:
            before = acknowledged

            async def has_more() -> bool:
                return acknowledged > before + 20 * BATCH

            if await time_until(has_more, 90) > 90:
                raise RuntimeError(f"No event is taken.\n{(it.folder / 'log').read_text()[-3000:]}")

        def look(token: str | None = None) -> tuple[str, np.ndarray]:
            with Store.connect(it.url) as store:
                token = token or store.table("t").token
                return token, events.numbers_in(store.table("t", token=token))

        async with mutoscope.connect(it.url) as client:
            senders = [asyncio.create_task(keep_sending(client)) for _ in range(SENDERS)]
            for number in range(CUTS // 2):
                await flows()
                await asyncio.to_thread(it.sync_bus)
                if replicas > 1 and number % 2:  # it misses what the other then acknowledges
                    it.kill((0, 1))
                await flows()
                if replicas == 1:
                    tokens.update([await asyncio.to_thread(look)])
                await asyncio.to_thread(it.cut, loss := LOSSES[number // 2 % len(LOSSES)])
                losses[loss] += 1
                await asyncio.to_thread(it.start_bus)
                await asyncio.sleep(it.rng.uniform(0, 1.5))  # senders beat the stores
                if replicas > 1 and number % 2:  # and then it acknowledges alone
                    it.start_stores([store for store in it.stores if store != (0, 0)])
                    await flows()
                it.start_stores([store for store in it.stores if store not in it.services])
            await flows()
            is_over = True
            await asyncio.gather(*senders)

        def are_whole() -> list[bool]:
            with suppress(mutoscope.MutoscopeError):
                return [
                    np.array_equal(it.held(n), np.arange(acknowledged)) for n in range(replicas)
                ]
            return [False]

        async def has_all() -> bool:
            return all(await asyncio.to_thread(are_whole))

        await time_until(has_all, 60)
        yield Promise(
            f"With {shards} shard(s) of {replicas}, each replica has every acknowledged event once",
            all(are_whole()),
            f"{acknowledged:,} acknowledged, and {[len(it.held(n)) for n in range(replicas)]} held."
            f" The stores lost {it.thrown_bytes:,} bytes, and the bus {tally(losses.elements())}",
        )
        if tokens:
            same = [
                np.array_equal((await asyncio.to_thread(look, t))[1], seen)
                for t, seen in tokens.items()
            ]
            yield Promise(
                "A token from before a cut gives the same events",
                all(same),
                f"{sum(same)} of {len(same)}",
            )


async def trial() -> Promises:
    """24 power cuts while events arrive, after which senders beat the stores to the bus."""
    FORKS.set_forkserver_preload(["chaos.forked"])
    for shards, replicas in ((1, 1), (2, 2)):
        async for promise in cuts(shards, replicas):
            yield promise
