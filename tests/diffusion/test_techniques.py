import logging
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mutoscope import MutoscopeError
from mutoscope.diffusion import acceleration
from mutoscope.diffusion.attention import TemporalCrossAttention
from mutoscope.diffusion.distillation import STUDENT_ORDER, student_target, waypoints
from mutoscope.diffusion.guidance import drop_conditions, guided
from mutoscope.diffusion.schedule import Level, flow_matching, linear_logsnrs, variance_preserving
from mutoscope.diffusion.solver import Solver, State

CPU = torch.device("cpu")
counts = st.integers(1, 5)


@given(counts, counts, counts, counts)
def test_projecting_the_context_once_equals_projecting_it_for_every_frame(
    batch, frames, places, tokens
):
    torch.manual_seed(0)
    attention = TemporalCrossAttention(8, 6, heads=2)
    rows = []
    attention.to_kv.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].numel() // 6))
    x, context = torch.randn(batch, frames, places, 8), torch.randn(batch, tokens, 6)
    once = attention(x, context)
    attention.project_once = False
    torch.testing.assert_close(once, attention(x, context))
    assert rows == [batch * tokens, batch * tokens * frames]


@given(st.floats(0, 4), st.floats(0, 4))
def test_each_guidance_scale_weighs_its_own_condition(picture_scale, text_scale):
    noisy, picture, text = torch.randn(3, 2, 5, generator=torch.Generator().manual_seed(0))
    denoise = guided(lambda x, _, p, t: x + p + p * t, picture, text, picture_scale, text_scale)
    expected = noisy + picture_scale * picture + text_scale * picture * text
    torch.testing.assert_close(denoise(noisy, Level(0.6, 0.8, 0)), expected)


def test_training_sees_just_the_three_cases_that_guidance_asks_for():
    torch.manual_seed(0)
    kept = torch.cat(drop_conditions(torch.ones(9000, 1), torch.ones(9000, 1), 0.1), dim=1)
    cases, times = kept.unique(dim=0, return_counts=True)
    assert cases.tolist() == [[0, 0], [1, 0], [1, 1]]
    assert (times / 9000).tolist() == pytest.approx([0.1, 0.1, 0.8], abs=0.02)


def even_flow(steps):
    sigmas = [n / steps for n in range(steps, -1, -1)]
    return flow_matching([min(sigma, 0.999) for sigma in sigmas], sigmas[:-1])


def even_logsnrs(steps):
    return variance_preserving(linear_logsnrs(steps, -12, 2))


def bent(x, level):
    return (x + level.time / 4).tanh()


@pytest.mark.parametrize("schedule", [even_flow, even_logsnrs])
@given(passes=counts, steps=st.integers(1, 20))
def test_a_student_that_met_its_targets_would_land_where_the_teacher_does(schedule, passes, steps):
    noise = torch.randn(3, 7, generator=torch.Generator().manual_seed(0))
    solver, levels = Solver(schedule(steps)), schedule(passes)
    path = waypoints(bent, solver, noise, levels)

    def perfect_student(x, level):
        end = levels.index(level) + 1
        return student_target(x, path[end], level, levels[end])

    *_, taught = Solver(levels, STUDENT_ORDER).trajectory(perfect_student, State(noise))
    *_, reference = solver.trajectory(bent, State(noise))
    torch.testing.assert_close(taught.sample, reference.sample)


@given(counts, st.integers(1, 20))
def test_the_waypoints_of_a_straight_flow_lie_on_its_line(passes, steps):
    clean, noise = torch.randn(2, 3, 7, generator=torch.Generator().manual_seed(0))
    levels = even_flow(passes)
    line = [level.alpha * clean + level.sigma * noise for level in levels]
    path = waypoints(lambda *_: clean, Solver(even_flow(steps)), line[0], levels)
    torch.testing.assert_close(path, line)


@pytest.mark.parametrize("quick", [torch.float32, torch.bfloat16])
def test_the_faster_precision_wins_and_the_verdict_is_kept(tmp_path, monkeypatch, quick):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(acceleration, "has_bfloat16", lambda _: True)

    def favouring(winner):
        return lambda dtype: lambda: time.sleep(0 if dtype == winner else 0.02)

    assert acceleration.faster_dtype("stage", CPU, favouring(quick)) == quick
    assert acceleration.faster_dtype("stage", CPU, favouring(None)) == quick


def test_bfloat16_is_not_even_timed_on_a_cpu_that_lacks_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(acceleration, "has_bfloat16", lambda _: False)
    assert acceleration.faster_dtype("stage", CPU, lambda _: pytest.fail("timed")) == torch.float32


def test_without_a_compiler_it_runs_eagerly_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with caplog.at_level(logging.WARNING):
        assert acceleration.compiled(torch.sin, CPU) is torch.sin
    assert "eagerly" in caplog.text


def test_an_unknown_device_is_named():
    with pytest.raises(MutoscopeError, match="abacus"):
        acceleration.choose_device("abacus")
