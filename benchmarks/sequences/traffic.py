"""The live benchmark's other processes: a steady sender of events, and a bare responder."""

import asyncio
import sys
import time
from pathlib import Path

import msgspec
import nats
import numpy as np
import uvloop

from benchmarks.sequences import data

BATCH, ECHO = 1000, "bench.echo"


def batches(users: np.ndarray, how_many: int) -> list[list[dict[str, object]]]:
    """Events of now, for the table's own users."""
    rng, now_us = np.random.default_rng(), time.time_ns() // 1000
    size = how_many * BATCH
    columns = {
        "user": rng.choice(users, size).tolist(),
        "time": np.datetime_as_string(
            (now_us + np.arange(size)).view("M8[us]"), "us", "UTC"
        ).tolist(),
        "item": rng.integers(data.ITEMS, size=size).tolist(),
        "action": rng.integers(4, size=size).tolist(),
        "watched_ms": rng.integers(600_000, size=size).tolist(),
        "price": (rng.integers(100, 10_000, size=size) / 100).tolist(),
    }
    events = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [events[at : at + BATCH] for at in range(0, size, BATCH)]


async def send(url: str, folder: str, per_s: str) -> None:
    users = data.load(Path(folder), "users")
    bus, due_s = await nats.connect(url), time.monotonic()
    print(flush=True)
    while True:
        body = msgspec.json.encode({"events": batches(users, 1)[0]})
        reply = await bus.request("mutoscope.v1.events.t", body, 10)
        due_s += BATCH / float(per_s)
        if b"accepted" not in reply.data or time.monotonic() > due_s + 1:
            sys.exit(f"The events were refused, or taken too slowly: {reply.data!r}")
        await asyncio.sleep(due_s - time.monotonic())


async def echo(url: str, size_bytes: str) -> None:
    bus, answer = await nats.connect(url), bytes(int(size_bytes))

    async def on_request(message: nats.aio.msg.Msg) -> None:
        await bus.publish(message.reply, answer)

    await bus.subscribe(ECHO, cb=on_request)
    await bus.flush()
    await bus.flush()
    print(flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run({"send": send, "echo": echo}[sys.argv[1]](*sys.argv[2:]))
