from hypothesis import given
from hypothesis import strategies as st

from jobs import ATTEMPT, give, inspected, offered
from mutoscope.protocol.internal import (
    Checkpoint,
    IdRecord,
    JobOutput,
    Outcome,
    Receipt,
    Save,
    Start,
)
from mutoscope.protocol.public import Problem
from mutoscope.traffic.job import MAX_LOST, MAX_RUNS, Drop, Join, Reply, Send, Swap
from mutoscope.traffic.liveness import Probed

VIDEO = JobOutput(b"video", [], {"work_s": 1.0})
CANCELLED, LATE = Problem("cancelled", "", None), Problem("timeout", "", None)


def start(job, worker="w", now_s=0):
    granted = job.on_start(Start(job.attempt, worker), now_s)
    give(job, Receipt("router"), now_s)
    return granted


def test_only_the_current_attempt_may_start_and_only_once():
    job = offered()
    give(job, Receipt("router"))
    stale, current = ATTEMPT, give(job, Probed.GONE).offer.attempt
    asked = ((stale, "a"), (current, "b"), (current, "c"))
    assert [bool(job.on_start(Start(*each), 1)) for each in asked] == [False, True, False]
    ended = ((current, "router"), (stale, "b"), (current, "b"))
    assert [job.on_outcome(Outcome(*each, VIDEO), 2) for each in ended] == [False, False, True]


def test_a_job_runs_a_bounded_number_of_times():
    job = offered()
    for run in range(MAX_RUNS + 1):
        assert job.action.offer.rerun == (run > 0) and start(job)
        if run == 0:
            job.on_outcome(Outcome(job.attempt, "w", handed_back=True), 0)  # which does not count
        else:
            give(job, Probed.GONE)
    assert "died or froze" in job.action.ending.message


def test_the_result_of_an_action_that_was_replaced_is_ignored():
    job = offered()
    start(job)
    probe = job.action
    job.stop(CANCELLED, 1)
    job.advance(probe, Probed.GONE, 1)
    assert job.action == Drop("w", CANCELLED)
    assert give(job, None, 2) == Reply(CANCELLED)
    assert (job.record.status, job.record.gpu_s) == ("cancelled", 2)


def test_a_repeat_leaves_a_cancellation_to_the_owner_but_keeps_its_own_deadline():
    job, theirs = inspected(job_id="id"), IdRecord(1, "", 9, "other", "name")
    give(job, None)
    give(job, (1, theirs))
    job.stop(CANCELLED, 1)
    assert job.action == Join(theirs) and not job.is_admitted
    job.stop(LATE, 2)
    assert job.action == Reply(LATE)


def test_a_repeat_takes_over_from_a_lost_owner_and_keeps_its_seed():
    job, theirs = inspected(job_id="id"), IdRecord(1, "", 9, "other", "name")
    for result in (None, (1, theirs), Probed.HOLDS, Probed.GONE, (1, theirs)):
        give(job, result)
    assert job.action == Swap(IdRecord(1, "", 9, "g", "job"), 1)


@given(st.lists(st.sampled_from(["saves", "dies at once"]), max_size=40))
def test_a_job_is_poisonous_only_after_three_losses_in_turn_with_no_new_checkpoint(runs):
    job, done_s = offered(), 0
    for number, run in enumerate(runs, 1):
        assert job.action.offer.done_s == done_s
        given_state = start(job).checkpoint
        assert (given_state.done_s if given_state else 0) == done_s
        if run == "saves":
            done_s += 1
            assert job.on_save(Save(job.attempt, "w", Checkpoint(b"", None, False, done_s)))
        is_poisonous = runs[:number][-3:] == ["dies at once"] * 3 or number == MAX_LOST
        assert isinstance(give(job, Probed.GONE), Reply if is_poisonous else Send)
        if is_poisonous:
            break


def test_only_the_worker_that_has_the_job_may_save_and_a_late_checkpoint_undoes_nothing():
    job, (early, late) = offered(), (Checkpoint(b"", None, True, s) for s in (1, 2))
    start(job)
    saves = (Save(job.attempt, *each) for each in (("other", late), ("w", late), ("w", early)))
    assert [job.on_save(save) for save in saves] == [False, True, True]
    offer = give(job, Probed.GONE).offer
    assert (offer.done_s, offer.quality) == (2, "quick")
