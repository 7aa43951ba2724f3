"""One message that is lost, late or repeated, at the worst moment."""

from itertools import count
from random import Random

import pytest

from jobs import ATTEMPT, give, inspected, offered, outwait
from mutoscope.protocol.internal import (
    Assignment,
    Demand,
    Load,
    Offer,
    Outcome,
    Receipt,
    Refusal,
    Route,
    Routes,
    Start,
    Supply,
)
from mutoscope.protocol.public import Problem
from mutoscope.traffic.aggregation import Aggregation
from mutoscope.traffic.claims import Claims
from mutoscope.traffic.config import Config
from mutoscope.traffic.job import Plan, Probe, Read, Reply, Send, Swap
from mutoscope.traffic.liveness import Probed
from mutoscope.traffic.matchmaker import Assign, Matchmaker
from mutoscope.traffic.steering import Steering

FULL = Refusal(Problem("overloaded", "Full.", 1.0))


def idle_worker(name="w"):
    claims = Claims(name, "m", map(str, count()).__next__)
    claims.claim()
    return claims


def assign(claims, work):
    return claims.accept(Assignment(ATTEMPT, claims.report(1, 0).claim_id), work, 0)


def test_a_late_heartbeat_does_not_undo_a_newer_claim():
    matchmaker, claims = Matchmaker(), idle_worker()
    assign(claims, "work")
    busy = claims.report(1, 0)
    claims.free(ATTEMPT, True, 1)
    for report in (claims.report(1, 1), busy):
        matchmaker.report(report, 1)
    assert matchmaker.has_idle("m")


def test_a_worker_that_is_assigned_an_attempt_again_keeps_the_first_and_claims_afresh():
    claims = idle_worker()
    assign(claims, "first")
    claims.free(ATTEMPT, True, 1)
    spent = claims.report(1, 1).claim_id
    assert assign(claims, "second") and claims.held == {ATTEMPT: "first"}
    assert claims.report(1, 1).claim_id not in (None, spent)


def test_workers_that_claim_but_cannot_hear_do_not_hold_a_job_for_ever():
    matchmaker, deaf = Matchmaker(max_wait_s=0), [idle_worker(name) for name in "ab"]
    for claims in deaf:
        matchmaker.report(claims.report(1, 0), 0)
    (action,), now_s = matchmaker.offer(Offer(ATTEMPT, "m"), 0), 0
    while isinstance(action, Assign):
        now_s += 1
        assert now_s < 7
        for claims in deaf:
            matchmaker.report(claims.report(1, now_s), now_s)
        (action,) = matchmaker.declined(action, now_s, gone=True)
    assert action.refusal.problem.code == "overloaded"


def test_of_a_start_and_a_refusal_the_first_counts():
    started, refused = offered(), offered()
    assert started.on_start(Start(ATTEMPT, "w"), 0)
    assert give(started, Receipt("router", FULL)) == Probe("w")
    assert refused.on_outcome(Outcome(ATTEMPT, "router", refusal=FULL), 0)
    assert not refused.on_start(Start(ATTEMPT, "w"), 0)


@pytest.mark.parametrize(("max_wait_s", "patience_s"), [(None, 5), (0, 0)])
def test_a_new_job_outwaits_a_routers_restart_unless_nothing_may_wait(max_wait_s, patience_s):
    def refused_at_s(now_s):
        job = offered(steering, now_s)
        while not isinstance(give(job, Probed.GONE, now_s), Reply):
            now_s = outwait(job, now_s)
        return now_s

    steering = Steering("eu", Config(), Random(0), 0)
    assert refused_at_s(0) == 0  # there has never been a router
    receipt, _ = Matchmaker(max_wait_s).receive("router", Offer(ATTEMPT, "m"), 1)
    give(offered(steering), receipt)
    assert refused_at_s(100) == pytest.approx(100 + patience_s, abs=0.25)
    assert refused_at_s(106) == 106


@pytest.mark.parametrize(("timed_out", "first"), [(True, "us"), (False, "eu")])
def test_only_a_router_that_costs_a_timeout_is_avoided_and_that_time_is_excused(timed_out, first):
    steering = Steering("eu", Config(), Random(0), 0)
    steering.learn(Routes("aggregator", {"m": Route({"eu": 1.0}, ["us"])}), 0)
    job, now_s = offered(steering), 1.0 * timed_out
    send = give(job, Probed.SILENT if timed_out else Probed.GONE, now_s)
    assert (send.region, send.offer.waited_s) == ("us", 0)
    assert offered(steering, now_s).region == first


def test_a_job_outwaits_the_workers_that_a_router_forgot_while_the_bus_was_away():
    matchmaker, job, now_s = Matchmaker(), offered(), 0.0
    matchmaker.cut_off(now_s)
    while now_s < 60 and isinstance(job.action, Send):
        give(job, matchmaker.receive("router", job.action.offer, now_s)[0], now_s)
        now_s = outwait(job, now_s)
    assert 1.5 < now_s < 2.5 and "No worker is ready" in job.action.ending.message


def test_a_region_with_idle_workers_is_spilled_to_whatever_its_rate_was():
    def spill(idle):
        aggregation = Aggregation(Config())
        for region, rate in (("eu", 4.0), ("us", 9.0)):
            supply = {"m": Supply(4, 0.0, 1.0, 2.0, idle)}
            aggregation.hear(Load(region, region, {"m": Demand(rate, {})}, supply, 1), 0)
        return aggregation.table(0)["eu"]["m"].spill

    assert (spill(idle=0), spill(idle=4)) == ([], ["us"])


def test_a_gateway_whose_write_arrived_twice_does_not_wait_for_itself():
    job, problem = inspected(job_id="id"), Problem("failed", "No.", None)
    mine = job.action.record
    assert give(job, None) == Read()
    assert give(job, (1, mine)) == Swap(mine, 1)
    assert isinstance(give(job, 2), Plan)
    last = give(job, problem)
    assert (last.revision, last.record.seed, last.record.problem) == (2, 7, problem)
    assert give(job, 3) == Reply(problem)
