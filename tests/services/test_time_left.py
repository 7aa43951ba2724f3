import pytest

from mutoscope_worker.time_left import TimeLeft


def test_the_routers_guess_holds_until_the_job_shows_its_own_pace():
    left = TimeLeft(30, 1, None, 0)
    assert [left.estimate_s("denoise", step / 10, 10.0 * step) for step in range(4)] == [
        30,
        20,
        80,
        70,
    ]


def test_a_resumed_stage_is_not_taken_for_a_fast_one():
    left = TimeLeft(0, 1, None, 0)
    estimates = [left.estimate_s("denoise", *each) for each in ((0, 0), (0.6, 10), (0.7, 20))]
    assert estimates == [None, None, pytest.approx(30)]


def test_the_stages_still_to_come_count_as_in_the_last_job_by_its_size():
    last = TimeLeft(0, 100, None, 0)
    for report in (("denoise", 0, 0), ("decode", 0, 40)):
        last.estimate_s(*report)
    last.end_stage(60)
    left = TimeLeft(0, 200, last, 0)
    left.estimate_s("denoise", 0.25, 20)
    assert left.estimate_s("denoise", 0.5, 40) == 40 + 2 * 20
