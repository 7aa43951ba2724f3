import logging
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mutoscope import MutoscopeError
from mutoscope.diffusion import acceleration
from mutoscope.diffusion.attention import TemporalCrossAttention
from mutoscope.diffusion.distillation import STUDENT_ORDER, relative_l2, student_target
from mutoscope.diffusion.guidance import drop_conditions, guided
from mutoscope.diffusion.schedule import linear_logsnrs
from mutoscope.diffusion.solver import sample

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
    torch.testing.assert_close(denoise(noisy, torch.zeros(2)), expected)


def test_training_sees_just_the_three_cases_that_guidance_asks_for():
    torch.manual_seed(0)
    kept = torch.cat(drop_conditions(torch.ones(9000, 1), torch.ones(9000, 1), 0.1), dim=1)
    cases, times = kept.unique(dim=0, return_counts=True)
    assert cases.tolist() == [[0, 0], [1, 0], [1, 1]]
    assert (times / 9000).tolist() == pytest.approx([0.1, 0.1, 0.8], abs=0.02)


def test_a_student_that_met_its_targets_would_land_where_the_teacher_does():
    def teacher(x, logsnr):
        return (x + logsnr[:, None] / 4).tanh()

    def perfect_student(x, logsnr):
        return student_target(teacher, x, fine[fine >= logsnr[0] - 1e-3], stride=4)

    noise = torch.randn(3, 7, generator=torch.Generator().manual_seed(0))
    fine, coarse = linear_logsnrs(32, -12, 2), linear_logsnrs(8, -12, 2)
    taught, untaught = (
        sample(each, noise, coarse, STUDENT_ORDER) for each in (perfect_student, teacher)
    )
    reference = sample(teacher, noise, fine)
    assert relative_l2(taught, reference).max() < relative_l2(untaught, reference).min() / 5


@pytest.mark.parametrize("quick", [torch.float32, torch.bfloat16])
def test_the_faster_precision_wins_and_the_verdict_is_kept(tmp_path, monkeypatch, quick):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def favouring(winner):
        return lambda dtype: lambda: time.sleep(0 if dtype == winner else 0.02)

    assert acceleration.faster_dtype("stage", CPU, favouring(quick)) == quick
    assert acceleration.faster_dtype("stage", CPU, favouring(None)) == quick


def test_without_a_compiler_it_runs_eagerly_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with caplog.at_level(logging.WARNING):
        assert acceleration.compiled(torch.sin, CPU) is torch.sin
    assert "eagerly" in caplog.text


def test_an_unknown_device_is_named():
    with pytest.raises(MutoscopeError, match="abacus"):
        acceleration.choose_device("abacus")
