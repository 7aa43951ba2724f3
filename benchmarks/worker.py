"""What the bus adds to `--local`, and a worker's memory over many jobs."""

import argparse
import io
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

import mutoscope
from benchmarks.report import running_stack, spread
from benchmarks.rung import JOBS, job_input
from mutoscope.models import Reporter
from mutoscope.models.builtin.model import EXAMPLE_PHOTOS
from mutoscope.models.job import run_job
from mutoscope.models.spec import find_model
from mutoscope.tools.training.prompts import PromptWriter


def bus_overhead(client: mutoscope.BlockingClient, rounds: int) -> None:
    model = find_model("builtin")
    model.load(None)
    model.warm_up()
    local_ms, bus_ms, outside_ms = [], [], []
    parts_ms: dict[str, list[float]] = {"finding a worker": [], "the gateway's rest": []}
    for _ in range(rounds):
        local_s = bus_s = work_s = 0.0
        for number in range(len(JOBS)):
            job, start_s = job_input(number, {}), time.perf_counter()
            run_job(model, job, Reporter())
            middle_s = time.perf_counter()
            took = client.animate(job.image, job.prompt, seed=job.seed).timings
            work_s += took["work_s"]
            rest_s = took["total_s"] - took["work_s"] - took["wait_s"]
            for part_ms, part_s in zip(parts_ms.values(), (took["wait_s"], rest_s), strict=True):
                part_ms.append(1000 * part_s)
            local_s, bus_s = local_s + middle_s - start_s, bus_s + time.perf_counter() - middle_s
        local_ms.append(1000 * local_s / len(JOBS))
        bus_ms.append(1000 * bus_s / len(JOBS))
        outside_ms.append(1000 * (bus_s - work_s) / len(JOBS))
    added = [100 * (bus / local - 1) for bus, local in zip(bus_ms, local_ms, strict=True)]
    print(f"Median (quartiles) of {rounds} rounds of {len(JOBS)} photos, taking turns.")
    print(f"--local: {spread(local_ms, '.0f')} ms. Through the bus: {spread(bus_ms, '.0f')} ms.")
    print(f"The bus adds {spread(added, '.1f')} %.")
    print(f"Of a request's time, {spread(outside_ms, '.1f')} ms lie outside the worker's work.")
    print("Of those:", ", ".join(f"{name} {spread(ms, '.1f')}" for name, ms in parts_ms.items()))


def memory(client: mutoscope.BlockingClient, worker: psutil.Process, jobs: int) -> None:
    """Every job has a new prompt, and a picture of a new shape, up to 12 megapixels."""
    rng = random.Random(0)
    photos = [Image.open(path) for path in sorted(EXAMPLE_PHOTOS.glob("*.jpg"))]
    resident_mb = []
    for number, prompt in enumerate(PromptWriter(0).write(jobs)):
        shape = (
            (4000, 3000) if number % 25 == 0 else (rng.randint(300, 1600), rng.randint(300, 1600))
        )
        rng.choice(photos).resize(shape).save(file := io.BytesIO(), "JPEG")
        client.animate(file.getvalue(), prompt.text)
        resident_mb.append(worker.memory_info().rss / 1e6)
    fifth = max(jobs // 5, 1)
    means = [sum(part := resident_mb[i : i + fifth]) / len(part) for i in range(0, jobs, fifth)]
    print(f"Resident MB, the mean of each {fifth} jobs: {', '.join(f'{mb:.0f}' for mb in means)}.")
    print(f"The most after any job: {max(resident_mb):.0f} MB.")
    if sys.platform == "linux":
        peak_kb = Path(f"/proc/{worker.pid}/status").read_text().split("VmHWM:")[1].split()[0]
        print(f"The peak of its life, loading included: {int(peak_kb) * 1024 / 1e6:.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--jobs", type=int, default=500, help="for the memory. 0 leaves it out.")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as data,
        running_stack(Path(data)) as stack,
        mutoscope.connect_blocking(stack.nats_url) as client,
    ):
        pid = next(each.pid for each in stack.processes if each.service == "worker")
        bus_overhead(client, options.rounds)
        if options.jobs:
            memory(client, psutil.Process(pid), options.jobs)


if __name__ == "__main__":
    main()
