"""Batches through the services, against bare Arrow Flight sending the same tensors."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import pyarrow as pa
from pyarrow import flight

from benchmarks.report import running_stack, spread
from benchmarks.sequences import data
from benchmarks.sequences.systems import Limit
from mutoscope.cli.output import print_table
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store

ROUNDS, BATCHES = 9, 100
BARE, DIRECT = "bare Flight", "store, over Flight"


class Bare(flight.FlightServerBase):
    """One stream of batches that are ready in memory, which is Flight at its best."""

    def __init__(self, folder: Path) -> None:
        super().__init__("grpc+tcp://127.0.0.1:0")
        joined = islice(Limit(folder, 2000, "").batches(0), BATCHES)
        batches = [pa.record_batch({"time": t.copy(), "item": i.copy()}) for _, t, i in joined]
        self.table = pa.Table.from_batches(batches)

    def do_get(self, context: object, ticket: flight.Ticket) -> flight.RecordBatchStream:
        return flight.RecordBatchStream(self.table)


def measure(folder: Path) -> None:
    with ExitStack() as stack:
        url = stack.enter_context(running_stack(folder, "--workers", "0")).reader_nats_url
        command = [sys.executable, "-m", __name__, str(folder)]
        bare = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        client = stack.enter_context(flight.connect(("127.0.0.1", int(bare.stdout.readline()))))

        def joined(uses_flight: bool, **choice: bool) -> Callable[[], int]:
            table = stack.enter_context(Store.connect(url, flight=uses_flight)).table("once")
            options = {"columns": data.READ, "last": 2000, **choice}
            dataset = JoinedDataset(table, folder / "rows.parquet", **options)
            return lambda: sum(16 * len(b.history["item"]) for b in islice(dataset, BATCHES))

        ways = {
            BARE: lambda: sum(c.data.nbytes for c in client.do_get(flight.Ticket(b""))),
            "the default": joined(True),
            DIRECT: joined(True, connector=False),
            "connector and store, over Flight": joined(True, connector=True),
            "store, over NATS": joined(False, connector=False),
        }
        speeds: dict[str, list[float]] = {name: [] for name in ways}
        for number in range(ROUNDS + 1):
            for name, way in ways.items():
                start_s, size_bytes = time.perf_counter(), way()
                speeds[name] += [size_bytes / (time.perf_counter() - start_s)] if number else []
    print("\nThrough the services: bytes of tensors, with all processes on this machine")
    print_table(
        ["", "GB/s", "share of bare Flight", "share of the store's"],
        [
            [
                name,
                spread([speed / 1e9 for speed in each], ".2f"),
                *(
                    spread([a / b for a, b in zip(each, speeds[other], strict=True)], ".0%")
                    for other in (BARE, DIRECT)
                ),
            ]
            for name, each in speeds.items()
        ],
    )


if __name__ == "__main__":
    server = Bare(Path(sys.argv[1]))
    print(server.port, flush=True)
    sys.stdin.read()
    server.shutdown()
