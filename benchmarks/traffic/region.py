"""One region of the supercluster, inside a network namespace that has nothing but loopback.

Its only ways out are Unix sockets in the shared folder. It runs until its input closes.
"""

import asyncio
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import uvloop

from benchmarks.traffic.live import MODEL
from benchmarks.traffic.relay import Relay
from mutoscope.stack.nats_server import find_nats_server

INFRA = Path(__file__).parents[2] / "infra" / "supercluster"
GATEWAY_PORTS = {"ireland": 7221, "frankfurt": 7222, "virginia": 7223}
HOST, CLIENT_PORT, WORKERS = "127.0.0.1", 4222, 4


async def main(region: str, folder: Path) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    servers = []  # uvloop closes a Unix server that nothing refers to
    for name, port in (("client", CLIENT_PORT), ("gateway", GATEWAY_PORTS[region])):
        inward = Relay(partial(asyncio.open_connection, HOST, port))
        servers.append(await asyncio.start_unix_server(inward.accept, folder / f"{name}-{region}"))
    for other in GATEWAY_PORTS.keys() - {region}:
        outward = Relay(partial(asyncio.open_unix_connection, folder / f"wire-{region}-{other}"))
        await asyncio.start_server(outward.accept, HOST, GATEWAY_PORTS[other])
    os.environ.update(
        REGION=region,
        GATEWAY_PORT=str(GATEWAY_PORTS[region]),
        MUTOSCOPE_NATS_URL=f"nats://{HOST}:{CLIENT_PORT}",
        MUTOSCOPE_REGION=region,
        MUTOSCOPE_MODEL=MODEL,
        MUTOSCOPE_CONFIG=str(INFRA / "regions.toml"),
    )
    (home := folder / region).mkdir()
    subprocess.Popen([find_nats_server(), "--config", INFRA / "nats.conf"], cwd=home)
    await asyncio.sleep(1)
    for service in ("gateway", "router", "aggregator", *["worker"] * WORKERS):
        subprocess.Popen([sys.executable, "-m", "mutoscope", "run", service])
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    os.setpgid(0, 0)
    try:
        uvloop.run(main(sys.argv[1], Path(sys.argv[2])))
    finally:
        os.killpg(0, signal.SIGKILL)
