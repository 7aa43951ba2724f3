"""Scans that must read the disk: from an empty page cache, and of a table past the memory."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.report import spread
from benchmarks.sequences import data
from benchmarks.sequences.runner import Runner
from benchmarks.sequences.scans import PARQUET, Results, at_its_best, in_turns, ratios
from mutoscope.cli.output import print_table
from mutoscope.sequences import load_events

EPOCH, FIRST = data.ROWS // data.BATCH, 4  # in batches
COPIES, MEMORY_SHARE = 11, 4
ORDERS = {"ours, in blocks": "ladder:InBlocks", "ours, at random": "ladder:Shuffled"}


@cache
def best_parquet(folder: Path, python: str, last: int) -> tuple[str, str, str]:
    """It is chosen on 20 million events, and then written for the whole epoch."""
    count = min(20_000_000 // (data.BATCH * last), EPOCH)
    readers = product(PARQUET, ("map", "read", "ahead"))
    settings = [f"{form}+{reader}+{count}" for form, reader in readers]
    *_, best = at_its_best(python, folder, "systems:Parquet", last, settings, "cold", count)
    return python, "systems:Parquet", f"{best.rpartition('+')[0]}+{EPOCH}"


def from_disk(folder: Path, python: str) -> None:
    for last in (200, 2000):
        entrants = {name: (sys.executable, system, "once") for name, system in ORDERS.items()}
        entrants["Parquet"] = best_parquet(folder, python, last)
        with ExitStack() as stack:
            runners = {
                name: stack.enter_context(Runner(program, folder, system, last, setting))
                for name, (program, system, setting) in entrants.items()
            }
            show(f"The last {last:,}, an epoch from cold", in_turns(runners, "cold", EPOCH, 5))
            first = in_turns(runners, "cold", FIRST, 5)
            show(f"The last {last:,}, the first {FIRST} batches from cold", first)


def past_memory(folder: Path, python: str, events: int) -> None:
    """Each process may have a quarter of the table's size, for itself and its page cache.

    Parquet reads each byte once, so its speed does not depend on the size of its file. A full
    shuffle has the same speed all through an epoch, so it is timed on a part of one.
    """
    large = copied(folder)
    size_bytes = sum(path.stat().st_size for path in (large / "store").rglob("*.sst"))
    limit_bytes, epoch = size_bytes // MEMORY_SHARE, COPIES * EPOCH
    print(
        f"\n{COPIES * events:,} events of two columns take {size_bytes / 1e6:,.0f} MB, and each "
        f"process may have {limit_bytes / 1e6:,.0f} MB."
    )
    for last in (200, 2000):
        program, system, setting = best_parquet(folder, python, last)
        entrants = {
            "ours, in blocks": (sys.executable, large, "ladder:InBlocks", "once", epoch),
            "ours, at random": (sys.executable, large, "ladder:Shuffled", "once", EPOCH // 2),
            "Parquet": (program, folder, system, setting, EPOCH),
        }
        results: Results = {name: [] for name in entrants}
        with ExitStack() as stack:
            runners = {}
            for name, (program, home, system, setting, _) in entrants.items():
                with Runner(program, home, system, last, setting):
                    pass  # its files are built with no limit
                cgroup = stack.enter_context(limited(len(runners), limit_bytes))
                runners[name] = Runner(program, home, system, last, setting, cgroup)
                stack.enter_context(runners[name])
            if len({runner.digest for runner in runners.values()}) != 1:
                sys.exit("The systems disagree.")
            for number, (name, runner) in product(range(3), runners.items()):
                results[name].append(runner.run("cold", number * epoch, entrants[name][-1]))
        show(f"The last {last:,}, with a quarter of the table in memory", results)


def copied(folder: Path) -> Path:
    """Copies of the table's two columns and of the rows, under other users. The first is itself."""
    if (large := folder / "large").exists():
        return large
    (draft := folder / "draft").mkdir(exist_ok=True)

    def copies(table: pa.Table) -> Iterator[pa.Table]:
        for copy in range(COPIES):
            yield table.set_column(0, "user", pc.add(table["user"], copy * 10**9))

    events = pq.read_table(folder / "events.parquet", columns=["user", *data.READ])
    with pq.ParquetWriter(
        log := draft / "events.parquet", events.schema, use_dictionary=False
    ) as file:
        for table in copies(events):
            file.write_table(table)
    load_events(log, draft / "store", "once", user="user", time="time")
    log.unlink()
    rows = pa.concat_tables(copies(pq.read_table(folder / "rows.parquet")))
    pq.write_table(rows, draft / "rows.parquet")
    for name in ("users", "starts"):
        np.save(draft / f"{name}.npy", data.load(folder, name))
    return draft.rename(large)


@contextmanager
def limited(number: int, limit_bytes: int) -> Iterator[Path]:
    """A memory cgroup inside this process's own, of version 1 or 2."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    kind, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    cgroup = Path(f"/sys/fs/cgroup/{kind}{own[kind]}/bench-{os.getpid()}-{number}")
    with ExitStack() as stack:
        try:
            cgroup.mkdir()
            stack.callback(cgroup.rmdir)
            (cgroup / limit).write_text(str(limit_bytes))
        except OSError as error:
            sys.exit(f"The part `memory` needs the right to make a memory cgroup: {error}")
        yield cgroup


def show(title: str, results: Results) -> None:
    if any(each["disk_bytes"] < 500 for rounds in results.values() for each in rounds):
        sys.exit("A run that should have been cold found its files in memory.")
    print(f"\n{title}")
    print_table(
        ["", "rows/s", "it / Parquet", "rows/CPU-second", "kB from disk a row"],
        [
            [
                name,
                spread([r["rows_per_s"] for r in each], ",.0f"),
                spread(ratios(results, name, "Parquet"), ".2f"),
                f"{median(r['rows_per_cpu_s'] for r in each):,.0f}",
                f"{median(r['disk_bytes'] for r in each) / 1000:.1f}",
            ]
            for name, each in results.items()
        ],
    )
