"""Both jobs at once, for long enough that a leak would show."""

import asyncio
import os
import shlex
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from datetime import timedelta
from itertools import count
from pathlib import Path
from statistics import median

import aiohttp

import mutoscope
from chaos import events, model
from chaos.promise import Promise, Promises
from chaos.stack import Stack, running
from chaos.traffic import PICTURE, tally
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, load_events, retain
from mutoscope.stack import nats_server

DURATION_S, SAMPLE_EVERY_S, BATCH = 1800.0, 5.0, 200
EARLY, LATE = (1 / 3, 1 / 2), (5 / 6, 1)  # before that, the tables and buckets are still filling
ALLOWED = {"MB": (1.1, 15), "open files": (1.1, 5), "subscriptions": (1.0, 5), "ms": (1.5, 2)}

Series = defaultdict[tuple[str, str], list[tuple[float, float]]]


async def trial() -> Promises:
    """For 30 minutes: jobs, background jobs, live events, serving reads, epochs and trims."""
    series, faults, port = Series(list), Counter[str](), nats_server.choose_port(0)
    flags = ("--workers", "2", "--model", model.SPEC, "--record", "jobs", "--keep", "60")
    with tempfile.TemporaryDirectory() as programs:
        # The server counts its subscriptions only on a monitoring port, which a stack leaves off.
        real = shlex.quote(nats_server.find_nats_server())
        (wrapper := Path(programs, "nats-server")).write_text(
            f'#!/bin/sh\nexec {real} -m {port} "$@"\n'
        )
        wrapper.chmod(0o700)
        async with running(*flags, PATH=f"{programs}:{os.environ['PATH']}") as stack:
            await soak(stack, port, series, faults)
            restarts = stack.log.count("Restarting it.")
    done = {name: len(points) for (name, unit), points in series.items() if unit == "ms"}
    yield Promise(
        "Nothing fails, and no process dies",
        not faults and not restarts,
        f"{tally(Counter(done).elements())}; failed: {tally(faults.elements()) or 'none'}",
    )
    for unit, (share, margin) in ALLOWED.items():
        pairs = {
            name: [
                median(v for at, v in points if a <= at / DURATION_S <= b) for a, b in (EARLY, LATE)
            ]
            for (name, its_unit), points in series.items()
            if its_unit == unit
        }
        yield Promise(
            f"From minutes 10-15 to 25-30, no median of {unit} passes {share:g} times + {margin}",
            all(late <= share * early + margin for early, late in pairs.values()),
            ", ".join(f"{name} {early:.4g} to {late:.4g}" for name, (early, late) in pairs.items()),
        )


async def soak(stack: Stack, port: int, series: Series, faults: Counter[str]) -> None:
    url, log = stack.facts.admin_nats_url, events.loadable(0, 20_000)
    await asyncio.to_thread(load_events, log, url, "t", user="user", time="time")
    await asyncio.to_thread(retain, url, "t", age=timedelta(minutes=3), tokens=timedelta(minutes=2))
    start_s = time.monotonic()

    async def repeat(name: str, every_s: float, call: Callable[[int], Awaitable[object]]) -> None:
        for number in count():
            if (began_s := time.monotonic()) - start_s > DURATION_S:
                return
            try:
                await call(number)
            except mutoscope.MutoscopeError as error:
                faults[f"{name}: {error}"] += 1
            if name:
                series[name, "ms"].append((began_s - start_s, 1000 * (time.monotonic() - began_s)))
            await asyncio.sleep(began_s + every_s - time.monotonic())

    async def sample(_: int) -> None:
        at_s = time.monotonic() - start_s
        for service in dict.fromkeys(process.service for process in stack.facts.processes):
            folder = Path("/proc", str(stack.pids(service)[0]))
            own_kb = (folder / "status").read_text().partition("RssAnon:")[2].split()[0]
            series[service, "MB"].append((at_s, int(own_kb) * 1024 / 1e6))
            if service != "postgres":  # whose user is another
                series[service, "open files"].append((at_s, len(list((folder / "fd").iterdir()))))
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}/subsz") as reply:
            series["bus", "subscriptions"].append((at_s, (await reply.json())["num_subscriptions"]))

    async def over_http(number: int, headers: dict[str, str] | None = None) -> None:
        status, answer = await stack.post(PICTURE, headers, user=number % 50)
        if status >= 300:
            raise mutoscope.MutoscopeError(answer["error"]["message"])

    def train(_: int) -> None:
        with Store.connect(stack.facts.reader_nats_url) as own:
            rows = (
                events.loadable(0, 2560)
                .select(["user"])
                .append_column("time", [[time.time()] * 2560])
            )
            list(JoinedDataset(own.table("t"), rows, last=200, connector=True))

    async with mutoscope.connect(stack.facts.nats_url) as client:
        with Store.connect(stack.facts.reader_nats_url) as store:
            table = store.table("t")
            await asyncio.gather(
                repeat("", SAMPLE_EVERY_S, sample),
                repeat("jobs on the bus", 0.47, lambda n: client.animate(PICTURE, "", user=n % 50)),
                repeat("jobs over HTTP", 0.53, over_http),
                repeat("background jobs", 3, lambda n: over_http(n, {"Prefer": "respond-async"})),
                repeat(
                    "batches",
                    0.2,
                    lambda n: client.send_events("t", events.sendable(n * BATCH, BATCH)),
                ),
                repeat(
                    "serving reads",
                    0.1,
                    lambda n: asyncio.to_thread(table.scan, [n % events.USERS], last=200),
                ),
                repeat("epochs", 5, lambda n: asyncio.to_thread(train, n)),
            )
