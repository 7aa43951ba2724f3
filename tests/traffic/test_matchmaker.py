import pytest
from hypothesis import given
from hypothesis import strategies as st

from mutoscope.protocol.internal import Attempt, Offer, Report, Shape
from mutoscope.traffic.costs import Costs, as_quick
from mutoscope.traffic.liveness import SILENCE_S, Liveness, Probed
from mutoscope.traffic.matchmaker import WORKER_SILENCE_S, Assign, Matchmaker, Refuse
from mutoscope.traffic.pool import Pool, Queued
from mutoscope.traffic.recalls import Recall

PRIORITIES = ("high", "normal", "low")


def offer(job, model="m", **more):
    return Offer(Attempt("g", str(job), 1), model, **more)


def claim(worker, token, model="m", **more):
    return Report(str(worker), model, str(token), expected_s=1.0, **more)


def kinds(actions):
    return [type(action) for action in actions]


def test_a_job_waits_if_two_job_times_will_do_and_is_refused_at_once_if_not():
    matchmaker = Matchmaker()
    matchmaker.report(claim("w", 1), 0)
    assert [kinds(matchmaker.offer(offer(n), 0)) for n in range(4)] == [[Assign], [], [], [Refuse]]
    assert matchmaker.report(claim("w", 2), 1)[0].offer == offer(1)
    (late,) = matchmaker.expire(2)
    assert late.offer == offer(2) and late.refusal.problem.retry_after_s > 0


def test_the_wait_follows_each_models_own_measured_time():
    matchmaker = Matchmaker()
    matchmaker.report(claim("a", 1, "quick", last_job_s=0.5), 0)
    matchmaker.report(claim("b", 1, "slow", last_job_s=90), 0)
    assert {m.model: m.max_wait_s for m in matchmaker.load()} == {"quick": 1, "slow": 180}
    assert matchmaker.offer(offer(1, "slow"), 0)[0].worker == "b"
    assert matchmaker.offer(offer(2, "slow"), 0) == []


def test_a_claim_that_is_heard_twice_is_spent_once():
    matchmaker = Matchmaker(max_wait_s=0)
    matchmaker.report(claim("w", 1), 0)
    assert kinds(matchmaker.offer(offer(1), 0)) == [Assign]
    matchmaker.report(claim("w", 1), 0)
    assert kinds(matchmaker.offer(offer(2), 0)) == [Refuse]


def test_a_job_passes_over_a_dead_worker_and_a_silent_one_is_forgotten():
    matchmaker = Matchmaker(max_wait_s=0)
    for worker in ("dead", "alive", "silent"):
        matchmaker.report(claim(worker, 1), 0)
    (first,) = matchmaker.offer(offer(1), 0)
    (second,) = matchmaker.declined(first, 0, gone=True)
    assert (first.worker, second.worker) == ("dead", "alive")
    matchmaker.forget_silent(WORKER_SILENCE_S)
    assert "No worker" in matchmaker.offer(offer(2), WORKER_SILENCE_S)[0].refusal.problem.message


def test_a_job_that_lost_its_worker_goes_first():
    matchmaker = Matchmaker()
    matchmaker.report(claim("w", 1), 0)
    for job in (offer(1), offer(2), offer(3), offer(4, rerun=True)):
        matchmaker.offer(job, 0)
    assert matchmaker.report(claim("w", 2), 1)[0].offer.attempt.job == "4"


def test_a_high_job_goes_first_and_the_lowest_is_refused_to_make_room():
    matchmaker = Matchmaker()
    matchmaker.report(claim("w", 1), 0)
    for job in (offer(1), offer(2, priority="low"), offer(3)):
        matchmaker.offer(job, 0)
    (crowded_out,) = matchmaker.offer(offer(4, priority="high"), 0)
    assert isinstance(crowded_out, Refuse) and crowded_out.offer.attempt.job == "2"
    order = [matchmaker.report(claim("w", n + 1), n)[0].offer.attempt.job for n in (1, 2)]
    assert order == ["4", "3"]


def test_a_worker_that_is_leaving_gets_no_job_and_its_waiting_jobs_move_on():
    matchmaker = Matchmaker()
    matchmaker.report(claim("w", 1), 0)
    matchmaker.offer(offer(1), 0)
    assert matchmaker.offer(offer(2, can_spill=True), 0) == []
    (moved,) = matchmaker.report(Report("w", "m", None, 1.0, leaving=True), 0)
    assert isinstance(moved, Refuse) and moved.offer.attempt.job == "2"


def test_a_new_shape_is_costed_from_its_size_frames_and_parameters():
    def true_s(size, frames, steps):
        return 0.5 + size**2 * frames * steps / 1e8

    costs = Costs()
    for size in (256, 512, 768):
        for frames, steps in ((24, 10), (48, 30), (96, 20), (24, 40)):
            costs.measure(Shape(size, frames, (("steps", steps),)), true_s(size, frames, steps))
    for size, frames, steps in ((640, 72, 25), (1024, 48, 50), (400, 48, 15)):
        estimate_s = costs.estimate_s(Shape(size, frames, (("steps", steps),)))
        assert estimate_s == pytest.approx(true_s(size, frames, steps), rel=0.05)


@given(
    max_wait_s=st.sampled_from([0, 0.5, 3]),
    events=st.lists(st.tuples(st.integers(-3, 2), st.floats(0, 0.7), st.booleans()), max_size=60),
)
def test_any_traffic_keeps_the_promises(max_wait_s, events):
    """A negative event is an offer, and any other a claim by that worker, which may decline."""
    matchmaker, now_s = Matchmaker(max_wait_s), 0.0
    waiting, claims = {}, set()

    def settle(actions, decline=False):
        for action in actions:
            if isinstance(action, Assign):
                claims.remove((action.worker, action.claim_id))  # a claim is spent once
                if decline:
                    settle(matchmaker.declined(action, now_s, gone=False))
                    continue
                matchmaker.accepted(action)
            del waiting[action.offer.attempt]  # a job is answered once

    for number, (event, pause_s, decline) in enumerate(events):
        now_s += pause_s
        settle(matchmaker.expire(now_s))
        if event < 0:
            waiting[offer(number).attempt] = now_s
            settle(matchmaker.offer(offer(number, priority=PRIORITIES[event]), now_s), decline)
        else:
            claims.add((str(event), str(number)))
            settle(matchmaker.report(claim(event, number), now_s), decline)
        (load,) = matchmaker.load()
        assert load.waiting == len(waiting) and not (load.idle and load.waiting)
        assert all(now_s < since_s + max_wait_s for since_s in waiting.values())


def test_each_tier_has_its_own_cost_and_a_quick_job_counts_in_full_toward_supply():
    matchmaker, small, large = Matchmaker(), Shape(256, 24), Shape(512, 24)
    jobs = [(small, 10), (large, 40), (as_quick(small), 2), (as_quick(small), 2)]
    for number, (shape, took_s) in enumerate(jobs):
        matchmaker.report(claim("w", number, last_job_s=took_s, shape=shape), 0)
    supply = matchmaker.take_supply()["m"]
    assert (supply.worked_s, supply.job_s) == (70, 17.5)
    matchmaker.report(claim("w", 9, has_quick_tier=True), 0)
    assignment = matchmaker.offer(offer(1, shape=large, quality="quick"), 0)[0].assignment()
    assert assignment.quick and assignment.shape == as_quick(large) != large
    assert assignment.expected_s == pytest.approx(8)


@given(
    max_wait_s=st.sampled_from([0, 0.5, None]),
    has_tier=st.lists(st.booleans(), min_size=3, max_size=3),
    events=st.lists(st.tuples(st.integers(-3, 2), st.floats(0, 0.4)), max_size=60),
)
def test_only_a_job_that_allows_it_runs_quick_and_only_when_workers_are_short(
    max_wait_s, has_tier, events
):
    """A negative event is an offer of that quality, and any other a claim by that worker."""
    matchmaker, now_s, is_short = Matchmaker(max_wait_s), 0.0, False
    for number, (event, pause_s) in enumerate(events):
        now_s += pause_s
        if event < 0:
            job = offer(number, quality=("best", "any", "quick")[event])
            actions = matchmaker.offer(job, now_s)
            is_short |= kinds(actions) != [Assign]
        else:
            actions = matchmaker.report(claim(event, number, has_quick_tier=has_tier[event]), now_s)
        for assign in (action for action in actions if isinstance(action, Assign)):
            quality, can = assign.offer.quality, has_tier[int(assign.worker)]
            if quality == "any" and can and is_short:
                continue
            assert assign.quick == (quality == "quick" and can)


def test_death_shows_at_once_and_a_freeze_only_after_a_silence():
    liveness = Liveness(0)
    assert not liveness.is_lost(Probed.HOLDS, 100)
    assert not liveness.is_lost(Probed.SILENT, 100 + SILENCE_S - 1)
    assert liveness.is_lost(Probed.SILENT, 100 + SILENCE_S)
    assert Liveness(0).is_lost(Probed.GONE, 0)


def test_a_missing_bus_says_nothing_of_a_process_until_the_outage_is_over():
    liveness = Liveness(0, outage_s=120)
    assert not any(liveness.is_lost(Probed.NO_BUS, now_s) for now_s in range(60))
    assert not liveness.is_lost(Probed.GONE, 61)  # it has yet to find the bus again
    assert liveness.is_lost(Probed.GONE, 63)
    assert Liveness(0, outage_s=120).is_lost(Probed.NO_BUS, 120)


def test_a_long_job_bears_a_longer_silence_and_one_to_be_adopted_ends_only_with_a_no():
    assert [Liveness(0, 300).is_lost(Probed.SILENT, now_s) for now_s in (29, 30)] == [False, True]
    orphan = Liveness(0, 60, 120, adopt=True)
    assert not orphan.is_lost(Probed.GONE, 100) and orphan.is_lost(Probed.LET_GO, 100)


def test_a_background_job_takes_only_an_idle_worker_and_never_waits():
    matchmaker = Matchmaker()
    matchmaker.report(claim("w", 1), 0)
    assert matchmaker.vacancy("m", 0).workers == 1
    assert [kinds(matchmaker.offer(offer(n, background=True), 0)) for n in (1, 2)] == [
        [Assign],
        [Refuse],
    ]
    assert matchmaker.offer(offer(3), 0.6) == []
    assert matchmaker.report(claim("w", 2), 1)[0].offer == offer(3)
    assert matchmaker.vacancy("m", 1) is None


def test_vacancies_are_spread_over_half_a_job_time_and_a_drained_region_has_none():
    matchmaker, started_s = Matchmaker(), []
    for worker in range(40):
        matchmaker.report(claim(worker, 1), 0)
    for tick in range(100):
        vacancy = matchmaker.vacancy("m", tick / 100)
        for _ in range(vacancy.workers if vacancy else 0):
            matchmaker.offer(offer(len(started_s), background=True), tick / 100)
            started_s.append(tick / 100)
    assert len(started_s) == 40 and started_s[-1] == pytest.approx(0.45, abs=0.02)
    matchmaker.report(claim(0, 2), 2)
    matchmaker.drained = True
    assert matchmaker.vacancy("m", 2) is None


@given(st.sampled_from([0, 0.5, None]), st.lists(st.tuples(st.integers(-1, 2), st.floats(0, 2))))
def test_no_job_is_refused_while_a_background_job_keeps_a_worker(max_wait_s, events):
    """-1 lets time pass, and any other event is an offer of that priority."""
    matchmaker, now_s, recalled = Matchmaker(max_wait_s), 0.0, []
    for worker in "abc":
        matchmaker.report(claim(worker, 1), 0)
        matchmaker.offer(offer(worker, background=True), 0)
    for number, (event, pause_s) in enumerate(events):
        now_s += pause_s
        actions = matchmaker.expire(now_s)
        if event >= 0:
            actions += matchmaker.offer(offer(number, priority=PRIORITIES[event]), now_s)
        for action in actions:
            if isinstance(action, Recall):
                recalled.append(action.worker)
            else:
                assert recalled == ["c", "b", "a"]  # the latest to start has the least to lose


@given(st.integers(1, 300), st.integers(0, 600), st.randoms(use_true_random=True))
def test_a_start_behind_any_number_of_equal_jobs_is_predicted_exactly(workers, jobs, rng):
    pool, free_s = Pool(1.15), [rng.random() for _ in range(workers)]
    for worker, at_s in enumerate(free_s):
        pool.busy.put(str(worker), 5.0)
        pool.busy.put(str(worker), at_s)
    for job in range(jobs):
        pool.add(Queued(offer(job), 2, 1.0, 9, 9))
        free_s[free_s.index(min(free_s))] += 1
    assert pool.start_s(2, 0, 1) == pytest.approx(min(free_s))
    assert pool.latest_start_s(0, 1) >= min(free_s) - 1e-9
