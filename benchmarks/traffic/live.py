"""A live stack beside an ideal queue and the simulator, all three given the same arrivals."""

import tempfile
from heapq import heapreplace
from pathlib import Path
from statistics import fmean

import mutoscope
from benchmarks.report import running_stack
from mutoscope.protocol.public import AnimateRequest
from mutoscope.tools.load.sender import send_all
from mutoscope.tools.load.target import Target
from mutoscope.tools.simulation.fleet import Fleet
from mutoscope.tools.simulation.simulator import Simulator
from mutoscope.tools.simulation.summary import SERVED, Fate, Summary, summarise
from mutoscope.tools.simulation.workload import Arrival, Workload
from mutoscope.traffic.config import Config

MODEL = "sleep:0.4"
UNEVEN = (1.25, 0.8, 0.5)  # each region's load: 85% overall
CASES = (  # each region's load, its workers, the share of high jobs, and --max-wait
    ((0.9,), 8, 0, None),
    ((1.5,), 8, 0, None),
    ((1.5,), 8, 1 / 3, None),
    (UNEVEN, 4, 0, None),
    ((0.9,), 8, 0, 0),
    ((1.5,), 8, 0, 0),
)


def ideal_queue(arrivals: list[Arrival], workers: int, job_s: float, wait_s: float) -> Summary:
    """One queue that costs nothing, and knows when each worker will be free."""
    free_s, fates = [0.0] * workers, []
    for arrival in arrivals:
        if (start_s := max(free_s[0], arrival.at_s)) - arrival.at_s <= wait_s:
            heapreplace(free_s, start_s + job_s)
            fates.append(Fate(arrival, SERVED, start_s + job_s - arrival.at_s, work_s=job_s))
        else:
            fates.append(Fate(arrival, "overloaded", 0.0))
    return summarise(fates, {"": workers})


def workload(loads: dict[str, float], workers: int, job_s: float, **more) -> list[Arrival]:
    rates = {region: load * workers / job_s for region, load in loads.items()}
    arrivals = list(Workload(rates=rates, seconds=[job_s], **more).arrivals())
    # So that the load is the one named, and not only on average over seeds.
    stretch = len(arrivals) / sum(rates.values()) / arrivals[-1].at_s
    return [each._replace(at_s=each.at_s * stretch) for each in arrivals]


def describe(got: Summary) -> str:
    refusal = f"{got.refusal_s.p90 / got.job_s:.3f}" if got.refusal_s else "-"
    high = got.priorities.get("high")
    median, p99 = got.latency_s.p50 / got.job_s, got.latency_s.p99 / got.job_s
    return (
        f"{got.jobs:,} jobs of {got.job_s:.3f} s at {got.load:.1%} load: {got.served:.2%} served, "
        f"{got.utilisation:.1%} use, {got.at_home:.1%} at home of {got.home_limit:.1%}. In job "
        f"times: median {median:.2f}, p99 {p99:.2f}, refusal p90 {refusal}. "
        f"{f'High: {high.served:.2%}. ' if high else ''}{got.errors or ''}"
    )


def run(jobs: int, numbers: list[int]) -> None:
    for number in numbers:
        run_case(jobs, *CASES[number])


def run_case(jobs: int, shares: tuple, workers: int, high: float, max_wait_s: float | None) -> None:
    loads = {f"r{i}": load for i, load in enumerate(shares)}
    flags = ["--model", MODEL, "--regions", ",".join(loads), "--workers", str(workers)]
    flags += [] if max_wait_s is None else ["--max-wait", str(max_wait_s)]
    with (
        tempfile.TemporaryDirectory() as data,
        running_stack(Path(data), *flags) as stack,
        mutoscope.connect_blocking(stack.nats_url) as client,
    ):
        target = Target.of(client.status(), MODEL)
        request = AnimateRequest(prompt="", image=target.picture())

        def send(arrivals: list[Arrival]) -> Summary:
            sender = send_all(stack.nats_url, request, False, arrivals, lambda *_: None)
            return summarise(sender.fates, target.workers)

        for jobs_each in (3, 25):  # a worker's first job is slower
            job_s = send(
                workload(loads, workers, 0.41, jobs=jobs_each * workers * len(loads))
            ).job_s
        arrivals = workload(loads, workers, job_s, jobs=jobs, high=high)
        got = send(arrivals)
        held_s = fmean(each.job_s for process in client.status() for each in process.load)
    wait_s = 2 * got.job_s if max_wait_s is None else max_wait_s
    ideal = ideal_queue(arrivals, got.workers, got.job_s, wait_s)
    config = Config(default_round_trip_ms=0)
    fleet = Fleet(workers=target.workers, job_s=held_s, config=config, max_wait_s=max_wait_s)
    simulated = Simulator(fleet).run(each._replace(seconds=held_s) for each in arrivals)
    print(f"Loads {shares}, {workers} workers each, {high:.0%} high, --max-wait {max_wait_s}")
    print(f"  live:      {describe(got)}")
    print(f"  simulated: {describe(summarise(simulated, target.workers))}")
    print(f"  ideal queue: {ideal.served:.2%} served", flush=True)
