"""One system in a process of its own, on one core. It takes orders on its standard input."""

import json
import os
import pkgutil
import subprocess
import sys
import time
import zlib
from itertools import islice
from pathlib import Path
from resource import RUSAGE_SELF, getrusage

import numpy as np

from benchmarks.sequences import data


class Runner(subprocess.Popen[str]):
    def __init__(
        self,
        python: str,
        folder: Path,
        system: str,
        last: int,
        setting: str,
        cgroup: Path | None = None,
    ) -> None:
        command = [python, "-m", __name__, str(folder), system, str(last), setting]
        if cgroup:
            command = [
                "sh",
                "-c",
                'echo $$ > "$0" && exec "$@"',
                f"{cgroup}/cgroup.procs",
                *command,
            ]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.setting = setting
        self.digest = json.loads(self.stdout.readline())

    def run(self, state: str, first: int, batches: int) -> dict[str, float]:
        """`state` is warm or cold."""
        print(state, first, batches, file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())


def main(folder: str, name: str, last: str, setting: str) -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    system = pkgutil.resolve_name(f"benchmarks.sequences.{name}")(Path(folder), int(last), setting)
    parts = (np.asarray(part) for batch in system.sample() for part in batch)
    digest = zlib.crc32(b"".join(part.astype(np.int64).tobytes() for part in parts))
    system.unmap()
    print(digest, flush=True)
    for line in sys.stdin:
        state, first, count = line.split()
        if state == "cold":
            system.evict()
        read_blocks = getrusage(RUSAGE_SELF).ru_inblock
        system.reads = system.fetched_bytes = 0
        batches, rows = islice(system.batches(int(first)), int(count)), int(count) * data.BATCH
        start_s, start_cpu_s = time.perf_counter(), time.process_time()
        events = sum(len(times) for _, times, _ in batches)
        took_s, cpu_s = time.perf_counter() - start_s, time.process_time() - start_cpu_s
        del batches
        result = {
            "rows_per_s": rows / took_s,
            "rows_per_cpu_s": rows / cpu_s,
            "bytes_per_s": 16 * events / took_s,
            "disk_bytes": 512 * (getrusage(RUSAGE_SELF).ru_inblock - read_blocks) / rows,
            "reads": system.reads / rows,
            "fetched_bytes": system.fetched_bytes / rows,
        }
        if state == "cold":
            system.unmap()
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
