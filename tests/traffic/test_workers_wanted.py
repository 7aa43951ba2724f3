import math
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mutoscope.protocol.internal import (
    Backlog,
    Drain,
    JobGroup,
    Load,
    ModelInfo,
    ModelTimes,
    Refusal,
    Routes,
    Supply,
)
from mutoscope.protocol.public import Problem
from mutoscope.traffic.aggregation import Aggregation
from mutoscope.traffic.config import Config
from mutoscope.traffic.steering import Steering

STATED = {"m": ModelTimes(stated_job_s=60, stated_start_s=300)}
GATEWAYS = st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("xyz")), min_size=1)


def gateway(name, region, *groups, ledger="x", default="m", age_s=0, times=STATED, **more):
    backlog = Backlog(ledger, list(groups), default, age_s)
    return Load(name, region, times=times, backlog=backlog, **more)


def router(region, workers, job_s, worked_s):
    supply = {"m": Supply(workers, worked_s, job_s, 1)} if workers else {}
    return Load(f"router-{region}", region, supply=supply, routers=1)


def rows(loads, aggregation=None, now_s=0):
    aggregation = aggregation or Aggregation(Config())
    for load in loads:
        aggregation.hear(load, now_s)
    aggregation.table(now_s)
    return aggregation.regions


def wanted(*arguments):
    return {row.region: row.workers_wanted for row in rows(*arguments) if row.model == "m"}


def time_to_clear(jobs, workers, job_s):
    return math.ceil(jobs / workers) * job_s if workers else math.inf


@given(GATEWAYS, st.data(), st.integers(1, 1000), st.randoms())
def test_each_background_job_counts_once_and_where_it_can_run(places, data, job_s, random):
    """A job is its ledger, its model, where it is pinned and the gateway that runs it."""
    jobs = Counter()
    for number, (region, ledger) in enumerate(places):
        kinds = st.tuples(st.sampled_from(["m", None]), st.booleans(), st.booleans())
        for (model, pin, runs), n in data.draw(st.dictionaries(kinds, st.integers(1, 40))).items():
            jobs[ledger, model, region if pin else None, str(number) if runs else None] += n
    times = {"m": ModelTimes(stated_job_s=job_s)}
    loads = [
        gateway(
            str(number), region, *(JobGroup(n, *k[1:]) for k, n in jobs.items() if k[0] == at),
            ledger=at, times=times if number == 0 or random.random() < 0.5 else {},
        )
        for number, (region, at) in enumerate(places)
    ]  # fmt: skip
    loads += [router(region, random.randrange(3), 1, 0) for region in dict(places)]
    found = rows(loads)
    assert found == rows(random.sample(loads, len(loads)))  # as another aggregator would hear them
    assert sum(row.background for row in found) == jobs.total()
    for row in found:
        least = most = 0
        for (ledger, _, pin, runner), n in jobs.items():
            tied_to = places[int(runner)][0] if runner else pin
            least += n * (tied_to == row.region)
            most += n * (tied_to in (None, row.region) and (row.region, ledger) in places)
        assert least <= row.background <= most
        workers, limit_s = int(row.workers_wanted), max(600, job_s)
        assert workers == row.workers_wanted <= row.background
        if row.background:
            assert time_to_clear(row.background, workers, job_s) <= limit_s
            assert time_to_clear(row.background, workers - 1, job_s) > limit_s


@given(st.lists(st.sampled_from("abcd"), min_size=1), st.integers(0, 500))
def test_more_gateways_and_regions_on_one_ledger_want_no_more_workers(regions, jobs):
    loads = [gateway(str(n), region, JobGroup(jobs, "m")) for n, region in enumerate(regions)]
    assert sum(wanted(loads).values()) == math.ceil(jobs / 10)


def test_waiting_jobs_count_where_workers_can_come():
    jobs = JobGroup(30, "m"), JobGroup(1, "m", pinned_to="away")
    loads = [
        gateway("1", "drained", *jobs, drain=Drain(1, True)),
        gateway("2", "untold", *jobs, times={}),
        gateway("3", "cold", *jobs),
        gateway("4", "warm", *jobs),
        router("warm", 1, 1, 0),
    ]
    assert wanted(loads) == {"away": 1, "cold": 1, "drained": 0, "untold": 0, "warm": 2}


def test_a_job_that_names_no_model_counts_for_one_default():
    loads = [gateway(name, name, JobGroup(1), default=name) for name in "mn"]
    assert [(row.region, row.model) for row in rows(loads) if row.background] == [("m", "m")]
    loads = [gateway(name, "a", JobGroup(1, leased_by="n"), default=name) for name in "mn"]
    assert [row.model for row in rows(loads) if row.background] == ["n"]


def test_the_latest_count_of_a_ledger_stands_and_outlasts_a_restart_of_its_gateways():
    aggregation = Aggregation(Config())
    cut_off = gateway("2", "a", JobGroup(90, "m"), age_s=20)
    assert wanted([gateway("1", "a", JobGroup(20, "m")), cut_off], aggregation) == {"a": 2}
    assert wanted([], aggregation, 30) == {"a": 2}
    assert wanted([], aggregation, 300) == {}


def test_a_measured_job_time_replaces_a_stated_one_and_is_kept_without_workers():
    aggregation, asks = Aggregation(Config()), gateway("1", "a", JobGroup(60, "m"))
    assert wanted([asks, router("a", 1, job_s=1, worked_s=0)], aggregation) == {"a": 6}
    assert wanted([asks, router("a", 1, job_s=200, worked_s=200)], aggregation, 1) == {"a": 20}
    assert wanted([asks, router("a", 0, 0, 0)], aggregation, 2) == {"a": 20}
    asks.times = {"m": ModelTimes(job_s=300, stated_job_s=60)}
    assert wanted([asks]) == {"a": 30}


def test_one_refused_request_wants_one_worker_until_that_could_have_done_it():
    aggregation, steering = Aggregation(Config()), Steering("a", Config(), Random(0), 0)
    steering.cold_starts.own |= STATED
    steering.admit("m", "normal", False)
    seen = [
        wanted([Load("1", "a", steering.take_demand(s), times=STATED)], aggregation, s)["a"]
        for s in range(1, 1100)
    ]
    assert set(seen[: 300 + 60 + 600]) == {1} and set(seen[1000:]) == {0}


def test_retry_after_is_the_start_up_time_that_is_left():
    steering = Steering("a", Config(), Random(0), 0)
    starts = steering.cold_starts

    def retry_after_s(now_s):
        refusal = Refusal(Problem("overloaded", "", 2), no_worker=True)
        way = steering.admit("m", "normal", False)
        way.begin(now_s)
        assert way.after_refusal("a", refusal, now_s) is None
        return way.refusal.problem.retry_after_s

    steering.learn(Routes("aggregator", {}, STATED), 0)
    assert (retry_after_s(0), starts.state("m", False, 0)) == (300, "cold")
    for load_s in (100, 5):
        starts.hear(ModelInfo("m", {}, loading=True, load_s=load_s), 100)
    assert (retry_after_s(101), starts.state("m", False, 101)) == (199, "loading")
    assert retry_after_s(110) == 300  # both died
    starts.hear(ModelInfo("m", {}, loading=True, load_s=400), 500)
    assert retry_after_s(500) == pytest.approx(40)
    starts.hear(ModelInfo("m", {}, load_s=420), 520)
    assert (retry_after_s(600), starts.state("m", False, 600)) == (420, "cold")
    steering.learn(Routes("aggregator", {}, {"m": ModelTimes(loading_s=20)}), 700)
    assert retry_after_s(701) == 399
