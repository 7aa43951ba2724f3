"""A disk that fills, and bits that flip."""

import asyncio
import io
import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from PIL import Image

import mutoscope
from chaos import events
from chaos.model import SPEC
from chaos.promise import Promise, Promises
from chaos.stack import running, time_until
from chaos.traffic import tally
from mutoscope.sequences import Store, backup, compact, forget, load_events

DISK_BYTES, LOAD, FLIPS = 64_000_000, 20_000, 12


@contextmanager
def small_disk() -> Iterator[Path]:
    """A file system in memory, mounted in a namespace of its own and reached through /proc."""
    script = f'mount -t tmpfs -o size={DISK_BYTES} none "$0" && echo && read _'
    with tempfile.TemporaryDirectory() as point:
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, point]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            if not holder.stdout.readline():
                raise RuntimeError("This trial needs `unshare`, and the right to use it.")
            yield Path(f"/proc/{holder.pid}/root{point}")


@contextmanager
def filled(disk: Path, left_bytes: int) -> Iterator[None]:
    space = os.statvfs(disk)
    with (filler := disk / "filler").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, space.f_bavail * space.f_frsize - left_bytes)
    try:
        yield
    finally:
        filler.unlink()


def holds(store: Store, count: int, version: int | None = None) -> bool:
    return np.array_equal(events.numbers_in(store.table("t", version)), np.arange(count))


def changes_on_a_full_disk(disk: Path) -> Promise:
    store, outcomes, count = disk / "store", Counter[str](), LOAD
    load_events(events.loadable(0, count), store, "t", user="user", time="time")
    for left_bytes in range(0, 800_000, 20_000):
        for change in ("load", "compact", "backup"):
            with filled(disk, left_bytes):
                try:
                    if change == "load":
                        more = events.loadable(count, LOAD // 4)
                        count += load_events(more, store, "t", allow_repeats=True).events
                    elif change == "compact":
                        compact(store, "t")
                    else:
                        backup(store, "t", disk / f"backup-{left_bytes}")
                    outcome = "done"
                except (mutoscope.MutoscopeError, OSError) as error:
                    outcome = "refused" if "No space left" in str(error) else repr(error)
                outcomes[outcome if holds(Store.open(store), count) else "wrong afterwards"] += 1
    return Promise(
        "On a full disk a change is done, or fails with the cause named, and the table reads whole",
        outcomes.keys() == {"done", "refused"},
        tally(outcomes.elements()),
    )


async def events_on_a_full_disk(disk: Path, part: str) -> Promise:
    """`part` of the stack's folder lies on the disk."""

    def prepare(folder: Path) -> None:
        (disk / part).mkdir()
        (folder / part).symlink_to(disk / part)
        load_events(events.loadable(0, LOAD), folder / "store", "t", user="user", time="time")

    async with (
        running("--workers", "0", "--no-ledger", prepare=prepare) as stack,
        mutoscope.connect(stack.facts.nats_url) as client,
    ):
        count, refusal, said = LOAD, None, []
        with filled(disk, 200_000), Store.connect(stack.facts.reader_nats_url) as store:
            for _ in range(40):
                try:
                    count += await client.send_events("t", events.sendable(count, 500), timeout_s=0)
                except mutoscope.JobError as error:
                    refusal = error
                    break
            await asyncio.sleep(1.5)
            said = [
                text for p in await stack.status() if p.store for text in p.store.troubles.values()
            ]
            still_reads = (events.numbers_in(store.table("t"))[:LOAD] == np.arange(LOAD)).all()
        if refusal:
            stack.kill("nats")  # 2.9.10 deadlocks a stream when its disk is full

        async def is_whole() -> bool:
            found = events.numbers_in(Store.open(stack.folder / "store").table("t"))
            return np.array_equal(found[:count], np.arange(count)) and len(found) - count in (
                0,
                500,
            )

        whole_s = await time_until(is_whole, 20)
        told = refusal.message if refusal else said[0] if said else ""
        return Promise(
            f"With the disk of `{part}` full, reads go on, and no acknowledged event is lost",
            bool(told) and bool(still_reads) and whole_s <= 20,
            f"{count - LOAD:,} events were there {whole_s:.1f} s after space was. It said: {told}",
        )


async def videos_on_a_full_disk(disk: Path) -> Promises:
    def prepare(folder: Path) -> None:
        (disk / "jetstream").mkdir()
        (folder / "jetstream").symlink_to(disk / "jetstream")

    picture = io.BytesIO()
    Image.new("RGB", (512, 512)).save(picture, "PNG")
    image = picture.getvalue()
    large = {"params": {"video": "noise"}, "format": "gif", "size": 512, "frames": 24}
    async with (
        running("--model", SPEC, "--no-ledger", "--max-wait", "60", prepare=prepare) as stack,
        mutoscope.connect(stack.facts.nats_url) as client,
    ):

        def runs(job_id: str) -> int:
            return stack.log.count(f"Job {job_id!r} took")

        async def outcome(job_id: str, image: bytes = image, **fields: Any) -> str:
            try:
                return (
                    f"{len((await client.animate(image, '', job_id=job_id, **fields)).video):,} B"
                )
            except mutoscope.JobError as error:
                return f"{error.code}: {error.message}"

        with filled(disk, 2_000_000):
            refused = asyncio.create_task(outcome("refused", **large))
            status, reply = await stack.post(image, job_id="http", **large)
            yield Promise(
                "With the bus's disk full, a large video reaches its HTTP caller, with a warning",
                status == 200 and "would run as a new job" in str(reply["warnings"]),
                f"{status}, {reply.get('warnings') or reply.get('error')}",
            )
            told = await refused
            yield Promise(
                "A caller on the bus is told the cause, and each job runs once",
                told.startswith("overloaded: The video") and runs("refused") == runs("http") == 1,
                f"{runs('refused')} and {runs('http')} runs. It said: {told}",
            )
            told, small = await outcome("picture", image + bytes(8_000_000)), await outcome("small")
            yield Promise(
                "A large picture is refused with the cause, and its client's next job runs",
                told.startswith("overloaded: The picture") and small.endswith(" B"),
                f"{small}, after {told}",
            )
            kept = asyncio.create_task(outcome("kept", **large))

            async def has_run() -> bool:
                return runs("kept") > 0

            await time_until(has_run, 60)
            await asyncio.sleep(2)
        stack.kill("nats")  # 2.9.10 never lets go of the stream's lock
        told = await kept
        yield Promise(
            "A video that waits for JetStream arrives once that is back, and has run once",
            told.endswith(" B") and runs("kept") == 1,
            f"{runs('kept')} runs, {told}",
        )


def flips(store: Path) -> Iterator[Promise]:
    load_events(events.loadable(0, LOAD), store, "t", user="user", time="time")
    first = {path for path in store.rglob("*") if path.is_file()}
    load_events(events.loadable(LOAD, 1000), store, "t")
    forget(store, "t", ["nobody"])
    rng, outcomes, older = Random(0), Counter[str](), Counter[bool]()
    for path in sorted(path for path in store.rglob("*") if path.is_file() and path.stat().st_size):
        for _ in range(FLIPS):
            holds(opened := Store.open(store), LOAD + 1000)
            with flipped(path, rng.randrange(8 * path.stat().st_size)):
                time.sleep(0.1)
                for reader in (opened, Store.open(store)):
                    try:
                        outcomes["right" if holds(reader, LOAD + 1000) else "wrong"] += 1
                    except mutoscope.MutoscopeError as error:
                        outcomes[
                            "an error"
                            if "damaged" in str(error) or "format" in str(error)
                            else repr(error)
                        ] += 1
                if path not in first and path.name != "notes.json":
                    older[holds(Store.open(store), LOAD, version=1)] += 1
    yield Promise(
        "A flipped bit gives a clear error or the right history, to open readers and to new ones",
        "an error" in outcomes and outcomes.keys() <= {"an error", "right"},
        tally(outcomes.elements()),
    )
    yield Promise(
        "The version before a damaged segment still reads",
        set(older) == {True},
        f"{older[True]} of {older.total()} times",
    )


@contextmanager
def flipped(path: Path, bit: int) -> Iterator[None]:
    with path.open("r+b", buffering=0) as file:
        (byte,) = os.pread(file.fileno(), 1, bit // 8)
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit % 8]), bit // 8)
        try:
            yield
        finally:
            os.pwrite(file.fileno(), bytes([byte]), bit // 8)


async def trial() -> Promises:
    """The disk fills under each kind of write, and bits flip in each of a table's files."""
    with small_disk() as disk:
        yield changes_on_a_full_disk(disk)
    for part in ("store", "jetstream"):
        with small_disk() as disk:
            yield await events_on_a_full_disk(disk, part)
    with small_disk() as disk:
        async for promise in videos_on_a_full_disk(disk):
            yield promise
    with tempfile.TemporaryDirectory() as folder:
        for promise in flips(Path(folder)):
            yield promise
