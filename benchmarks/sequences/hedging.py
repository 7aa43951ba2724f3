"""How long a read stalls behind a frozen replica, and what hedging costs when none is frozen."""

import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil

import mutoscope
from benchmarks.report import running_stack, spread
from benchmarks.sequences import data
from mutoscope.cli.output import print_table
from mutoscope.protocol.sequences import Join, Scan, shard_name
from mutoscope.protocol.status import ServiceStatus
from mutoscope.sequences import Store, Table
from mutoscope.sequences.remote.connection import HEDGE_S
from mutoscope.stack.stores import store_folder

FREEZES, ROUNDS, READS, READERS = 5, 11, 30, 16
LARGE, UNDER_WAY_BYTES = 2048, 2_000_000  # users, and what has come when the replica freezes
SHARD = shard_name(0, 1)
Freeze = Callable[[ServiceStatus], AbstractContextManager[object]]


def scan_of(table: Table, users: np.ndarray, last: int = 2000) -> Scan:
    """As `Table.scan` would send it. Its answer is not decoded, as no replica delays that."""
    scan = table._request(last, data.READ, None)
    scan.users = users.tobytes()
    scan.after, scan.before = (np.full(len(users), end).tobytes() for end in (0, 2**62))
    return scan


def timed(read: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start_s = clock()
    read()
    return clock() - start_s


@contextmanager
def frozen(replica: ServiceStatus) -> Iterator[None]:
    os.kill(replica.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(replica.pid, signal.SIGCONT)
        time.sleep(0.2)  # for it to answer what it was sent


def scans_answered(replicas: list[ServiceStatus]) -> int:
    time.sleep(1)  # for them to end their calls, and record them
    opener = build_opener(ProxyHandler({}))
    pages = "".join(opener.open(f"{each.http_url}/metrics").read().decode() for each in replicas)
    counts = re.findall(r'^mutoscope_read_duration_seconds_count.*"scan".* (\S+)$', pages, re.M)
    return round(sum(map(float, counts)))


def cold(store: Store, users: np.ndarray, replicas: list[ServiceStatus]) -> None:
    """Many readers at once, of large scans and of single users, on files that are not in memory."""
    table, rng = store.table("once"), np.random.default_rng(0)
    sizes = [LARGE, *[1] * 15] * 2 * READERS
    scans = [scan_of(table, rng.choice(users, size)) for size in sizes]
    with ThreadPoolExecutor(READERS) as pool:
        took_s = list(pool.map(lambda scan: timed(partial(store._source.answer, scan)), scans))
    slow = sum(each > HEDGE_S for each in took_s)
    print(
        f"\nOf {len(scans)} cold reads, {READERS} at a time, {slow} took over {HEDGE_S} s", end=""
    )
    print(f" (at most {max(took_s):.1f} s). The stores answered {scans_answered(replicas)}.")


def cost(store: Store, users: np.ndarray) -> None:
    connection, scan = store._source._connection(), scan_of(store.table("once"), users[:256])
    hedged = partial(connection.call, SHARD, scan)
    plain = partial(connection._call, scan, connection.find(SHARD), lambda: True)
    print("With nothing frozen, a batch over Flight takes, against one with no hedging:")
    for name, clock in (
        ("by the clock", time.perf_counter),
        ("of the reader's CPU", time.process_time),
    ):
        ours_ms, ratios = [], []
        for _ in range(ROUNDS):
            pairs = [(timed(hedged, clock), timed(plain, clock)) for _ in range(READS)]
            ours_s, plain_s = map(median, zip(*pairs, strict=True))
            ours_ms.append(1000 * ours_s)
            ratios.append(ours_s / plain_s)
        print(f"  {spread(ours_ms, '.2f')} ms {name}, or {spread(ratios, '.2f')} times as much")


def stalls(url: str, store: Store, users: np.ndarray, replicas: list[ServiceStatus]) -> None:
    table, answer = store.table("once"), store._source.answer
    one, batch = scan_of(table, users[:1], 200), scan_of(table, users[:256])
    large, turns = scan_of(table, np.resize(users, LARGE)), cycle(replicas)

    def in_use(reader: Store) -> ServiceStatus:
        address = reader._source._connection().find(SHARD).endpoint.address
        return next(each for each in replicas if each.id == address)

    def held(reader: Store, scan: Scan, freeze: Freeze) -> float:
        reader._source.answer(scan)
        with freeze(in_use(reader)):
            return timed(partial(reader._source.answer, scan))

    def under_way(reader: Store, freeze: Freeze) -> float:
        def received() -> int:
            return psutil.net_io_counters(pernic=True)["lo"].bytes_recv

        with ThreadPoolExecutor(1) as pool:
            victim, before = in_use(reader), received()
            reading = pool.submit(timed, partial(reader._source.answer, large))
            while received() - before < UNDER_WAY_BYTES and not reading.done():
                time.sleep(0.0002)
            with freeze(victim):
                return reading.result()

    def by_connector(freeze: Freeze) -> float:
        """It has moved to the replica that was not frozen last."""
        with freeze(next(turns)):
            return timed(partial(answer, Join({"history": batch})))

    def new_client(freeze: Freeze) -> float:
        with freeze(next(turns)), Store.connect(url) as new:
            return timed(lambda: new.table("once").scan(users[:256], last=2000, columns=data.READ))

    def first_bulk_read(freeze: Freeze) -> float:
        with Store.connect(url) as new, freeze(in_use(new)):
            return timed(partial(new._source.answer, batch))

    with Store.connect(url, flight=False) as over_nats:
        ways = {
            "one user, over NATS": partial(held, store, one),
            "a batch, over Flight": partial(held, store, batch),
            "a batch, over NATS": partial(held, over_nats, batch),
            f"{LARGE:,} users, frozen in mid-transfer over Flight": partial(under_way, store),
            "the same over NATS": partial(under_way, over_nats),
            "a batch, through the connector": by_connector,
            "a new client, with the replica frozen before": new_client,
            "a new client, with it frozen once chosen": first_bulk_read,
        }
        answer(Join({"history": batch}))
        table.scan(users[:256], last=2000)  # so that this process has loaded its decoder
        rows = []
        for name, way in ways.items():
            took_s, usual_s = (
                [way(each) for _ in range(FREEZES)] for each in (frozen, nullcontext)
            )
            rows.append(
                [name, *(f"{s:.3f}" for s in (median(took_s), max(took_s), median(usual_s)))]
            )
    print(f"\nSeconds for a read while one of two replicas is frozen, in {FREEZES} freezes each")
    print_table(["", "median", "longest", "median with none frozen"], rows)


def measure(folder: Path) -> None:
    users = np.random.default_rng(0).permutation(data.load(folder, "users"))
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        for replica in range(2):
            shutil.copytree(folder / "store" / "once", store_folder(home, 0, 1, replica) / "once")
        for path in home.rglob("*.sst"):
            with path.open() as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        flags = "--workers", "0", "--no-ledger", "--replicas", "2"
        url = stack.enter_context(running_stack(home, *flags)).reader_nats_url
        with mutoscope.connect_blocking(url) as client:
            replicas = [each for each in client.status() if each.service == "store"]
        store = stack.enter_context(Store.connect(url))
        cold(store, users, replicas)
        cost(store, users)
        stalls(url, store, users, replicas)


if __name__ == "__main__":
    measure(Path(sys.argv[1]).absolute())
