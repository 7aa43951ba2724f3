"""The simulated targets, and what each mechanism buys."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np

from mutoscope.tools.load.traces import Columns, read_trace
from mutoscope.tools.simulation import sizing
from mutoscope.tools.simulation.fleet import MECHANISMS, Fleet, QuickTier
from mutoscope.tools.simulation.probing import probe
from mutoscope.tools.simulation.simulator import Simulator
from mutoscope.tools.simulation.summary import SERVED, Fate, Summary, summarise
from mutoscope.tools.simulation.workload import Workload

JOB_S, JOBS = 5.0, 30_000
SIX = (1.3, 1.15, 0.9, 0.75, 0.6, 0.4)  # each region's load: 85% overall
BASELINE = "probing"
BEFORE, SPIKE, AFTER = 20, 10, 30  # job times


def fates(
    loads: Sequence[float],
    workers: int,
    seconds: Sequence[float] = (JOB_S,),
    without: str = "",
    foreseeable: bool = False,
    quick: QuickTier | None = None,
    **shape,
) -> tuple[list[Fate], dict[str, int]]:
    job_s = fmean(seconds)
    rates = {f"r{i}": load * workers / job_s for i, load in enumerate(loads)}
    workload = Workload(rates=rates, seconds=seconds, **{"jobs": JOBS} | shape)
    off = frozenset(without.split()) - {BASELINE}
    fleet = Fleet(workers=dict.fromkeys(rates, workers), job_s=job_s, without=off, quick=quick)
    if without == BASELINE:
        return probe(fleet, workload.arrivals(), workload.seed), fleet.workers
    simulator = Simulator(fleet, workload.seed)
    return simulator.run(workload.arrivals(), foreseeable=foreseeable), fleet.workers


def summary(*arguments, **more) -> Summary:
    return summarise(*fates(*arguments, **more))


def spike(load: float, without: str, seeds: int) -> np.ndarray:
    """For each job time: the share served, the mean latency in job times, and offers a job."""
    steps = defaultdict(list)
    for seed in range(seeds):
        shape = {"duration_s": (BEFORE + SPIKE + AFTER) * JOB_S, "spike_s": SPIKE * JOB_S}
        for fate in fates([load], 8, without=without, pattern="spike", peak=5, seed=seed, **shape)[
            0
        ]:
            steps[int(fate.arrival.at_s / JOB_S)].append(fate)
    return np.array([
        [
            fmean(fate.outcome == SERVED for fate in step),
            fmean(fate.latency_s / JOB_S for fate in step if fate.outcome == SERVED),
            fmean(fate.offers for fate in step),
        ]
        for _, step in sorted(steps.items())
    ])  # fmt: skip


def recovery(curve: np.ndarray) -> int:
    """Job times from the spike's end until the share served is within two points of what it was
    before, and the latency within 15%, for three job times running.
    """
    served, latency, _ = curve[BEFORE // 2 : BEFORE].mean(0)
    after = curve[BEFORE + SPIKE :]
    is_normal = (after[:, 0] >= served - 0.02) & (after[:, 1] <= 1.15 * latency)
    return next((i for i in range(AFTER - 3) if is_normal[i : i + 3].all()), AFTER)


def run(trace_file: Path | None) -> None:
    for seed in range(3):
        six = summary(SIX, 4, seed=seed)
        print(
            f"6 regions of 4: {six.served:.2%} served, "
            f"{six.at_home:.1%} at home of {six.home_limit:.1%}."
        )
    for load in (0.7, 0.9):
        print(
            f"A spike from {load:.0%} load: "
            f"normal {recovery(spike(load, '', 200))} job times after."
        )
    start_s = time.perf_counter()
    loads = np.linspace(0.5, 1.3, 20).tolist()
    large = summary(loads, 50, jobs=float("inf"), duration_s=3600)
    took_s = time.perf_counter() - start_s
    print(
        f"1,000 workers for an hour: {large.jobs:,} jobs, "
        f"{large.served:.2%} served, in {took_s:.0f} s."
    )
    mix = [2.0, 5.0, 5.0, 20.0]
    needs = [
        sizing.Need(rates={"a": 3, "b": 1, "c": 0.5}, seconds=mix, success=0.999, latency_s=24)
    ]
    if trace_file:
        seconds = read_trace(trace_file, Columns()).seconds
        served = [summary([0.9], 8, seconds, seed=seed).served for seed in range(3)]
        print(f"Durations from {trace_file.name}: {', '.join(f'{s:.2%}' for s in served)} served.")
        needs.append(
            sizing.Need(rates={"a": 1, "b": 0.4}, seconds=seconds, success=0.99, latency_s=90)
        )
    for need in needs:
        check_plan(need)


def check_plan(need: sizing.Need) -> None:
    plan = sizing.plan(need)
    print(f"A plan for {need.success:.1%} served and a p95 of {need.latency_s} s, on fresh seeds:")
    whole, spared = plan.all_regions.gpus, plan.one_region_lost.gpus
    largest = max(whole, key=whole.get)
    for name, workers in (
        ("as planned", whole),
        ("two GPUs fewer", whole | {largest: whole[largest] - 2}),
        ("planned for a loss, and with it", spared | {largest: 0}),
    ):
        jobs = Workload(rates=need.rates, seconds=need.seconds, jobs=60_000, seed=99).arrivals()
        got = summarise(Simulator(Fleet(workers=workers, job_s=plan.job_s), 99).run(jobs), workers)
        print(f"  {name}, {workers}: {got.served:.2%}, {got.latency_s.p95:.1f} s")


def long_jobs() -> None:
    for seed in range(5):
        got = summary([1.5], 8, [60], quick=QuickTier(0.25), seed=seed)
        print(
            f"A quick tier at {got.load:.1%} load: {got.served:.2%} served, "
            f"{got.full_quality:.1%} at full quality of a possible {(4 / got.load - 1) / 3:.1%}, "
            f"median {got.latency_s.p50:.0f} s, p99 {got.latency_s.p99:.0f} s.",
            flush=True,
        )
    print("10 s and 120 s jobs: the share served, and the refusal p90 of the worst of three seeds.")
    print("| Durations | Regions | 90% load | 110% | 150% |")
    for is_known, (shares, workers) in product((True, False), (([1], 8), ([1.25, 1, 0.75], 4))):
        cells = []
        for load in (0.9, 1.1, 1.5):
            loads = [load * share for share in shares]
            runs = [
                summary(loads, workers, [10, 120], "", is_known, seed=seed, jobs=20_000)
                for seed in range(3)
            ]
            p90_s = max(each.refusal_s.p90 for each in runs)
            cells.append(f"{fmean(each.served for each in runs):.1%}, {p90_s:.1f} s")
        kind = "Predictable" if is_known else "Unpredictable"
        print(f"| {kind} | {len(shares)} of {workers} | {' | '.join(cells)} |", flush=True)


def mechanisms(chart: str | None) -> None:
    print(
        "| Without | 90% load: served | 10 s and 120 s jobs: served | refusal p90 "
        "| 150%: use | median | `high` served | 6 regions: served | at home | offers a job "
        "| Spike: offers a job | recovery |"
    )
    curves = {}
    names = [name for name in MECHANISMS if name != "quick"]  # no fleet here has that tier
    for without in ("", *names, "table spill", BASELINE):
        steady = summary([0.9], 8, without=without)
        mixed = summary([0.9], 8, [10, 120], without, foreseeable=True)
        over = summary([1.5], 8, without=without)
        high = summary([1.5], 8, without=without, high=1 / 3).priorities["high"]
        six = summary(SIX, 4, without=without)
        curve = curves[without] = spike(0.7, without, 100)
        print(
            f"| {without or 'nothing'} | {steady.served:.2%} | {mixed.served:.1%} "
            f"| {mixed.refusal_s.p90:.1f} s "
            f"| {over.utilisation:.1%} | {over.latency_s.p50 / JOB_S:.2f} | {high.served:.1%} "
            f"| {six.served:.2%} | {six.at_home:.1%} | {six.offers_per_job:.2f} "
            f"| {curve[BEFORE : BEFORE + SPIKE, 2].mean():.2f} | {recovery(curve)} |",
            flush=True,
        )
    if chart:
        draw_spike(
            {"Mutoscope": curves[""], "Probing, with quick retries": curves[BASELINE]}, chart
        )


def draw_spike(curves: dict[str, np.ndarray], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": path})
    figure, panels = pyplot.subplots(1, 3, figsize=(9, 2.9), layout="constrained")
    titles = ("Share served", "Mean latency, in job times", "Offers or probes for each job")
    for i, (axes, title) in enumerate(zip(panels, titles, strict=True)):
        for name, curve in curves.items():
            axes.plot(np.arange(len(curve)) + 0.5, curve[:, i], label=None if i else name)
        axes.axvspan(
            BEFORE, BEFORE + SPIKE, color="0.9", zorder=0, label=None if i else "The spike"
        )
        axes.set(title=title, xlabel="job times", ylim=0, xlim=(10, 50))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})
