from heapq import heappop, heappush
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mutoscope.protocol.internal import Attempt, Offer, Report
from mutoscope.traffic.matchmaker import Assign, Matchmaker, Refuse
from mutoscope.traffic.recalls import Recall

JOB_S = 60.0


def offer(job, **more):
    return Offer(Attempt("g", str(job), 1), "m", **more)


def claim(worker, claim_id, **more):
    return Report(worker, "m", str(claim_id), JOB_S, **more)


def busy(worker, busy_s, background=True, resumable=True, job_s=JOB_S):
    return Report(worker, "m", None, job_s, busy_s, background=background, resumable=resumable)


def hearing(*reports, max_wait_s=None):
    matchmaker = Matchmaker(max_wait_s)
    for report in reports:
        assert matchmaker.report(report, 0) == []
    return matchmaker


def recalled(actions):
    assert all(isinstance(action, Recall) for action in actions)
    return [action.worker for action in actions]


def test_each_waiting_job_recalls_one_resumable_worker_at_once():
    matchmaker = hearing(busy("a", 50), busy("b", 30), busy("c", 40, resumable=False))
    assert [recalled(matchmaker.offer(offer(n), 0)) for n in range(3)] == [["b"], ["a"], []]
    assert matchmaker.expire(0.1) == []


def test_a_worker_that_is_nearly_free_spares_a_recall_unless_it_overruns():
    matchmaker = hearing(busy("a", 10), busy("b", 59.7, background=False))
    assert matchmaker.offer(offer(1), 0) == matchmaker.expire(0.3) == []
    assert recalled(matchmaker.expire(0.6)) == ["a"]
    matchmaker = hearing(busy("a", 10), busy("b", 70, background=False))
    assert recalled(matchmaker.offer(offer(1), 0)) == ["a"]


def test_a_worker_is_recalled_as_soon_as_it_becomes_resumable():
    matchmaker = hearing(busy("a", 40, resumable=False))
    assert matchmaker.offer(offer(1), 0) == []
    assert recalled(matchmaker.report(busy("a", 41), 1)) == ["a"]


@pytest.mark.parametrize(("busy_s", "workers"), [(25, ["a"]), (35, [])])
def test_work_is_thrown_away_only_to_save_a_longer_wait(busy_s, workers):
    matchmaker = hearing(busy("a", busy_s, resumable=False))
    assert recalled(matchmaker.offer(offer(1), 0)) == workers


@pytest.mark.parametrize("max_wait_s", [0, 3, None])
@pytest.mark.parametrize(("job_s", "step_s"), [(1, 15), (300, 280)])
def test_a_job_outwaits_the_step_of_the_worker_that_it_recalled(max_wait_s, job_s, step_s):
    matchmaker = hearing(busy("a", 0, job_s=job_s), max_wait_s=max_wait_s)
    assert recalled(matchmaker.offer(offer(1), 0)) == ["a"]
    for now_s in range(1, step_s):
        assert matchmaker.report(busy("a", now_s, background=False, job_s=job_s), now_s) == []
        assert matchmaker.expire(now_s) == []
    assert matchmaker.report(claim("a", 2), step_s)[0].offer == offer(1)


def test_a_lost_recall_is_repeated_and_a_report_that_crossed_it_is_ignored():
    matchmaker = hearing(busy("a", 20), busy("b", 10))
    assert recalled(matchmaker.offer(offer(1), 0)) == ["b"]
    assert matchmaker.report(busy("b", 10.01), 0.01) == []
    assert recalled(matchmaker.report(busy("b", 11), 1)) == ["b"]
    assert matchmaker.report(busy("b", 12, background=False), 2) == matchmaker.expire(2) == []


def test_a_job_whose_recalled_worker_leaves_recalls_another_or_is_refused():
    matchmaker = hearing(busy("a", 20), busy("b", 10), max_wait_s=0)
    assert recalled(matchmaker.offer(offer(1), 0)) == ["b"]
    matchmaker.report(Report("b", "m", None, JOB_S, leaving=True), 1)
    assert recalled(matchmaker.expire(1)) == ["a"]
    matchmaker.report(Report("a", "m", None, JOB_S, leaving=True), 2)
    assert [type(action) for action in matchmaker.expire(2)] == [Refuse]


def test_a_router_that_loses_its_recalled_worker_to_another_takes_the_others():
    matchmaker = hearing(busy("a", 20), busy("b", 10), busy("c", 30))
    assert recalled(matchmaker.offer(offer(1), 0)) == ["b"]
    matchmaker.report(busy("a", 20.1, background=False), 0.1)
    (assign,) = matchmaker.report(claim("b", 2), 0.5)
    assert matchmaker.declined(assign, 0.5, gone=False) == []
    assert matchmaker.report(claim("a", 2), 0.9)[0].offer == offer(1)


def test_a_resumed_job_holds_up_the_queue_only_for_what_it_has_left():
    def starts_behind(done_s):
        matchmaker = hearing(busy("a", 30, background=False), max_wait_s=50)
        assert matchmaker.offer(offer(1, done_s=done_s), 0) == []
        return matchmaker.offer(offer(2), 0) == []

    assert starts_behind(45) and not starts_behind(35)


@pytest.mark.parametrize(("load_s", "wait_s"), [(5, 60), (200, 400)])
def test_a_job_that_lost_its_worker_waits_for_a_replacement_to_load(load_s, wait_s):
    matchmaker = hearing(claim("a", 1, load_s=load_s), max_wait_s=10)
    matchmaker.forget_silent(10)
    assert matchmaker.offer(offer(1, rerun=True), 10) == matchmaker.expire(9 + wait_s) == []
    assert [type(action) for action in matchmaker.expire(10 + wait_s)] == [Refuse]


@given(
    max_wait_s=st.sampled_from([0, 5, None]),
    step_s=st.sampled_from([1, 15]),
    routers=st.integers(1, 3),
    offers=st.lists(st.tuples(st.floats(0, 4), st.integers(0, 2)), min_size=1, max_size=6),
)
def test_jobs_on_a_fleet_full_of_background_work_are_all_served(
    max_wait_s, step_s, routers, offers
):
    """Six workers stop at their next step, and every router hears them."""
    reports = {str(n): busy(str(n), 0) for n in range(6)}
    matchmakers = [hearing(*reports.values(), max_wait_s=max_wait_s) for _ in range(routers)]
    events, numbers, claims, stopped, waited_s = [], count(), set(), set(), {}

    def tell(report, now_s):
        for matchmaker in matchmakers:
            carry_out(matchmaker, matchmaker.report(report, now_s), now_s)

    def stop(worker, now_s):
        claims.add(worker)
        tell(claim(worker, 1), now_s)

    def recall(worker, now_s):
        if worker not in stopped:
            stopped.add(worker)
            tell(busy(worker, now_s, background=False), now_s)
            at(now_s + step_s - (now_s + int(worker) / 6) % step_s, stop, worker)

    def assign(matchmaker, action, now_s):
        if action.worker in claims:
            claims.remove(action.worker)
            job = int(action.offer.attempt.job)
            waited_s[job] = now_s - offers[job][0]
            matchmaker.accepted(action)
            tell(busy(action.worker, 0, background=False), now_s)
        else:
            carry_out(matchmaker, matchmaker.declined(action, now_s, gone=False), now_s)

    def carry_out(matchmaker, actions, now_s):
        for action in actions:
            assert not isinstance(action, Refuse)
            if isinstance(action, Assign):
                at(now_s + 0.001, assign, matchmaker, action)
            else:
                at(now_s + 0.001, recall, action.worker)

    def arrive(matchmaker, job, now_s):
        carry_out(matchmaker, matchmaker.offer(offer(job), now_s), now_s)

    def tick(matchmaker, now_s):
        carry_out(matchmaker, matchmaker.expire(now_s), now_s)

    def at(at_s, handle, *arguments):
        heappush(events, (at_s, next(numbers), handle, arguments))

    for matchmaker in matchmakers:
        matchmaker.routers = routers
        for number in range(100):
            at(number / 2, tick, matchmaker)
    for job, (at_s, router) in enumerate(offers):
        at(at_s, arrive, matchmakers[router % routers], job)
    while events:
        now_s, _, handle, arguments = heappop(events)
        handle(*arguments, now_s)
    assert len(waited_s) == len(offers)
    if routers == 1:
        assert len(stopped) == len(offers) and max(waited_s.values()) < step_s + 0.01


def test_a_job_has_only_its_own_wait_left_once_another_takes_the_worker_that_it_recalled():
    matchmaker = hearing(busy("a", 10), max_wait_s=100)
    assert recalled(matchmaker.offer(offer(1), 0)) == ["a"] and matchmaker.due_s(offer(1)) == 120
    matchmaker.offer(offer(2, rerun=True), 0)
    assert matchmaker.report(claim("a", 1), 1)[0].offer == offer(2, rerun=True)
    assert matchmaker.due_s(offer(1)) == 100
