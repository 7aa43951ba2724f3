"""The limits of a batch of events and of a scan, from both sides."""

import asyncio
import resource
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import aiohttp
import msgspec
import numpy as np

import mutoscope
from chaos import events
from chaos.limits import CAP_BYTES, REFUSAL_S
from chaos.promise import Promise, Promises
from chaos.stack import Memory, running
from mutoscope.sequences import Store, load_events

EVENTS = 4_000_000


async def measured(pid: int, call: Callable[[], Awaitable[object]]) -> tuple[str, float, str]:
    """What the refusal said, if there was one; the time; and that with the process's memory."""
    memory, start_s, said = Memory(pid), time.monotonic(), ""
    try:
        await call()
    except mutoscope.MutoscopeError as error:
        said = str(error)
    took_s = time.monotonic() - start_s
    return said, took_s, f"{took_s * 1000:.0f} ms, +{memory.peak_mb - memory.before_mb:.0f} MB"


async def trial() -> Promises:
    """Batches and scans pass each limit, or have ten times the usual size, with 1.5 GB to spare."""
    async with running("--workers", "0", "--no-ledger") as stack:
        log, url = events.loadable(0, EVENTS), stack.facts.admin_nats_url
        await asyncio.to_thread(load_events, log, url, "t", user="user", time="time")
        (gateway,), (store,) = stack.pids("gateway"), stack.pids("store")

        async def post(body: bytes) -> None:
            async with stack.http.post(
                "/v1/tables/t/events", data=aiohttp.BytesPayload(body)
            ) as reply:
                if reply.status != 200:
                    raise mutoscope.MutoscopeError((await reply.json())["error"]["message"])

        def batch(count: int) -> Callable[[], Awaitable[None]]:
            return partial(post, msgspec.json.encode({"events": events.sendable(0, count)}))

        def scan(count: int, **options: object) -> Callable[[], Awaitable[object]]:
            users = np.arange(count) % events.USERS
            return partial(asyncio.to_thread, table.scan, users, columns=["time", "n"], **options)

        with Store.connect(url) as opened:
            table = opened.table("t")
            await scan(2000, last=2000)()
            for pid in (gateway, store):  # the limit also counts what is reserved, and never used
                reserved_kb = (
                    Path(f"/proc/{pid}/status").read_text().partition("VmData:")[2].split()[0]
                )
                resource.prlimit(
                    pid, resource.RLIMIT_DATA, (1024 * int(reserved_kb) + CAP_BYTES,) * 2
                )
            for text, pid, usual, tenfold in (
                ("A batch of 1,000 events, and of 10,000,", gateway, batch(1000), batch(10_000)),
                (
                    "A scan of 256 users' last 2,000, and of 2,560,",
                    store,
                    scan(256, last=2000),
                    scan(2560, last=2000),
                ),
            ):
                *_, small, large = [await measured(pid, each) for each in (tenfold, usual, tenfold)]
                yield Promise(
                    f"{text} is served", not small[0] + large[0], f"{small[2]}; then {large[2]}"
                )
            for text, pid, cause, call in (
                ("A batch of 10,001 events", gateway, "number of events", batch(10_001)),
                ("A batch of 9 MB", gateway, "bytes", partial(post, b" " * 9_000_000)),
                (
                    "A batch of 3 million values",
                    gateway,
                    "commas",
                    partial(post, b"[" + b"1," * 3_000_000),
                ),
                (
                    "A batch 7 million deep",
                    gateway,
                    "nested",
                    partial(post, b'{"events":[{"n":' + b"[" * 7_000_000),
                ),
                ("A scan of 400 million values", store, "too large", scan(100_000)),
                (
                    "The same with a filter",
                    store,
                    "too large",
                    scan(100_000, where={"item": [f"item {n}" for n in range(500)]}),
                ),
                ("A scan of 5 million users", store, "users", scan(5_000_000, last=1)),
            ):
                said, took_s, figure = await measured(pid, call)
                holds = cause in said and took_s < REFUSAL_S
                yield Promise(
                    f"{text} is refused within {REFUSAL_S:g} s", holds, f"{figure}. {said}"
                )
        yield Promise("No process died", "Restarting it." not in stack.log, "as the log has it")
