"""Time and memory, at the benchmark's size and at ten times it.

`python -m chaos.scale STEP FOLDER` runs one step, and prints its events and its times.
"""

import asyncio
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmarks.sequences import data

from chaos.limits import CAP_BYTES
from chaos.promise import Promise, Promises
from mutoscope import sequences

EVENTS, TIMES = 30_000_000, 10
OPEN_FILES = 1024
DISK_BYTES_AN_EVENT = 80  # the log, the load's spill, and the table with its rewrite or its backup
SLACK = 2.0  # for a table that no longer fits the caches
MEMORY_GROWTH, LOOK_EVERY_S = 2.0, 0.02
USERS_A_SCAN = 256


class Run(NamedTuple):
    """`peak_mb` is the process's own memory. Mapped files are the page cache's, and left out."""

    events: int
    took_s: float
    cpu_s: float
    peak_mb: float
    failure: str

    def __str__(self) -> str:
        return (
            self.failure or f"{self.events:,} events in {self.took_s:.1f} s, {self.peak_mb:.0f} MB"
        )


async def trial(events: int = EVENTS) -> Promises:
    """30 million events and 300 million, with each process held to 1.5 GB and 1,024 files."""
    # /tmp may be memory.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=".") as temporary:
        needed, free = TIMES * events * DISK_BYTES_AN_EVENT, shutil.disk_usage(temporary).free
        if free < needed:
            figure = f"{free / 1e9:.0f} GB are free, and it needs {needed / 1e9:.0f}"
            yield Promise("There is room for the trial", False, figure)
            return
        usual, tenfold = [await run_steps(Path(temporary), n) for n in (events, TIMES * events)]
    for step, small in usual.items():
        large = tenfold[step]
        is_whole = (small.events, large.events) == (events, TIMES * events)
        yield Promise(f"A {step} meets every event", is_whole, f"{small}; then {large}")
        if is_whole:
            # The time on the clock is reported, but it depends on the disk and on its other users.
            slower, busier = large.took_s / small.took_s, large.cpu_s / small.cpu_s
            larger = large.peak_mb / small.peak_mb
            yield Promise(
                f"Its CPU time grows at most {TIMES * SLACK:g} times, and memory {MEMORY_GROWTH:g}",
                busier <= TIMES * SLACK and larger <= MEMORY_GROWTH,
                f"{busier:.1f} and {larger:.2f} times; {slower:.1f} times on the clock",
            )


async def run_steps(parent: Path, events: int) -> dict[str, Run]:
    (folder := parent.absolute() / str(events)).mkdir()
    await asyncio.to_thread(data.write_log, folder / "log.parquet", events)
    runs = {step: await run_apart(step, folder) for step in STEPS}
    shutil.rmtree(folder)
    return runs


async def run_apart(step: str, folder: Path) -> Run:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, step, folder, stdout=pipe, stderr=pipe
    )
    ending, peak_bytes = asyncio.create_task(process.communicate()), 0
    try:
        while not (await asyncio.wait([ending], timeout=LOOK_EVERY_S))[0]:
            with suppress(OSError, IndexError):  # it has just ended
                peak_bytes = max(peak_bytes, size_bytes(process.pid, "RssAnon"))
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    printed, complaint = (each.decode() for each in ending.result())
    if process.returncode:
        last_line = complaint.strip().rpartition("\n")[2]
        return Run(0, 0, 0, 0, f"it ended with status {process.returncode}: {last_line}")
    events, took_s, cpu_s = printed.split()
    return Run(int(events), float(took_s), float(cpu_s), peak_bytes / 1e6, "")


def size_bytes(pid: int, field: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def load(folder: Path) -> int:
    log, store = folder / "log.parquet", folder / "store"
    return sequences.load_events(log, store, "t", user="user", time="time").events


def scan(folder: Path) -> int:
    """Every column of every user's whole history."""
    table = sequences.Store.open(folder / "store").table("t")
    users = np.random.default_rng(0).permutation(table.users())
    batches = np.array_split(users, len(users) // USERS_A_SCAN + 1)
    return sum(len(table.scan(batch)["time"]) for batch in batches)


def compaction(folder: Path) -> int:
    """To erase one user, it must rewrite the whole table."""
    table = sequences.Store.open(store := folder / "store").table("t")
    gone = table.users()[:1]
    erased, before = len(table.scan(gone)["time"]), set(store.glob("t/segment-*"))
    del table
    sequences.forget(store, "t", gone)
    sequences.compact(store, "t")
    assert not before & set(store.glob("t/segment-*")), "The old segment is still there."
    return erased + sequences.Store.open(store).table("t").stats().events


def backup(folder: Path) -> int:
    sequences.backup(folder / "store", "t", folder / "backup")
    events = sequences.Store.open(folder / "backup").table("shard-0").stats().events
    shutil.rmtree(folder / "backup")
    return events


STEPS: dict[str, Callable[[Path], int]] = {
    step.__name__: step for step in (load, scan, backup, compaction)
}


def warm_up(folder: Path) -> None:
    """Loads the kernels and starts the libraries' threads, which no size of table changes."""
    folder.mkdir()
    data.write_log(folder / "log.parquet", 2 * data.MEAN_LENGTH)
    for step in STEPS.values():
        step(folder)


def main(step: str, folder: Path) -> None:
    warm_up(folder / f"warm-{step}")
    # The limit also counts what is reserved and never used, such as those threads' stacks.
    idle_bytes = size_bytes(os.getpid(), "VmData") - size_bytes(os.getpid(), "RssAnon")
    resource.setrlimit(resource.RLIMIT_DATA, (idle_bytes + CAP_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES,) * 2)
    start_s, start_cpu_s = time.monotonic(), time.process_time()
    print(STEPS[step](folder), time.monotonic() - start_s, time.process_time() - start_cpu_s)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
