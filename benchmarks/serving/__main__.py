"""`make bench-serving`. It needs Linux."""

import argparse
import sys
from statistics import median

import uvloop

from benchmarks.report import draw_bars
from benchmarks.serving import empty, loads, router
from benchmarks.serving.systems import JOB_S, PEER_SETTINGS, litserve, ours

PARTS = ("empty", "90", "150", "kills", "router")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--peers", default=sys.executable, help="the Python that has LitServe")
parser.add_argument("--setting", type=int, help="LitServe's HTTP processes. By default, its best.")
parser.add_argument("--jobs", type=int, default=1500, help="in a round")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--chart", metavar="FILE")
given = parser.parse_args()
sys.stdout.reconfigure(line_buffering=True)


def best_setting() -> int:
    speeds = {}
    for setting in PEER_SETTINGS:
        with litserve(given.peers, 0, setting) as peer:
            speeds[setting] = uvloop.run(empty.highest(peer))[0]
    tried = ", ".join(f"{speed:,.0f} with {setting}" for setting, speed in speeds.items())
    print(f"LitServe's empty jobs a second, by its HTTP processes: {tried}")
    return max(speeds, key=speeds.__getitem__)


if parts := [part for part in PARTS if part in given.only and part != "router"]:
    setting, bars = given.setting or best_setting(), {}
    for part in parts:
        seconds = 0 if part == "empty" else JOB_S
        with ours(seconds) as stack, litserve(given.peers, seconds, setting) as peer:
            both = {"Mutoscope": stack, "LitServe": peer}
            if part == "empty":
                uvloop.run(empty.compare(both))
            elif part == "kills":
                uvloop.run(loads.with_kills(both, given.jobs))
            else:
                got = uvloop.run(loads.at_load(both, int(part) / 100, given.jobs, given.rounds))
                for name, rounds in got.items():
                    median_s = median(each.latency_s.p50 for each in rounds)
                    bars[f"{part}% load: {name}"] = [1000 * median_s]
    if given.chart and bars:
        draw_bars(bars, [], f"median latency in ms, for jobs of {1000 * JOB_S:.0f} ms", given.chart)
if "router" in given.only:
    uvloop.run(router.measure())
