"""A ranking log's join: a history for each request, against a copy for each of its candidates."""

import time
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.report import spread
from benchmarks.sequences import data
from mutoscope.cli.output import print_table
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store

CANDIDATES, LAST, REQUESTS, ROUNDS = 100, 2000, 2048, 9
SIZES = (4, 64)  # the requests in a batch


def rows_per_cpu_s(dataset: JoinedDataset) -> float:
    start_s = time.process_time()
    rows = sum(len(batch.rows["item"]) for batch in dataset)
    return rows / (time.process_time() - start_s)


def measure(folder: Path) -> None:
    """Both ways yield the same rows in the same batches."""
    requests = np.arange(REQUESTS).repeat(CANDIDATES)
    items = np.random.default_rng(0).integers(data.ITEMS, size=len(requests))
    rows = data.sample_rows(folder, REQUESTS).take(requests)
    rows = rows.append_column("request", [requests]).append_column("item", [items])
    table, results = Store.open(folder / "store").table("once"), []
    for size in SIZES:
        same = {"columns": data.READ, "last": LAST, "prefetch": 0}
        copied = JoinedDataset(table, rows, batch_size=size * CANDIDATES, **same)
        grouped = JoinedDataset(table, rows, batch_size=size, group_by="request", **same)
        rounds = ((rows_per_cpu_s(copied), rows_per_cpu_s(grouped)) for _ in range(ROUNDS + 1))
        warm = list(islice(rounds, 1, None))
        speeds = [spread(list(each), ",.0f") for each in zip(*warm, strict=True)]
        results.append([str(size), *speeds, spread([b / a for a, b in warm], ".1f")])
    print(f"\n{CANDIDATES} candidates a request, and the last {LAST:,} events: rows a CPU-second")
    print_table(["requests a batch", "ungrouped", "group_by", "x"], results)
