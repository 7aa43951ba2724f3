"""Everything that needs a GPU, with no network, in under ten minutes.

Compiling takes most of that and needs only cores, so the two ladders compile while the tests run.
Their timing comes afterwards, one at a time.
"""

import argparse
import os
import signal
import subprocess
import sys
import time

import torch

LIMIT_S = 570


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, default=LIMIT_S, help="in seconds")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("Torch sees no CUDA device. `make bench` has the benchmarks for a CPU.")
    until_s, failed = time.monotonic() + options.limit, []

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
    ladders = [
        start("benchmarks.model", *cuda, "--rounds", "3"),
        start(
            "benchmarks.svd", *cuda, "--shape", "512", "320", "14", "--steps", "4", "--rounds", "3"
        ),
    ]
    finish(start("pytest", "-q", "tests/models", "tests/media", "-m", "gpu"))
    for ladder in reversed(ladders):
        finish(ladder)
    finish(start("benchmarks.sequences.feeding", "--device", "cuda"))
    if failed:
        sys.exit(f"Failed, or out of time: {'; '.join(failed)}. What was compiled is cached.")


if __name__ == "__main__":
    main()
