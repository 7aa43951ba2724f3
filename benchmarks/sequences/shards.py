"""What a row costs at 1, 2 and 4 shards, each store in a network namespace of its own.

`python -m benchmarks.sequences.shards FOLDER` needs Linux, with `unshare`, `nsenter` and `ip`. It
moves into a namespace of its own first, so nothing listens on the machine's network.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

import mutoscope
from benchmarks.report import spread
from benchmarks.sequences import data, traffic
from mutoscope.cli.output import print_table
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, load_events
from mutoscope.stack.nats_server import find_nats_server

HUB, PORT = "10.77.0.1", 4222
URL = f"nats://{HUB}:{PORT}"
ROUNDS, LIVE_BATCHES = 5, 100
WANTED = {"columns": data.READ, "last": 2000, "shuffle": True}


def run(line: str) -> None:
    subprocess.run(line.split(), check=True)


@contextmanager
def started(command: list[str], log: Path, ready: str = "") -> Iterator[psutil.Popen]:
    with log.open("w") as file:
        process = psutil.Popen(command, stdin=subprocess.PIPE, stderr=file)
    try:
        wait_for(ready, log, process)
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for(text: str, log: Path, process: psutil.Popen) -> None:
    while text not in log.read_text():
        if process.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.05)


@contextmanager
def cluster(home: Path, shards: int, replicas: int) -> Iterator[list[psutil.Popen]]:
    (home / "nats.conf").write_text("max_payload: 8MB\n")
    server = [find_nats_server(), "-c", f"{home}/nats.conf", "-a", HUB, "-js", "-sd", str(home)]
    service = [sys.executable, "-m", "mutoscope", "run", "--nats-url", URL]
    with ExitStack() as stack:
        stack.enter_context(started(server, home / "nats.log", "Server is ready"))
        stack.enter_context(started([*service, "gateway"], home / "gateway.log", " is ready"))
        stores = []
        for number in range(shards * replicas):
            host, log = f"10.77.0.{10 + number}", home / f"{number}.log"
            flags = ["--store", f"{home}/{number}", "--shard", f"{number % shards}/{shards}"]
            held = ["unshare", "--net", "sh", "-c", 'echo apart >&2; read _; exec "$@"', "sh"]
            command = [*held, *service, "store", *flags, "--flight-host", host]
            stores.append(store := stack.enter_context(started(command, log, "apart")))
            run(
                f"ip link add v{store.pid} master hub up type veth peer name wire netns {store.pid}"
            )
            for line in ("link set lo up", f"address add {host}/24 dev wire", "link set wire up"):
                run(f"nsenter --net --target {store.pid} ip {line}")
            store.stdin.close()
            wait_for(" is ready", log, store)
        yield stores


def used(stores: list[psutil.Popen]) -> list[float]:
    """The stores' CPU seconds and the trainer's, and the bytes that left and reached the stores."""
    lines = (Path(f"/proc/{each.pid}/net/dev").read_text().split("wire:")[1] for each in stores)
    counts = [line.split() for line in lines]
    sent, got = (sum(int(each[field]) for each in counts) for field in (8, 0))
    return [sum(sum(each.cpu_times()[:4]) for each in stores), time.process_time(), sent, got]


def each(stores: list[psutil.Popen], before: list[float], count: int) -> list[float]:
    return [(now - then) / count for now, then in zip(used(stores), before, strict=True)]


def epoch(dataset: JoinedDataset, victim: psutil.Popen | None = None) -> list[tuple[int, ...]]:
    """A digest of each batch."""
    digests = []
    for batch in dataset:
        tensors = (batch.rows["time"], batch.offsets, batch.history["item"][::97])
        digests.append(tuple(int(tensor.sum()) for tensor in tensors))
        if victim and batch.step == len(dataset) // 2:
            victim.kill()
    return digests


def measure(folder: Path) -> None:
    rows, files = [], (folder / "events.parquet", folder / "rows.parquet")
    truth = epoch(JoinedDataset(Store.open(folder / "store").table("once"), files[1], **WANTED))
    for shards, replicas in ((1, 1), (2, 1), (4, 1), (2, 2)):
        with ExitStack() as stack:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
            stores = stack.enter_context(cluster(home, shards, replicas))
            load_events(files[0], URL, "t", user="user", time="time")
            store = stack.enter_context(Store.connect(URL))
            dataset, rounds = JoinedDataset(store.table("t"), files[1], **WANTED), []
            for _ in range(ROUNDS + 1):
                before = used(stores)
                if epoch(dataset) != truth:
                    sys.exit(f"{shards} shards gave other rows than one folder does.")
                rounds.append(each(stores, before, data.ROWS))
            client = stack.enter_context(mutoscope.connect_blocking(URL))
            prepared = traffic.batches(data.load(folder, "users"), LIVE_BATCHES + 5)
            for number, events in enumerate(prepared):
                before = used(stores) if number == 5 else before
                client.send_events("t", events)
                time.sleep(0.03)
            live = each(stores, before, LIVE_BATCHES * traffic.BATCH * len(stores))
            store_s, trainer_s, sent, _ = zip(*rounds[1:], strict=True)
            rows.append([
                f"{shards} x {replicas}",
                *(spread([1e6 * s for s in seconds], ".1f") for seconds in (store_s, trainer_s)),
                spread(list(sent), ",.0f"), f"{1e6 * live[0]:.1f}", f"{live[3]:.0f}",
            ])  # fmt: skip
            if replicas > 1:
                in_use = store._source._connection().chosen["store-0-of-2"].endpoint.flight_url
                victim = stores[int(in_use.split(":")[1].rpartition(".")[2]) - 10]
                if epoch(dataset, victim) != truth:
                    sys.exit("An epoch gave other rows once a replica was killed.")
                print(
                    f"With the replica in use killed mid-epoch, all {data.ROWS:,} rows came once."
                )
    print("For a row of the last 2,000 events over Flight, and for a live event in each store")
    headings = ["stores' us a row", "trainer's us", "bytes a row", "us an event", "bytes an event"]
    print_table(["shards x replicas", *headings], rows)


if __name__ == "__main__":
    if sys.argv[2:] != ["apart"]:
        again = [sys.executable, "-m", __spec__.name, sys.argv[1], "apart"]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *again])
    for line in ("link add hub up type bridge", f"address add {HUB}/24 dev hub", "link set lo up"):
        run(f"ip {line}")
    measure(Path(sys.argv[1]))
