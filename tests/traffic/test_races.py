"""One message that is lost, late or repeated, at the worst moment."""

from itertools import count
from random import Random

import pytest

from mutoscope.protocol.internal import (
    Assignment,
    Attempt,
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
from mutoscope.traffic.attempts import Attempts
from mutoscope.traffic.claims import Claims
from mutoscope.traffic.config import Config
from mutoscope.traffic.custody import Custody
from mutoscope.traffic.matchmaker import Assign, Matchmaker
from mutoscope.traffic.repeats import Record, run_once
from mutoscope.traffic.steering import Steering
from mutoscope.traffic.survey import Survey

ATTEMPT = Attempt("g", "job", 1)
FULL = Refusal(Problem("overloaded", "Full.", 1.0))


def idle_worker(name="w"):
    claims = Claims(name, "m", map(str, count()).__next__)
    claims.claim()
    return claims


def assign(claims, work):
    return claims.accept(Assignment(ATTEMPT, claims.report(1, 0).token), work, 0)


def offered(steering=None, now_s=0):
    itinerary = (steering or Steering("eu", Config(), Random(0), 0)).admit("m", "normal", False)
    custody = Custody(itinerary, Attempts(Attempt("g", "job", 0), "m", now_s))
    assert custody.next_move(now_s).offer.attempt == ATTEMPT
    return custody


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
    spent = claims.report(1, 1).token
    assert assign(claims, "second") and claims.held == {ATTEMPT: "first"}
    assert claims.report(1, 1).token not in (None, spent)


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
    assert started.on_start(Start(ATTEMPT, "w"))
    started.on_receipt(Receipt("router", FULL))
    assert started.to_follow == "w"
    assert refused.on_outcome(Outcome(ATTEMPT, "router", refusal=FULL))
    assert not refused.on_start(Start(ATTEMPT, "w"))


@pytest.mark.parametrize(("max_wait_s", "patience_s"), [(None, 5), (0, 0)])
def test_a_new_job_outwaits_a_routers_restart_unless_nothing_may_wait(max_wait_s, patience_s):
    def refused_at_s(now_s):
        custody = offered(steering, now_s)
        custody.on_no_receipt(now_s, timed_out=False)
        while move := custody.next_move(now_s):
            custody.on_no_receipt(now_s := now_s + move.step.delay_s, timed_out=False)
        return now_s

    steering = Steering("eu", Config(), Random(0), 0)
    assert refused_at_s(0) == 0  # there has never been a router
    receipt, _ = Matchmaker(max_wait_s).receive("router", Offer(ATTEMPT, "m"), 1)
    offered(steering).on_receipt(receipt)
    assert refused_at_s(100) == pytest.approx(100 + patience_s, abs=0.25)
    assert refused_at_s(106) == 106


@pytest.mark.parametrize(("timed_out", "first"), [(True, "us"), (False, "eu")])
def test_only_a_router_that_costs_a_timeout_is_avoided_and_that_time_is_excused(timed_out, first):
    steering = Steering("eu", Config(), Random(0), 0)
    steering.learn(Routes("aggregator", {"m": Route({"eu": 1.0}, ["us"])}), 0)
    custody, now_s = offered(steering), 1.0 * timed_out
    custody.on_no_receipt(now_s, timed_out=timed_out)
    step, offer = custody.next_move(now_s)
    assert (step.region, offer.waited_s) == ("us", 0)
    assert offered(steering, now_s).region == first


def test_a_job_outwaits_the_workers_that_a_router_forgot_while_the_bus_was_away():
    matchmaker, custody, now_s = Matchmaker(), offered(), 0.0
    matchmaker.cut_off(now_s)
    offer = Offer(ATTEMPT, "m")
    while now_s < 60:
        custody.on_receipt(matchmaker.receive("router", offer, now_s)[0])
        if not (move := custody.next_move(now_s)):
            break
        offer, now_s = move.offer, now_s + move.step.delay_s
    assert 1.5 < now_s < 2.5 and "No worker is ready" in custody.ending.message


def test_a_region_with_idle_workers_is_spilled_to_whatever_its_rate_was():
    def spill(idle):
        survey = Survey(Config())
        for region, rate in (("eu", 4.0), ("us", 9.0)):
            supply = {"m": Supply(4, 0.0, 1.0, 2.0, idle)}
            survey.hear(Load(region, region, {"m": Demand(rate, {})}, supply, 1), 0)
        return survey.table(0)["eu"]["m"].spill

    assert (spill(idle=0), spill(idle=4)) == ([], ["us"])


async def test_a_gateway_whose_write_arrived_twice_does_not_wait_for_itself():
    class Echoing:
        revision, record = 0, None

        async def read(self):
            return self.revision, self.record

        async def write(self, record, revision):
            assert revision == self.revision
            self.revision, self.record = revision + 1, record
            return self.revision if revision else None

    async def run(seed):
        return Problem("failed", f"Seed {seed}.", None)

    async def join(theirs):
        raise AssertionError(f"It waits for {theirs}.")

    ending = await run_once(slot := Echoing(), Record(1, "", 7, "g", "job"), run, join)
    assert ending == slot.record.problem == Problem("failed", "Seed 7.", None)
