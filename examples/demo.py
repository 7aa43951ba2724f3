"""`make demo`: starts a stack, animates a photo through it, then feeds it events and joins them."""

import random
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.models.builtin.model import EXAMPLE_PHOTOS
from mutoscope.sequences import Store
from mutoscope.stack.nats_server import find_nats_server
from mutoscope.stack.postgres import remove_cluster
from mutoscope.stack.stack_file import StackFile

MUTOSCOPE = [sys.executable, "-m", "mutoscope"]
PHOTO = EXAMPLE_PHOTOS / "astronaut.jpg"
CLIPS = {
    "out/zoom.mp4": "zoom in",
    "out/pan.mp4": "pan to the left, quickly",
    "out/parallax.gif": "strong 3D parallax",
}


def announce(*arguments: str) -> list[str]:
    print(f"\n$ mutoscope {shlex.join(arguments)}", flush=True)
    return [*MUTOSCOPE, *arguments]


def animate(*where: str) -> None:
    photo = PHOTO.relative_to(Path.cwd()) if PHOTO.is_relative_to(Path.cwd()) else PHOTO
    for out, prompt in CLIPS.items():
        if subprocess.call(announce("animate", str(photo), prompt, "-o", out, *where)):
            sys.exit(1)


def write_samples(folder: Path) -> None:
    """The files that the manual's examples use."""
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    shutil.copy(EXAMPLE_PHOTOS / "cat.jpg", folder)
    for name in ("coffee.jpg", "rocket.jpg"):
        shutil.copy(EXAMPLE_PHOTOS / name, folder / "photos")

    rng, start = random.Random(0), datetime(2025, 3, 1)
    lines = ["user,item,action,time"]
    for minute in range(20_000):
        user = rng.choice(["ann", "bo", "cy", f"user{rng.randrange(300)}"])
        item = f"{rng.choice(['red', 'blue', 'green'])}-{rng.choice(['shoe', 'hat', 'bag'])}"
        action = "buy" if rng.random() < 0.05 else "view"
        lines.append(f"{user},{item},{action},{start + timedelta(minutes=minute)}")
    (folder / "clicks.csv").write_text("\n".join(lines) + "\n")

    times = [start + timedelta(minutes=20 * n) for n in range(1000)]
    users, labels = rng.choices(["ann", "bo", "cy"], k=1000), rng.choices([0, 1], k=1000)
    pq.write_table(
        pa.table({"user": users, "time": times, "label": labels}), folder / "rows.parquet"
    )

    seconds = sorted(rng.randrange(3600) for _ in range(1000))
    jobs = [f"{start + timedelta(seconds=at)},{rng.uniform(10, 30):.1f}" for at in seconds]
    (folder / "jobs.csv").write_text("\n".join(["time,seconds", *jobs]) + "\n")


def feed_training(store: Store, *where: str) -> None:
    for arguments in (
        "load out/clicks.csv --user user --time time",
        "scan ann --before 2025-03-14 --where action=buy --last 3",
        "stats",
    ):
        if subprocess.call(announce("events", *arguments.split(), "--table", "clicks", *where)):
            sys.exit(1)

    print("\nThree light training rows, each joined to the last 3 events before its own time:")
    table, times = store.table("clicks"), [datetime(2025, 3, day) for day in (1, 2, 14)]
    rows = pa.table({"user": ["ann", "ann", "bo"], "time": times, "label": [0, 1, 0]})
    (batch,) = JoinedDataset(table, rows, columns=["item"], last=3)
    items = table.text("item", batch.history["item"])
    for row, (start, end) in zip(rows.to_pylist(), pairwise(batch.offsets.tolist()), strict=True):
        print(f"{row['user']:<4} {row['time']}  label {row['label']}  {items[start:end].tolist()}")


def main() -> None:
    write_samples(Path("out"))
    try:
        find_nats_server()
    except MutoscopeError:
        print("There is no nats-server, so this demo runs without the bus.")
        animate("--local", "--no-compile")
        with tempfile.TemporaryDirectory(prefix="mutoscope-") as folder:
            feed_training(Store.open(folder), "--store", folder)
        return
    with tempfile.TemporaryDirectory(prefix="mutoscope-") as data:
        stack = subprocess.Popen(announce("up", "--data", data, "--port", "0"))
        try:
            while not Path(data, "stack.json").exists():
                if stack.poll() is not None:
                    sys.exit(1)
                time.sleep(0.1)
            animate("--data", data)
            with Store.connect(StackFile.read(Path(data)).reader_nats_url) as store:
                feed_training(store, "--data", data)
            subprocess.run(announce("status", "--data", data), check=True)
            if StackFile.read(Path(data)).postgres_url:
                subprocess.run(announce("jobs", "--data", data), check=True)
        finally:
            stack.terminate()
            stack.wait()
            remove_cluster(Path(data))


if __name__ == "__main__":
    main()
    print("\nThe videos are in out/, with sample files for the README's examples.")
