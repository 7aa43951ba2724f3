"""Live events: how fast they go in, what they cost bulk scans, and what a serving read takes."""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, cycle
from pathlib import Path
from statistics import median

import msgspec
import nats
import numpy as np
import pyarrow.parquet as pq
import uvloop

import mutoscope
from benchmarks.report import running_stack, spread
from benchmarks.sequences import data
from benchmarks.sequences.traffic import BATCH, ECHO, batches
from mutoscope.cli.output import print_table
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, Table, load_events

ROUNDS, IN_FLIGHT = 7, 4
INGEST_BATCHES, BUSY_PER_S, SCAN_S, READS = 200, 10_000, 2.0, 1000


async def ingest(url: str, table: Table, users: np.ndarray, sending: Callable) -> None:
    prepared, marks = batches(users, INGEST_BATCHES), count(1)
    bodies = [msgspec.json.encode({"events": events}) for events in prepared]
    async with mutoscope.connect(url) as client, await nats.connect(url) as bus:
        jetstream = bus.jetstream()
        await jetstream.add_stream(name="bare", subjects=["bench.bare"])

        async def until_visible() -> None:
            await client.send_events(table.name, [{"user": (mark := next(marks)), "time": 0}])
            while not table.scan([mark], last=1).offsets[-1]:
                await asyncio.sleep(0.001)

        async def timed(send: Callable, items: list, then: Callable | None) -> float:
            async def keep_sending() -> None:
                for item in left:
                    await send(item)

            left, start_s = iter(items), time.perf_counter()
            await asyncio.gather(*(keep_sending() for _ in range(IN_FLIGHT)))
            await (then() if then else jetstream.purge_stream("bare"))
            return len(items) * BATCH / (time.perf_counter() - start_s)

        ours, bare, waits_ms = [], [], []
        for _ in range(ROUNDS):
            ours.append(
                await timed(lambda b: client.send_events(table.name, b), prepared, until_visible)
            )
            bare.append(await timed(lambda b: jetstream.publish("bench.bare", b), bodies, None))
        with sending():
            for _ in range(200):
                start_s = time.perf_counter()
                await until_visible()
                waits_ms.append(1000 * (time.perf_counter() - start_s))
                await asyncio.sleep(0.023)
    print(f"\nEvents a second, from the client until a scan sees them: {spread(ours, ',.0f')}")
    print(f"The same JSON into a bare stream, unchecked and unread: {spread(bare, ',.0f')}")
    print(f"From sending to seeing, while {BUSY_PER_S:,} a second arrive, in ms:", end=" ")
    print(f"{spread(waits_ms, '.1f')}, and at most {max(waits_ms):.0f}")


def bulk(store: Store, folder: Path, sending: Callable) -> None:
    rows = cycle(data.row_batches(pq.read_table(folder / "rows.parquet")))
    wanted = {"columns": data.READ, "last": 2000}
    dataset = JoinedDataset(store.table("t"), folder / "rows.parquet", **wanted)
    table = store.table("t")
    ways: dict[str, Callable[[], Iterator[object]]] = {
        "a dataset, as of its start": lambda: (batch for _ in count() for batch in dataset),
        "scans of the latest events": lambda: (table.scan(users, **wanted) for users, _ in rows),
    }

    def speed(way: Callable[[], Iterator[object]]) -> float:
        start_s = time.perf_counter()
        for done, _ in enumerate(way(), 1):
            if (took_s := time.perf_counter() - start_s) > SCAN_S:
                return done * data.BATCH / took_s
        raise AssertionError

    quiet, busy = ({name: [] for name in ways} for _ in range(2))
    for way in ways.values():
        speed(way)
    for _ in range(ROUNDS):
        for name, way in ways.items():
            quiet[name].append(speed(way))
        with sending():
            for name, way in ways.items():
                busy[name].append(speed(way))
    print("\nBulk scans of the last 2,000 through the store, in rows a second")
    print_table(
        ["", "quiet", f"{BUSY_PER_S:,} events a second", "share"],
        [
            [
                name,
                spread(quiet[name], ",.0f"),
                spread(busy[name], ",.0f"),
                spread([b / q for b, q in zip(busy[name], quiet[name], strict=True)], ".0%"),
            ]
            for name in ways
        ],
    )


async def serving(url: str, store: Store, users: np.ndarray) -> None:
    table, some = store.table("t"), np.random.default_rng(3).choice(users, READS).tolist()
    wanted, traffic = (
        {"columns": data.READ, "last": 200},
        store._source._connection().link.nats.stats,
    )

    def ours(user: int) -> float:
        start_s = time.perf_counter()
        table.scan([user], **wanted)["item"]
        return time.perf_counter() - start_s

    before = dict(traffic)
    list(map(ours, some))
    asked, answered = ((traffic[k] - before[k]) // READS for k in ("out_bytes", "in_bytes"))
    async with await nats.connect(url) as bus:

        async def bare() -> float:
            start_s = time.perf_counter()
            await bus.request(ECHO, bytes(asked))
            return time.perf_counter() - start_s

        with helper("echo", url, str(answered)):
            rounds = [
                (median(map(ours, some)), median([await bare() for _ in some]))
                for _ in range(ROUNDS)
            ]
    reads_us, trips_us = ([1e6 * each[side] for each in rounds] for side in (0, 1))
    print(f"\nOne user's last 200 events: {spread(reads_us, '.0f')} us")
    print(f"It sends {asked} bytes, and gets {answered:,}.")
    print(f"A bare NATS round trip of that size: {spread(trips_us, '.0f')} us")
    print(f"The read takes {spread([a / b for a, b in rounds], '.2f')} times as long.")


@contextmanager
def helper(*arguments: str) -> Iterator[None]:
    command = [sys.executable, "-m", "benchmarks.sequences.traffic", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
            if process.poll() is not None:
                sys.exit("The benchmark's other process failed.")
        finally:
            process.kill()


def measure(
    folder: Path, parts: tuple[str, ...] = ("serving", "ingest", "bulk", "serving")
) -> None:
    """The serving read comes twice: the second finds several segments, and a log."""
    users = data.load(folder, "users")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        load_events(folder / "events.parquet", home / "store", "t", user="user", time="time")
        url = stack.enter_context(
            running_stack(home, "--workers", "0", "--no-ledger")
        ).admin_nats_url
        store = stack.enter_context(Store.connect(url))
        sending = partial(helper, "send", url, str(folder), str(BUSY_PER_S))
        for part in parts:
            if part == "ingest":
                uvloop.run(ingest(url, store.table("t"), users, sending))
            elif part == "bulk":
                bulk(store, folder, sending)
            else:
                uvloop.run(serving(url, store, users))
