"""Scans on one core: against a memory map and the peers, up the ladder, and after daily loads."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.report import spread
from benchmarks.sequences import data
from benchmarks.sequences.runner import Runner
from mutoscope.cli.output import print_table
from mutoscope.sequences import Store, load_events

Results = dict[str, list[dict[str, float]]]

PARQUET = ("none+PLAIN", "snappy+PLAIN", "none+DELTA_BINARY_PACKED")
LANCE = (
    "128+2.1+file", "512+2.1+file", "2048+2.1+file", "512+2.0+file", "2048+2.0+file",
    "512+2.1+dataset",
)  # fmt: skip
ROUNDS, BATCHES = 9, 80
LADDER = {
    "plain: a value a user, serial reads": ("ladder:Plain", "serial"),
    "+ one sorted multi-get, no repeats": ("ladder:Plain", "multi"),
    "+ a value for each column": ("ladder:Plain", "columns"),
    "+ chunks, planned and cut by kernels": ("ladder:Chunks", ""),
    "+ packed groups, checked in place": ("ladder:FirstReads", "once"),
    "+ checked only once (ours)": ("ladder:Ours", "once"),
}


def in_turns(
    runners: dict[str, Runner], state: str = "warm", batches: int = BATCHES, rounds: int = ROUNDS
) -> Results:
    if len({runner.digest for runner in runners.values()}) != 1:
        sys.exit(f"The systems disagree: { {name: r.digest for name, r in runners.items()} }")
    results: Results = {name: [] for name in runners}
    for runner in runners.values() if state == "warm" else []:
        runner.run(state, 0, rounds * batches)
    for number in range(rounds):
        for name, runner in runners.items():
            results[name].append(runner.run(state, number * batches, batches))
    return results


def ratios(results: Results, top: str, bottom: str, key: str = "rows_per_s") -> list[float]:
    return [a[key] / b[key] for a, b in zip(results[top], results[bottom], strict=True)]


def at_its_best(
    python: str,
    folder: Path,
    system: str,
    last: int,
    settings: Sequence[str],
    state: str = "warm",
    batches: int = 10,
) -> tuple[str, str, str]:
    with ExitStack() as stack:
        runners = {
            s: stack.enter_context(Runner(python, folder, system, last, s)) for s in settings
        }
        results = in_turns(runners, state, batches, 5)
    speeds = {name: median(r["rows_per_s"] for r in each) for name, each in results.items()}
    print(f"{system}, rows a second:", ", ".join(f"{k} {v:,.0f}" for k, v in speeds.items()))
    return python, system, max(speeds, key=speeds.__getitem__)


def peers(folder: Path, python: str) -> dict[str, float]:
    for last in (200, 2000):
        entrants = {
            "ours": (sys.executable, "ladder:Ours", "once"),
            "memory map": (sys.executable, "systems:Limit", ""),
            "Parquet": at_its_best(
                python, folder, "systems:Parquet", last, [f"{each}+map+40" for each in PARQUET]
            ),
            "Lance": at_its_best(python, folder, "systems:Lance", last, LANCE),
        }
        with ExitStack() as stack:
            runners = {
                name: stack.enter_context(Runner(program, folder, system, last, setting))
                for name, (program, system, setting) in entrants.items()
            }
            warm = in_turns(runners)
        print(f"\nThe last {last:,} events, on one core")
        print_table(
            ["", "warm rows/s", "GB/s", "ours / it"],
            [
                [
                    name,
                    spread([r["rows_per_s"] for r in warm[name]], ",.0f"),
                    f"{median(r['bytes_per_s'] for r in warm[name]) / 1e9:.2f}",
                    spread(ratios(warm, "ours", name), ".2f"),
                ]
                for name in runners
            ],
        )
    return {name: median(r["rows_per_s"] for r in results) for name, results in warm.items()}


def ladder(folder: Path) -> None:
    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(Runner(sys.executable, folder, system, 2000, setting))
            for name, (system, setting) in LADDER.items()
        }
        results = in_turns(runners, batches=10)
    print("\nThe ladder, for the last 2,000 events")
    print_table(
        ["", "rows/CPU-second", "x plain", "kB fetched a row", "reads a row"],
        [
            [
                name,
                spread([r["rows_per_cpu_s"] for r in each], ",.0f"),
                spread(ratios(results, name, next(iter(LADDER)), "rows_per_cpu_s"), ".1f"),
                f"{median(r['fetched_bytes'] for r in each) / 1000:.1f}",
                f"{median(r['reads'] for r in each):.2f}",
            ]
            for name, each in results.items()
        ],
    )


def daily(folder: Path, events: int) -> None:
    took_s = []
    for day, table in enumerate(data.days(events)):
        start_s = time.perf_counter()
        load_events(table, folder / "store", "daily", user="user", time="time", partition=str(day))
        took_s.append(time.perf_counter() - start_s)
    segments = Store.open(folder / "store").table("daily").stats().segments
    print(
        f"\n{data.DAYS} daily loads took {sum(took_s):.0f} s (the median {median(took_s):.2f} s, "
        f"the longest {max(took_s):.1f} s), and left {segments} segments."
    )
    for last in (2000, 200):
        with ExitStack() as stack:
            runners = {
                name: stack.enter_context(Runner(sys.executable, folder, "ladder:Ours", last, name))
                for name in ("once", "daily")
            }
            slower = spread(ratios(in_turns(runners), "once", "daily"), ".2f")
        print(f"Scans of the last {last:,} take {slower} times as long as after one load.")
