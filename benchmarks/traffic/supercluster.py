"""Three regions on a NATS supercluster, each in a network namespace, with delay between them."""

import asyncio
import base64
import io
import os
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import permutations
from pathlib import Path

import uvloop
from PIL import Image

import mutoscope
from benchmarks.traffic.live import MODEL, UNEVEN, describe, workload
from benchmarks.traffic.region import GATEWAY_PORTS, HOST, INFRA, WORKERS
from benchmarks.traffic.relay import Relay
from mutoscope.bus.connection import open_connection
from mutoscope.protocol.public import AnimateRequest
from mutoscope.tools.load.sender import Sender
from mutoscope.tools.load.target import Target
from mutoscope.tools.simulation.summary import Fate, summarise
from mutoscope.traffic.config import parse_config

REGIONS = HOME, NEAR, FAR = tuple(GATEWAY_PORTS)
FLEET = dict.fromkeys(REGIONS, WORKERS)
CUT_S = 30


class Supercluster:
    def __init__(self) -> None:
        self.wires: dict[tuple[str, str], Relay] = {}
        self.urls: dict[str, str] = {}

    async def start(self, folder: Path, stack: AsyncExitStack) -> None:
        config = parse_config((INFRA / "regions.toml").read_text(), "regions.toml")
        for start, end in permutations(REGIONS, 2):
            connect = partial(asyncio.open_unix_connection, folder / f"gateway-{end}")
            wire = self.wires[start, end] = Relay(connect, config.distance_ms(start, end) / 2000)
            server = await asyncio.start_unix_server(wire.accept, folder / f"wire-{start}-{end}")
            stack.callback(server.close)
        log = stack.enter_context((folder / "log").open("w"))
        for region in REGIONS:
            door = Relay(partial(asyncio.open_unix_connection, folder / f"client-{region}"))
            server = await asyncio.start_server(door.accept, HOST, 0)
            self.urls[region] = f"nats://{HOST}:{server.sockets[0].getsockname()[1]}"
            inside = [sys.executable, "-m", "benchmarks.traffic.region", region, folder]
            command = ["unshare", "--map-root-user", "--net", *inside]
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log))
        until_s = time.monotonic() + 40
        while not await self.is_whole():
            if time.monotonic() > until_s:
                sys.exit(f"The supercluster did not start:\n{(folder / 'log').read_text()[-4000:]}")
            await asyncio.sleep(1)

    async def is_whole(self) -> bool:
        with suppress(mutoscope.MutoscopeError):
            async with mutoscope.connect(self.urls[HOME]) as client:
                tables = [p.regions for p in await client.status() if p.service == "aggregator"]
            return [{row.region: row.workers for row in each} for each in tables] == [FLEET] * 3
        return False

    async def send(self, loads: dict[str, float], job_s: float, **bounds) -> list[Fate]:
        """Each region's callers are connected to its own server."""
        arrivals = workload(loads, WORKERS, job_s, **bounds)
        request = AnimateRequest(prompt="", image=Target(MODEL, {}, [], 0).picture(), timeout_s=60)

        async def from_region(region: str) -> list[Fate]:
            async with await open_connection(self.urls[region], "load") as nats:
                sender = Sender(nats, request, False)
                await sender.run(
                    [each for each in arrivals if each.region == region], lambda _: None
                )
            return sender.fates

        return [fate for each in await asyncio.gather(*map(from_region, loads)) for fate in each]

    async def watch_one_job(self, side: int, pin: bool = False) -> None:
        """Our client always gives a job_id. A side of 1,800 px makes a picture of 9.7 MB."""
        Image.frombytes("RGB", (side, side), os.urandom(3 * side**2)).save(
            file := io.BytesIO(), "BMP"
        )
        for wire in self.wires.values():
            wire.tapped = [bytearray(), bytearray()]
        async with mutoscope.connect(self.urls[HOME], region=HOME) as client:
            animation = await client.animate(
                picture := file.getvalue(), "", pin=pin, priority="high"
            )
        await asyncio.sleep(0.5)
        crossed = b"".join(way for wire in self.wires.values() for way in wire.tapped)
        for wire in self.wires.values():
            wire.tapped = None
        print(
            f"  A picture of {len(picture):,} bytes, served in {animation.region}: "
            f"{len(crossed):,} bytes crossed. Among them the picture: {holds(crossed, picture)}, "
            f"the video: {holds(crossed, animation.video)}. {' '.join(animation.warnings)}",
            flush=True,
        )

    async def drain(self, *flags: str) -> None:
        command = [sys.executable, "-m", "mutoscope", "drain", HOME, *flags]
        environment = os.environ | {"MUTOSCOPE_NATS_URL": self.urls[HOME]}
        await asyncio.to_thread(subprocess.run, command, env=environment, check=True)

    def connect(self, region: str, is_connected: bool) -> None:
        for ends, wire in self.wires.items():
            if region in ends:
                (wire.is_open.set if is_connected else wire.is_open.clear)()


def holds(traffic: bytes, file: bytes) -> bool:
    """Whether the end of the file is there, as it is or as base64."""
    return any(each in traffic for each in (file[-60:-12], base64.b64encode(file)[-80:-16]))


async def main(jobs: int) -> None:
    async with AsyncExitStack() as stack:
        cluster = Supercluster()
        await cluster.start(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        loads = dict(zip(REGIONS, UNEVEN, strict=True))
        for _ in range(2):
            job_s = summarise(await cluster.send(loads, 1, duration_s=8), FLEET).job_s
        print(f"Jobs from {HOME}, on an idle fleet:")
        for side in (500, 1800):
            await cluster.watch_one_job(side)
        print("To show that the tap would see them, with the region drained:", flush=True)
        await cluster.drain()
        await cluster.watch_one_job(1800)
        await cluster.drain("--undo")
        print(describe(summarise(await cluster.send(loads, job_s, jobs=jobs), FLEET)), flush=True)

        loads = {HOME: 1.1, NEAR: 0.4, FAR: 0.4}
        sending = asyncio.create_task(cluster.send(loads, job_s, duration_s=3 * CUT_S))
        for is_connected in (False, True):
            await asyncio.sleep(CUT_S)
            if is_connected:
                print(f"With {NEAR} cut off, and the job pinned:")
                await cluster.watch_one_job(1800, pin=True)
            cluster.connect(NEAR, is_connected)
        fates = await sending
        for i, name in enumerate(("Before the cut", "During it", "After it")):
            part = [fate for fate in fates if fate.arrival.at_s // CUT_S == i]
            got, ran = summarise(part, FLEET), [f.region for f in part if f.arrival.region == HOME]
            served = ", ".join(
                f"{region} {each.served:.1%}" for region, each in got.regions.items()
            )
            print(
                f"{name}, {got.jobs} jobs. Served: {served}. Slowest {got.latency_s.max:.1f} s. "
                f"{HOME}'s ran in {dict(zip(REGIONS, map(ran.count, REGIONS), strict=True))}. "
                f"{got.errors or ''}"
            )


def run(jobs: int) -> None:
    uvloop.run(main(jobs))
