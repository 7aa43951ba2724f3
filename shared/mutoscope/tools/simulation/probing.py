"""The simulator's baseline: probe workers at random for a free one, with quick retries."""

from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import count
from random import Random

from mutoscope.tools.simulation.fleet import Fleet
from mutoscope.tools.simulation.summary import SERVED, Fate
from mutoscope.tools.simulation.workload import Arrival

RETRIES = 10
PAUSE_JOB_TIMES = 0.02
# A probe carries the picture, and a busy worker must read it to say no. So probes slow the very
# workers that they wait for, which brings more probes.
PROBE_JOB_TIMES = 0.002


def probe(fleet: Fleet, arrivals: Iterable[Arrival], seed: int = 0) -> list[Fate]:
    rng, order = Random(f"fleet {seed}"), count()
    regions = [region for region, workers in fleet.workers.items() for _ in range(workers)]
    free_s = [0.0] * len(regions)
    running: dict[int, tuple[Arrival, int]] = {}
    retries: list[tuple[float, int, Arrival, int]] = []
    fates: list[Fate] = []

    def finish(worker: int) -> None:
        job, probes = running.pop(worker)
        latency_s = free_s[worker] - job.at_s
        fates.append(Fate(job, SERVED, latency_s, regions[worker], job.seconds, probes))

    def ask(now_s: float, job: Arrival, probes: int) -> None:
        worker = rng.randrange(len(regions))
        round_trip_s = fleet.config.distance_ms(job.region, regions[worker]) / 1000
        if free_s[worker] <= now_s:
            if worker in running:
                finish(worker)
            free_s[worker], running[worker] = now_s + round_trip_s + job.seconds, (job, probes)
            return
        free_s[worker] += PROBE_JOB_TIMES * fleet.job_s
        now_s += round_trip_s
        if probes > RETRIES:
            fates.append(Fate(job, "overloaded", now_s - job.at_s, offers=probes))
        else:
            heappush(retries, (now_s + PAUSE_JOB_TIMES * fleet.job_s, next(order), job, probes + 1))

    def retry_until(until_s: float) -> None:
        while retries and retries[0][0] <= until_s:
            now_s, _, job, probes = heappop(retries)
            ask(now_s, job, probes)

    for arrival in arrivals:
        retry_until(arrival.at_s)
        ask(arrival.at_s, arrival, 1)
    retry_until(float("inf"))
    for worker in list(running):
        finish(worker)
    return fates
