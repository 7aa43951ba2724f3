"""Everything that needs a GPU, with no network.

Compiling takes most of the time and needs only cores, so the benchmarks get ready while the tests
run. Their timing comes afterwards, one at a time.
"""

import argparse
import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch

import mutoscope
from benchmarks.report import running_stack, spread
from benchmarks.rung import job_input

LIMIT_S = 900
SVD = ("--shape", "1024", "576", "14", "--steps", "4", "--rounds", "3")
ROUNDS, SENDERS, JOBS_EACH = 5, 3, 8


async def jobs_a_second(url: str) -> float:
    """With a job always waiting for the worker."""
    async with mutoscope.connect(url) as client:

        async def send() -> None:
            for job in (job_input(number, {}) for number in range(JOBS_EACH)):
                await client.animate(job.image, job.prompt, seed=job.seed)

        start_s = time.perf_counter()
        await asyncio.gather(*(send() for _ in range(SENDERS)))
        return SENDERS * JOBS_EACH / (time.perf_counter() - start_s)


def compare_overlap() -> None:
    flags = ("--model", "benchmarks.encoders:OfflineModel", "--workers", "1", "--max-wait", "60")
    with ExitStack() as exits:
        urls = []
        for overlap in "01":
            folder = Path(exits.enter_context(tempfile.TemporaryDirectory()))
            stack = running_stack(folder, *flags, "--no-ledger", MUTOSCOPE_OVERLAP=overlap)
            urls.append(exits.enter_context(stack).nats_url)
        input()
        rounds = [[asyncio.run(jobs_a_second(url)) for url in urls] for _ in range(ROUNDS)]
    off, on = (spread(each, ".1f") for each in zip(*rounds, strict=True))
    print(f"One worker serves {off} jobs a second, and {on} with overlap.")


def run_all(limit_s: float) -> None:
    until_s, failed = time.monotonic() + limit_s, []

    def start(*arguments: str) -> subprocess.Popen:
        command = [sys.executable, "-m", *arguments]
        return subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)

    def finish(part: subprocess.Popen) -> None:
        try:
            part.communicate(b"\n", max(until_s - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            os.killpg(part.pid, signal.SIGKILL)
        if part.wait():
            failed.append(" ".join(part.args[2:]))

    # This one fills the GPU, so it runs alone.
    finish(start("pytest", "-q", "tests/services/test_models.py", "-m", "gpu"))
    cuda = ("--device", "cuda", "--wait")
    benchmarks = [
        start("benchmarks.svd", *cuda, *SVD),
        start("benchmarks.model", *cuda, "--rounds", "5"),
        start("benchmarks.gpu", "--overlap"),
        start("benchmarks.sequences.feeding", *cuda),
    ]
    finish(start("pytest", "-q", "-n", "3", "tests/models", "tests/media", "-m", "gpu"))
    for benchmark in benchmarks:
        finish(benchmark)
    if failed:
        sys.exit(f"Failed, or out of time: {'; '.join(failed)}. What was compiled is cached.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, default=LIMIT_S, help="in seconds")
    parser.add_argument("--overlap", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("Torch sees no CUDA device. `make bench` has the benchmarks for a CPU.")
    if options.overlap:
        compare_overlap()
    else:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}.", flush=True)
        run_all(options.limit)


if __name__ == "__main__":
    main()
