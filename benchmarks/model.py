"""The ladder from the plain path to the served one, a technique a rung, in interleaved rounds."""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from statistics import mean, median
from typing import Any

import torch

from benchmarks.report import draw_bars, spread
from benchmarks.rung import ALL_BFLOAT16, FRAMES, JOBS, RUNGS, SIZE, TUNED, distance
from mutoscope.cli.output import print_table

STAGES = ("decode", "text", "picture", "sample", "layers", "render", "encode")


class RungProcess(subprocess.Popen[str]):
    def __init__(self, number: int, device: str) -> None:
        command = [sys.executable, "-m", "benchmarks.rung", str(number), device]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def tell(self, kind: str, job: int) -> None:
        print(kind, job, file=self.stdin, flush=True)

    def hear(self) -> dict[str, Any]:
        return json.loads(self.stdout.readline())

    def time(self, job: int) -> dict[str, Any]:
        self.tell("time", job)
        return self.hear()


def check(rungs: list[RungProcess]) -> list[list[dict[str, Any]]]:
    """Each rung's quality on each job. Nothing here is timed, so they all work at once."""
    runs = []
    for job in range(len(JOBS)):
        for rung in rungs:
            rung.tell("check", job)
        runs.append([rung.hear() for rung in rungs])
    return [list(each) for each in zip(*runs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7, help="each runs all four photos")
    parser.add_argument("--cores", type=int, help="keep to this many (Linux)")
    parser.add_argument("--wait", action="store_true", help="for a line of input, before timing")
    parser.add_argument("--chart", metavar="FILE")
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("Torch sees no CUDA device. `make bench-model` runs this ladder on the CPU.")
    if options.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
        os.environ["OMP_NUM_THREADS"] = str(options.cores)

    names = (*RUNGS, ALL_BFLOAT16) if options.device.startswith("cuda") else RUNGS
    with ExitStack() as stack:
        rungs = [stack.enter_context(RungProcess(n, options.device)) for n in range(len(names))]
        facts = [rung.hear() for rung in rungs]
        if options.wait:
            input()
        rounds: list[list[dict[str, float]]] = [[] for _ in rungs]
        for _ in range(options.rounds):
            runs = [[rung.time(job) for rung in rungs] for job in range(len(JOBS))]
            for number, results in enumerate(zip(*runs, strict=True)):
                averages = {key: mean(result[key] for result in results) for key in results[0]}
                rounds[number].append(averages)
        checks = check(rungs)

    stage_ms = [[1000 * median(r[f"{s}_s"] for r in each) for s in STAGES] for each in rounds]
    psnr_db = [mean(job["psnr_db"] for job in each) for each in checks]
    rows = []
    for number, name in enumerate(names):
        pairs = zip(checks[number], checks[0], strict=True)
        rows.append([
            name,
            spread([1000 * r["work_s"] for r in rounds[number]], ".0f"),
            *(f"{ms:.1f}" for ms in stage_ms[number]),
            f"{rounds[number][-1]['peak_bytes'] / 1e6:.0f}",
            f"{mean(distance(ours['motion'], plain['motion']) for ours, plain in pairs):.3f}",
            f"{psnr_db[number]:.1f}",
            f"{mean(job['size_bytes'] for job in checks[number]) / 1000:.0f}",
        ])  # fmt: skip
    cores = options.cores or torch.get_num_threads()
    print(f"{options.device}, {cores} threads. Median (quartiles) of {options.rounds} rounds.")
    print_table(["rung", "ms", *STAGES, "peak MB", "distance", "dB", "kB"], rows)
    for what, key in (("The whole request", "work_s"), ("Sampling", "sample_s")):
        pairs = zip(rounds[0], rounds[TUNED], strict=True)
        ratios = [plain[key] / ours[key] for plain, ours in pairs]
        print(f"{what}: {spread(ratios, '.1f')} times as fast as the plain path.")
    print(f"Picture quality: {psnr_db[TUNED] - psnr_db[0]:+.2f} dB against the plain path.")
    print(f"Precision: {facts[TUNED]['dtypes']}. {facts[TUNED]['note']}")
    if options.chart:
        unit = f"ms for one request at {SIZE} px and {FRAMES} frames"
        draw_bars(dict(zip(names, stage_ms, strict=True)), STAGES, unit, options.chart)


if __name__ == "__main__":
    main()
