import json

import pytest
from typer.testing import CliRunner

from mutoscope.cli import app
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.internal import Start
from mutoscope.tools.faults.checkers import PROMISES
from mutoscope.tools.faults.run import Run, play_all
from mutoscope.tools.faults.spot import interrupt, preempt
from mutoscope.traffic import steering
from mutoscope.traffic.claims import Claims
from mutoscope.traffic.job import Job, Reply
from mutoscope.traffic.liveness import Liveness, Probed
from mutoscope.traffic.matchmaker import Matchmaker

ON_START, ACCEPT, DECLINED = Job.on_start, Claims.accept, Matchmaker.declined


def test_every_promise_holds_for_three_hundred_seeds():
    verdict = play_all([*range(299), 6302])  # in the last, a whole flood could wait at home
    assert verdict.broken == {}
    assert set(verdict.faults) == {"noise", "crash", "freeze", "cut"}
    assert verdict.outcomes["served"] > verdict.outcomes.total() / 2


def grant_to_anyone(job, start, now_s):
    job.worker = None
    return ON_START(job, Start(job.attempt, start.worker), now_s)


def accept_any_claim(claims, assignment, work, now_s):
    claims._claim_id = assignment.claim_id
    return ACCEPT(claims, assignment, work, now_s)


def run_without_a_record(job):
    if job._ending:
        job.action = Reply(job._ending)
    else:
        job._admit()


def never_forget(matchmaker, assign, now_s, *, gone):
    return DECLINED(matchmaker, assign, now_s, gone=False)


SABOTAGE = {
    "no start grant": ("start", Job, "on_start", grant_to_anyone),
    "no claim id": ("device", Claims, "accept", accept_any_claim),
    "no record of ids": ("outcome", Job, "_swap", run_without_a_record),
    "deaths go unseen": ("bounds", Liveness, "is_lost", lambda _, got, now_s: got is Probed.SILENT),
    "a lost assignment keeps its claim": ("claims", Matchmaker, "declined", never_forget),
    "a region is shunned for good": ("recovery", steering, "SHUN_S", 1e9),
}


@pytest.mark.parametrize("sabotage", SABOTAGE)
def test_each_checker_can_fail(sabotage, monkeypatch):
    promise, *change = SABOTAGE[sabotage]
    monkeypatch.setattr(*change)
    broken = (Run(seed).play().broken.get(seed, []) for seed in range(100))
    assert any(each.promise == promise for found in broken for each in found)
    assert {each[0] for each in SABOTAGE.values()} == set(PROMISES)


@pytest.mark.parametrize("seed", range(3))
def test_minute_long_jobs_all_succeed_on_spot_machines_and_little_work_is_lost(seed):
    saved, unsaved = preempt(seed), preempt(seed, checkpoints=False)
    assert saved.outcomes == {"served": 20} and saved.useful >= 0.85 and not saved.broken
    assert unsaved.useful < 0.7


def test_an_interactive_job_starts_within_a_step_and_a_second_of_background_work():
    assert max(interrupt(0)) <= 2


def test_a_failure_replays_from_its_seed(monkeypatch):
    monkeypatch.setattr(Job, "on_start", grant_to_anyone)
    many = CliRunner().invoke(app, ["simulate", "--faults", "10", "--json"])
    seed, (first, *_) = next(iter(json.loads(many.stdout)["broken"].items()))
    assert isinstance(many.exception, MutoscopeError)
    replay = str(many.exception).split("`")[1].split()[1:]
    one, again = (CliRunner().invoke(app, replay) for _ in range(2))
    assert replay[-1] == seed and one.stdout == again.stdout
    assert f"{first['at_s']:.3f}  BROKEN, {first['promise']}: {first['message']}" in one.stdout
