import math
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest
from benchmarks.traffic import simulated
from benchmarks.traffic.live import ideal_queue
from benchmarks.traffic.simulated import JOB_S, SIX, summary
from hypothesis import given, settings
from hypothesis import strategies as st

from mutoscope.errors import MutoscopeError
from mutoscope.tools.simulation import sizing
from mutoscope.tools.simulation.fleet import MECHANISMS, Bounds, Fleet, QuickTier
from mutoscope.tools.simulation.simulator import Simulator
from mutoscope.tools.simulation.summary import SERVED, summarise
from mutoscope.tools.simulation.trace import Trace
from mutoscope.tools.simulation.workload import Arrival, Workload
from mutoscope.traffic.config import Config


def test_with_no_wait_it_agrees_with_erlangs_loss_formula():
    lost = 1.0
    for workers in range(1, 9):
        lost = 7.2 * lost / (workers + 7.2 * lost)
    assert summary([0.9], 8, without="wait").served == pytest.approx(1 - lost, abs=0.01)


def test_at_ninety_percent_it_serves_as_many_as_an_ideal_queue():
    fates, workers = simulated.fates([0.9], 8, jobs=10_000)
    ideal = ideal_queue(sorted(fate.arrival for fate in fates), 8, JOB_S, 2 * JOB_S)
    assert summarise(fates, workers).served >= ideal.served - 0.005


def test_overload_stays_quick_and_spares_high_jobs():
    cut, uncut = (summary([1.5], 8, without=off, jobs=6000) for off in ("", "cut"))
    assert cut.utilisation > 0.99 and cut.refusal_s.p90 < 0.1 * JOB_S
    assert cut.latency_s.p50 < 0.6 * uncut.latency_s.p50
    assert summary([1.5], 8, high=1 / 3, jobs=6000).priorities["high"].served >= 0.995


@pytest.mark.parametrize("job_s", [10, 300])
def test_overload_leaves_no_worker_of_a_small_fleet_idle(job_s):
    assert summary([1.5], 4, [job_s], jobs=1500).utilisation > 0.98


def test_a_mix_of_short_and_long_jobs_is_served():
    assert summary([0.9], 8, [10] * 9 + [120], foreseeable=True, jobs=8000).served > 0.99


@pytest.mark.parametrize("foreseeable", [True, False])
@pytest.mark.parametrize(("loads", "workers"), [([1.05], 8), ([1.4, 1.1, 0.8], 4)])
def test_refusals_are_prompt_however_long_the_jobs(foreseeable, loads, workers):
    assert summary(loads, workers, [10, 120], "", foreseeable, jobs=2000).refusal_s.p90 < 2


def test_a_quick_tier_serves_an_overload_with_nearly_as_much_full_quality_as_can_be():
    got = summary([1.5], 8, [60], quick=QuickTier(0.25), jobs=3000)
    limit = (1 / got.load - 0.25) / 0.75
    assert got.served >= 0.999 and got.full_quality >= max(limit - 0.015, 0.5)
    assert summary([0.6], 8, [60], quick=QuickTier(0.25), jobs=1000).full_quality > 0.99


def test_quick_jobs_do_not_hide_an_overload_from_the_table_and_room_elsewhere_comes_first():
    got = summary([1.5, 0.5, 0.3], 4, [60], quick=QuickTier(0.25), jobs=2000)
    assert got.served == 1 and got.full_quality > 0.95 and got.regions["r0"].at_home < 0.7


def test_uneven_regions_serve_nearly_all_near_home_under_a_table_that_stands_still():
    rates = {f"r{i}": load * 4 / JOB_S for i, load in enumerate(SIX)}
    simulator, tables = Simulator(fleet := Fleet(workers=dict.fromkeys(rates, 4), job_s=JOB_S)), []
    simulator.on_table = lambda _, table: tables.append([r["model"].shares for r in table.values()])
    fates = simulator.run(Workload(rates=rates, seconds=[JOB_S], jobs=12_000).arrivals())
    got = summarise(fates, fleet.workers)
    assert got.served >= 0.999 and got.at_home >= got.home_limit - 0.08
    assert sum(a != b for a, b in pairwise(tables[1000:])) < len(tables[1000:]) / 100
    assert summary(SIX, 4, without="table spill", jobs=4000).served < 0.93


def test_a_spike_passes_at_once_where_probing_multiplies_it():
    ours, probing = (simulated.spike(0.7, without, 30) for without in ("", simulated.BASELINE))
    assert simulated.recovery(ours) <= 5
    assert ours[:, 2].max() < 1.5 and probing[:, 2].max() > 8


@settings(max_examples=25)
@given(
    workers=st.lists(st.integers(0, 4), min_size=1, max_size=4),
    without=st.frozensets(st.sampled_from(MECHANISMS)),
    rate=st.floats(0.1, 20),
    seed=st.integers(0, 99),
)
def test_any_fleet_answers_each_job_once_on_the_workers_it_has(workers, without, rate, seed):
    fleet = Fleet(workers={f"r{i}": n for i, n in enumerate(workers)}, job_s=1, without=without)
    fleet = replace(fleet, quick=QuickTier(0.3, 0.5))
    rates = dict.fromkeys(fleet.workers, rate)
    workload = Workload(rates=rates, seconds=[0.2, 1, 3], jobs=150, high=0.2, low=0.2, seed=seed)
    fates, again = (Simulator(fleet, seed).run(workload.arrivals(), foreseeable=True) for _ in "12")
    assert fates == again
    assert sorted(fate.arrival for fate in fates) == list(workload.arrivals())
    running, changes = Counter(), []
    for fate in (fate for fate in fates if fate.outcome == SERVED):
        end_s = fate.arrival.at_s + fate.latency_s - 0.025 * (fate.region != fate.arrival.region)
        changes += [(end_s - fate.work_s + 1e-6, 1, fate.region), (end_s, -1, fate.region)]
    for _, change, region in sorted(changes):
        running[region] += change
        assert running[region] <= fleet.workers[region]


def test_an_autoscaled_fleet_goes_from_zero_and_back_and_pays_for_its_start():
    fleet = Fleet(workers={"a": 0}, job_s=60, start_s=600, autoscale={"a": Bounds(0, 9)})
    simulator = Simulator(fleet)
    fates = simulator.run([Arrival(s, "a", 60) for s in (1, 500, 700, 50_000)], until_s=60_000)
    assert [fate.outcome == SERVED for fate in fates] == [False, False, True, False]
    census = simulator.census
    assert census.workers == [0, 1, 0, 1, 0] and census.starts == 2
    # Until the job ends at 760 s, then the hold of an hour, then the autoscaler's own delay.
    assert census.gpu_hours(49_000) * 3600 == pytest.approx(760 + 3600 + 30, abs=45)


def test_preempted_workers_are_paid_for_and_do_nothing_while_they_load():
    fleet = Fleet(workers={"a": 8}, job_s=5, start_s=60, preemptions=10)
    simulator, jobs = Simulator(fleet), Workload(rates={"a": 2}, seconds=[5], duration_s=1800)
    got = summarise(simulator.run(jobs.arrivals()), fleet.workers, simulator.census)
    assert got.gpu_hours == pytest.approx(4, rel=0.01) and got.starts == pytest.approx(40, rel=0.3)
    assert got.utilisation == pytest.approx(math.exp(-10 * 60 / 3600), abs=0.06)


@settings(max_examples=10)
@given(st.integers(0, 2), st.integers(0, 3), st.sampled_from([0, 10]), st.integers(0, 99))
def test_workers_that_come_and_go_lose_no_job_and_keep_their_bounds(least, more, preemptions, seed):
    bounds = dict.fromkeys("ab", Bounds(least, least + more))
    fleet = Fleet(
        workers=dict.fromkeys("ab", least), job_s=60, start_s=20, preemptions=preemptions,
        autoscale=bounds, config=Config(hold_s=30),
    )  # fmt: skip
    jobs = Workload(rates={"a": 0.03, "b": 0.01}, seconds=[10, 110], jobs=40, seed=seed)
    fates = (simulator := Simulator(fleet, seed)).run(jobs.arrivals(), until_s=5000)
    assert sorted(fate.arrival for fate in fates) == list(jobs.arrivals())
    census = simulator.census
    assert min(census.workers) == census.workers[-1] == 2 * least
    assert sum(fate.work_s for fate in fates) <= 3600 * census.gpu_hours(5000)


@pytest.mark.parametrize(
    ("shape", "thirds"),
    [({}, [1, 1, 1]), ({"pattern": "ramp", "peak": 2}, [1 / 3, 1, 5 / 3]),
     ({"pattern": "spike", "peak": 5, "spike_s": 5}, [1, 3, 1])],
)  # fmt: skip
def test_each_pattern_has_its_rate(shape, thirds):
    arrivals = Workload(rates={"a": 300}, seconds=[1], duration_s=30, **shape).arrivals()
    counts = Counter(int(arrival.at_s // 10) for arrival in arrivals)
    assert [counts[i] / 3000 for i in range(3)] == pytest.approx(thirds, rel=0.07)


def test_a_traces_peak_busiest_stretch_and_growth():
    trace = Trace([0, 100, 101, 102, 200, 300], [9, 1, 1, 1, 3, 3], list("abbbab"))
    assert trace.peak_rates(10) == pytest.approx({"a": 0.3, "b": 0.1})
    assert trace.busiest(10) == trace.busiest(jobs=3) == Trace([0, 1, 2], [1, 1, 1], list("bbb"))
    assert Counter(trace.grown(3, 10, Random(0)).regions) == {"a": 6, "b": 12}


def test_a_planned_fleet_meets_its_target_and_a_smaller_one_does_not(monkeypatch):
    monkeypatch.setattr(sizing, "JOBS", 0)  # this target needs 3,000, and the floor only costs time
    need = sizing.Need(rates={"a": 6, "b": 3}, seconds=[0.5, 1.5], success=0.99, latency_s=2.5)
    plan = sizing.plan(need)

    def meets(workers):
        jobs = Workload(rates=need.rates, seconds=need.seconds, jobs=6000, seed=7).arrivals()
        got = summarise(Simulator(Fleet(workers=workers, job_s=1)).run(jobs), workers)
        return got.served >= need.success and got.latency_s.p95 <= need.latency_s

    whole, spared = plan.all_regions.gpus, plan.one_region_lost.gpus
    assert meets(whole) and not meets(whole | {"a": whole["a"] - 2})
    assert meets(spared | {"a": 0}) and meets(spared | {"b": 0})
    with pytest.raises(MutoscopeError, match="work alone"):
        sizing.plan(sizing.Need(rates={"a": 1}, seconds=[5], success=0.99, latency_s=4))
