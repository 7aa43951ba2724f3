"""Loading: its speed against a put for each event, its memory, and the disk that it takes."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from rocksdict import Options, Rdict, WriteOptions

from benchmarks.report import spread
from benchmarks.sequences import data
from benchmarks.sequences.systems import write_inline
from mutoscope.cli.output import print_table
from mutoscope.sequences import Store, load_events

PUT_EVENTS, ROUNDS = 2_000_000, 3
PEAK = (
    "import atexit, mutoscope.cli; status = open('/proc/self/status');"
    "atexit.register(lambda: print(status.read().split('VmHWM:')[1].split()[0]));"
    "mutoscope.cli.main()"
)


def put_each(folder: Path, with_log: bool) -> float:
    """Events a second. Only the first are put, as a small database takes them fastest."""
    start_s, count = time.perf_counter(), 0
    with Rdict(str(folder / "puts"), Options(raw_mode=True)) as database:
        writing = WriteOptions()
        writing.disable_wal = not with_log
        database.set_write_options(writing)
        for batch in pq.ParquetFile(folder / "events.parquet").iter_batches():
            user, moment, *others = (column.to_numpy().view(np.int64) for column in batch.columns)
            keys = np.stack([user, moment, count + np.arange(len(batch))], 1).astype(">i8")
            values = np.stack(others, 1).view(f"V{8 * len(others)}").ravel().tolist()
            for key, value in zip(keys.view("V24").ravel().tolist(), values, strict=True):
                database[key] = value
            if (count := count + len(batch)) >= PUT_EVENTS:
                break
        database.flush()
    took_s = time.perf_counter() - start_s
    shutil.rmtree(folder / "puts")
    return count / took_s


def load_once(folder: Path) -> float:
    shutil.rmtree(folder / "store" / "once", ignore_errors=True)
    start_s = time.perf_counter()
    loaded = load_events(
        folder / "events.parquet", folder / "store", "once", user="user", time="time"
    )
    return loaded.events / (time.perf_counter() - start_s)


def speed(folder: Path) -> None:
    rounds = [
        (load_once(folder), put_each(folder, True), put_each(folder, False)) for _ in range(ROUNDS)
    ]
    names = ("direct load", "a put for each event", "the same, with no write-ahead log")
    print("\nLoading, from Parquet to durable")
    print_table(
        ["", "million events/s", "ours / it"],
        [
            [
                name,
                spread([r[i] / 1e6 for r in rounds], ".2f"),
                spread([r[0] / r[i] for r in rounds], ".1f"),
            ]
            for i, name in enumerate(names)
        ],
    )


def disk(folder: Path, events: int) -> None:
    path, rows = folder / "inline.parquet", data.sample_rows(folder, events // 100)
    write_inline(folder, rows, 2000, path, "zstd+DELTA_BINARY_PACKED")
    inline, ours = (
        100 * path.stat().st_size,
        Store.open(folder / "store").table("once").stats().stored_bytes,
    )
    path.unlink()
    print(
        f"\nDisk: {ours / 1e6:,.0f} MB for all five columns. Inline, two columns would take "
        f"{inline / 1e9:,.0f} GB (extrapolated from 1% of rows), {inline / ours:,.0f} times that."
    )


def scale(folder: Path, events: int) -> None:
    rows = []
    for count in (events // 3, events, events * 10 // 3):
        data.write_log(log := folder / "scale.parquet", count)
        where = [
            "--store",
            str(folder / "scale"),
            "--table",
            "t",
            "--user",
            "user",
            "--time",
            "time",
        ]
        start_s = time.perf_counter()
        printed = subprocess.check_output(
            [sys.executable, "-c", PEAK, "events", "load", log, *where]
        )
        took_s, peak_mb = time.perf_counter() - start_s, int(printed.split()[-1]) * 1024 / 1e6
        rows.append(
            [f"{count:,}", f"{took_s:.1f}", f"{took_s / count * 1e9:.0f}", f"{peak_mb:,.0f}"]
        )
        shutil.rmtree(folder / "scale")
    print("\n`mutoscope events load`, from start to exit")
    print_table(["events", "seconds", "ns an event", "peak MB"], rows)
