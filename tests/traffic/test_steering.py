from itertools import pairwise
from random import Random

from mutoscope.protocol.internal import Refusal, Route, Routes
from mutoscope.protocol.public import Problem
from mutoscope.traffic.config import Config
from mutoscope.traffic.steering import Steering

BUSY = Problem("overloaded", "", 1.0)
BURST, SUSTAINED = Refusal(BUSY, patience_s=8), Refusal(BUSY, sustained=True)


def steered(route, **config):
    steering = Steering("home", Config(**config), Random(0), 0)
    steering.learn(Routes("one", {"m": route}), 0)
    return steering


def steps(steering, refusal, pin=False, priority="normal", now_s=0):
    spillover = steering.admit("m", priority, pin)
    taken = [spillover.begin(now_s)]
    while step := spillover.after_refusal(taken[-1].region, refusal, now_s):
        taken.append(step)
    return taken


def regions(*arguments, **more):
    return [step.region for step in steps(*arguments, **more)]


def test_a_job_tries_the_drawn_region_then_home_then_the_nearest():
    steering = steered(Route({"b": 1.0}, ["a", "b", "c"]))
    assert regions(steering, SUSTAINED) == ["b", "home", "a", "c"]
    assert regions(steering, SUSTAINED, pin=True) == ["home"]
    assert regions(steering, SUSTAINED, now_s=6) == ["home"]  # the table is stale


def test_a_region_that_did_not_answer_is_passed_over_for_a_while_and_a_silent_home_comes_last():
    steering = steered(Route({"a": 1.0}, ["a", "b"]))
    steering.shun("a", 0)
    assert regions(steering, SUSTAINED, now_s=1) == ["home", "b"]
    steering.shun("home", 1)
    assert regions(steering, SUSTAINED, now_s=1) == ["b", "home"]
    assert regions(steering, SUSTAINED, now_s=5) == ["a", "b", "home"]


def test_a_job_returns_for_the_quick_tier_only_after_every_region_has_refused_full_quality():
    spillover = steered(Route({"home": 1.0}, ["a", "b"])).admit("m", "normal", False)
    taken = [spillover.begin(0)]
    for refusal in (Refusal(BUSY, has_quick_room=True), SUSTAINED, SUSTAINED):
        taken.append(spillover.after_refusal(taken[-1].region, refusal, 0))
    assert [step.region for step in taken] == ["home", "a", "b", "home"]
    assert [step.can_spill for step in taken] == [True, True, True, False]
    assert spillover.after_refusal("home", SUSTAINED, 0) is None


def test_backoff_doubles_with_jitter_and_never_happens_in_an_overload():
    steering = steered(Route({"home": 1.0}, []), retry_share=10)
    delays = [[step.delay_s for step in steps(steering, BURST)[1:]] for _ in range(20)]
    assert all(2 <= len(each) <= 3 and sum(each) <= 8 for each in delays)
    assert all(b > 1.3 * a for each in delays for a, b in pairwise(each))
    assert len({each[0] for each in delays}) == 20
    assert len(steps(steering, SUSTAINED)) == 1


def test_retries_add_no_more_than_their_budget_to_a_flood():
    steering = steered(Route({"home": 1.0}, []))
    assert 1090 <= sum(len(steps(steering, BURST)) for _ in range(1000)) <= 1100


def test_a_share_of_a_hot_regions_jobs_is_delayed_but_no_high_one():
    steering = steered(Route({"home": 1.0}, [], delay_s=0.1))
    delays = [steps(steering, SUSTAINED)[0].delay_s for _ in range(1000)]
    assert 150 < sum(map(bool, delays)) < 250 and max(delays) <= 0.1
    assert not any(steps(steering, SUSTAINED, priority="high")[0].delay_s for _ in range(100))


def test_a_second_aggregator_is_followed_only_when_the_first_is_silent():
    steering, other = steered(Route({"a": 1.0}, [])), Routes("two", {"m": Route({"b": 1.0}, [])})
    for now_s, expected in ((1, "a"), (3, "b")):
        steering.learn(other, now_s)
        assert regions(steering, SUSTAINED, now_s=now_s)[0] == expected
