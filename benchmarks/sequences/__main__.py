"""`make bench-sequences`. It needs Linux, and about 30 GB of disk."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.report import draw_bars
from benchmarks.sequences import cold, data, groups, hedging, live, loads, scans, service

PARTS = (
    "peers",
    "cold",
    "memory",
    "ladder",
    "groups",
    "service",
    "hedging",
    "live",
    "shards",
    "disk",
    "load",
    "daily",
    "scale",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--events", type=int, default=30_000_000)
parser.add_argument("--peers", default=sys.executable, help="the Python that has Lance")
parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the data here, for another run")
parser.add_argument("--chart", metavar="FILE")
given = parser.parse_args()
sys.stdout.reconfigure(line_buffering=True)

with tempfile.TemporaryDirectory(prefix="bench-", dir=".") as temporary:  # /tmp may be memory
    folder = (given.keep or Path(temporary)).absolute()
    folder.mkdir(exist_ok=True)
    if not (folder / "rows.parquet").exists():
        data.prepare(folder, given.events)
    if not (folder / "store" / "once").exists():
        loads.load_once(folder)
    print(f"{given.events:,} events, in batches of {data.BATCH}. Median (quartiles) of the rounds.")
    if "peers" in given.only:
        speeds = scans.peers(folder, given.peers)
        if given.chart:
            bars = {name: [speed / 1000] for name, speed in speeds.items()}
            draw_bars(
                bars, [], "thousand rows a second: last 2,000 events, warm, one core", given.chart
            )
    for part, measure in {
        "cold": lambda: cold.from_disk(folder, given.peers),
        "memory": lambda: cold.past_memory(folder, given.peers, given.events),
        "ladder": lambda: scans.ladder(folder),
        "groups": lambda: groups.measure(folder),
        "service": lambda: service.measure(folder),
        "hedging": lambda: hedging.measure(folder),
        "live": lambda: live.measure(folder),
        "shards": lambda: subprocess.check_call(
            [sys.executable, "-m", f"{__package__}.shards", folder]
        ),
        "disk": lambda: loads.disk(folder, given.events),
        "load": lambda: loads.speed(folder),
        "daily": lambda: scans.daily(folder, given.events),
        "scale": lambda: loads.scale(folder, given.events),
    }.items():
        if part in given.only:
            measure()
