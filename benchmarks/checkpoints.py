"""What shipping checkpoints costs a job, and how late they reach the ledger."""

import argparse
import asyncio
import base64
import io
import os
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
from PIL import Image

from benchmarks.report import running_stack, spread
from mutoscope.ledger.database import Database
from mutoscope.models import Clip, Model, Params, Reporter, Task
from mutoscope.protocol.http import ANIMATIONS
from mutoscope.stack.stack_file import StackFile

KERNELS, KERNEL_S = 1000, 0.002


class Settings(Params):
    steps: int
    size_bytes: int
    diary: str


class Launching(Model):
    """Each step takes the GIL a thousand times, and waits for its device after each.

    A real model's launches run ahead of its GPU, so it feels a busy event loop less than this.
    """

    params = Settings

    def animate(self, task: Task, reporter: Reporter) -> Clip:
        states = [bytes([n]) * task.params.size_bytes for n in range(2)]
        with reporter.stage("steps"), Path(task.params.diary).open("w", buffering=1) as diary:
            for step in range(task.params.steps):
                for _ in range(KERNELS):
                    time.sleep(KERNEL_S)
                if task.params.size_bytes:
                    reporter.checkpoint(states[step % 2])
                    print(time.time(), file=diary)
                reporter.progress((step + 1) / task.params.steps)
        return Clip([task.picture] * 2)


async def measure(stack: StackFile, diary: Path, size_mb: int, steps: int, rounds: int) -> None:
    Image.new("RGB", (32, 32)).save(picture := io.BytesIO(), "PNG")
    database = Database(stack.postgres_url or "")
    headers = {"Authorization": f"Bearer {stack.api_key}", "Prefer": "respond-async"}
    added, late_s = [], []

    async def run(http: aiohttp.ClientSession, size_bytes: int) -> float:
        params = {"steps": steps, "size_bytes": size_bytes, "diary": str(diary)}
        body = {"image": base64.b64encode(picture.getvalue()).decode(), "prompt": ""}
        async with http.post(ANIMATIONS, json=body | {"params": params}) as response:
            entry, versions = (await response.json())["entry"], set()
        timings = "SELECT (timings ->> 'steps_s')::float FROM jobs WHERE entry = $1"
        while (took_s := await database.value(timings, entry)) is None:
            await asyncio.sleep(0.05)
            version = await database.value("SELECT xmin::text FROM checkpoints")
            if version and version not in versions:
                late_s.append(time.time() - float(diary.read_text().split()[len(versions)]))
                versions.add(version)
        return float(took_s)

    async with aiohttp.ClientSession(stack.http_url, headers=headers) as http:
        for _ in range(rounds):
            plain_s, saving_s = await run(http, 0), await run(http, size_mb * 10**6)
            added.append(100 * (saving_s / plain_s - 1))
    database.close()
    print(
        f"{size_mb} MB at each step of {plain_s / steps:.1f} s adds {spread(added, '.2f')} %. "
        f"It is in the ledger after {spread(late_s, '.2f')} s, and {max(late_s):.2f} s at most."
    )


def give_worker_a_core(stack: StackFile) -> None:
    """As in a fleet, where NATS, the gateway and PostgreSQL run on other machines."""
    own, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    for each in stack.processes:
        process = psutil.Process(each.pid)
        for thread in (t for p in (process, *process.children()) for t in p.threads()):
            os.sched_setaffinity(thread.id, [own] if each.service == "worker" else others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[25, 63])
    parser.add_argument("--shared-core", action="store_true", help="do not pin the worker")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with running_stack(folder, "--model", "benchmarks.checkpoints:Launching") as stack:
            if not options.shared_core:
                give_worker_a_core(stack)
            for size_mb in options.megabytes:
                asyncio.run(
                    measure(stack, folder / "diary", size_mb, options.steps, options.rounds)
                )


if __name__ == "__main__":
    main()
