"""How long `mutoscope --help` takes, and a warm `up` until its `stack.json` appears."""

import argparse
import compileall
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.report import spread
from mutoscope.cli.output import print_table
from mutoscope.stack.postgres import remove_cluster
from mutoscope.stack.stack_file import NAME, StackFile

MUTOSCOPE = [sys.executable, "-m", "mutoscope"]
COMMANDS = {
    "python -c pass": [sys.executable, "-c", "pass"],
    "mutoscope --help": [*MUTOSCOPE, "--help"],
    "mutoscope animate --help": [*MUTOSCOPE, "animate", "--help"],
}
UP = "mutoscope up --model sleep:0.1"
POLL_S = 0.01

Timing = tuple[str, float | None, float]  # what ran, and its seconds on the clock and on a CPU


def time_command(name: str) -> Timing:
    def spent_s() -> float:
        times = psutil.Process().cpu_times()
        return times.children_user + times.children_system

    before_s, start_s = spent_s(), time.perf_counter()
    subprocess.run(COMMANDS[name], stdout=subprocess.DEVNULL, check=True)
    return name, time.perf_counter() - start_s, spent_s() - before_s


def time_up(folder: Path) -> Iterator[Timing]:
    """The whole, and then each process's share of its CPU time."""
    command = [*MUTOSCOPE, *UP.split()[1:], "--data", str(folder), "--port", "0"]
    start_s = time.perf_counter()
    with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log) as launcher:
        try:
            while not (folder / NAME).exists():
                if launcher.poll() is not None:
                    sys.exit((folder / "log").read_text())
                time.sleep(POLL_S)
            took_s = time.perf_counter() - start_s
            pids = {each.service: each.pid for each in StackFile.read(folder).processes}
            cpu_s = {
                name: sum(psutil.Process(pid).cpu_times()[:4])
                for name, pid in {"launcher": launcher.pid, **pids}.items()
            }
        finally:
            launcher.terminate()
    yield UP, took_s, sum(cpu_s.values())
    yield from ((f"  {name}", None, spent_s) for name, spent_s in cpu_s.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = max(parser.parse_args().rounds, 2)
    for source in ("shared", "services"):  # as an installation does
        compileall.compile_dir(Path(__file__).parents[1] / source, quiet=1)
    clock_s: dict[str, list[float]] = defaultdict(list)
    cpu_s: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as data:
        try:
            list(time_up(Path(data)))  # the first start makes PostgreSQL's cluster
            for _ in range(rounds):
                for name, took_s, spent_s in (*map(time_command, COMMANDS), *time_up(Path(data))):
                    clock_s[name] += [took_s] if took_s else []
                    cpu_s[name].append(spent_s)
        finally:
            remove_cluster(Path(data))
    print(f"Median (quartiles) of {rounds} rounds, taking turns, on {psutil.cpu_count()} cores.")
    rows: list[list[object]] = [
        [name, spread(took_s, ".2f") if took_s else "", spread(cpu_s[name], ".2f")]
        for name, took_s in clock_s.items()
    ]
    print_table(["", "seconds", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
