import json
import shutil

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from mutoscope import MutoscopeError
from mutoscope.cli import app
from mutoscope.media.flow import Flow
from mutoscope.media.layers import Layer
from mutoscope.media.warp import warp
from mutoscope.models.builtin import field
from mutoscope.models.builtin.model import SHIPPED
from mutoscope.models.builtin.prompt.spell_checker import SpellChecker
from mutoscope.models.builtin.prompt.words import MOTIONS
from mutoscope.models.builtin.unet import MotionUNet
from mutoscope.models.builtin.weights import load_weights, write_tensors
from mutoscope.tools.evaluation import scores
from mutoscope.tools.evaluation.judge import NO_MOTION, ClipFlow
from mutoscope.tools.training.loop import Run
from mutoscope.tools.training.motions import generate
from mutoscope.tools.training.prompts import LABELS, PromptWriter, fixed_prompts, words
from mutoscope.tools.training.stages import train_teacher
from samples import PHOTO


@pytest.fixture(autouse=True)
def little_work(monkeypatch):
    monkeypatch.setattr("mutoscope.tools.training.stages.BATCH", 4)
    monkeypatch.setattr(scores, "DISTANCE_STRIDE", 100)
    monkeypatch.setattr(scores, "PLAIN_PROMPTS", ("pan left",))
    monkeypatch.setattr(scores, "SUBJECT_MOTIONS", ("sway",))


def teach(folder, steps, report=lambda *_: None, dtype=torch.float32):
    folder.mkdir(exist_ok=True)
    shutil.copy(SHIPPED / "reader.safetensors", folder)
    train_teacher(Run(folder, torch.device("cpu"), report, 0, dtype, False, 2), steps)
    return load_weights(MotionUNet(), folder, "teacher").state_dict()


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    def stop_at_three(stage, done, *_):
        if (stage, done) == ("teacher", 3):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        teach(tmp_path / "broken", 4, stop_at_three)
    with pytest.raises(MutoscopeError, match="4 steps"):
        teach(tmp_path / "broken", 5)
    seen = []
    resumed = teach(tmp_path / "broken", 4, lambda *now: seen.append(now[:2]))
    assert [done for stage, done in seen if stage == "teacher"] == [3, 4]
    torch.testing.assert_close(resumed, teach(tmp_path / "whole", 4), rtol=0, atol=0)


def test_training_in_bfloat16_learns_as_float32_does(tmp_path):
    half = teach(tmp_path / "half", 4, dtype=torch.bfloat16)["to_planes.weight"].flatten()
    full = teach(tmp_path / "full", 4)["to_planes.weight"].flatten()  # both began at zero
    assert not half.equal(full) and torch.cosine_similarity(half, full, dim=0) > 0.9


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_commands_make_weights_that_serve_and_that_score_as_badly_as_they_should(
    tmp_path, device
):
    def model(*arguments):
        line = ["model", *map(str, arguments), "--device", device]
        done = CliRunner().invoke(app, line, catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        return done

    quick = ["--out", tmp_path, "--steps", 1, "--no-compile", "--precision", "float32"]
    for arguments in (["train", "--reader-steps", 2, *quick], ["distill", *quick]):
        assert "1/1 loss" in model(*arguments).stderr
    few = ["--prompts", "validation", "--limit", 1]
    scored = json.loads(model("evaluate", "--model", tmp_path, *few, "--json").stdout)
    assert scored["right"] < 0.2


def test_weights_of_another_format_or_model_are_refused(tmp_path):
    write_tensors(tmp_path / "teacher.safetensors", {"a": torch.ones(1)}, mutoscope_format="99")
    write_tensors(tmp_path / "student.safetensors", {"a": torch.ones(1)})
    for part, cause in (
        ("teacher", "format 99"),
        ("student", "does not hold"),
        ("reader", "train"),
    ):
        with pytest.raises(MutoscopeError, match=cause):
            load_weights(MotionUNet(), tmp_path, part)


def test_the_frozen_prompts_are_complete_and_never_trained_on():
    frozen = fixed_prompts("held_out")
    assert [sum(p.motion == label for p in frozen) for label in LABELS] == [20] * 18 + [100]
    trained = {words(prompt.text) for prompt in PromptWriter(0).write(20_000)}
    assert not trained & {words(prompt.text) for prompt in frozen}


def test_the_judge_names_every_true_motion_and_no_still():
    picture = Image.open(PHOTO)
    layout = field.layout(
        field.feather(field.nodes().norm(dim=0)[None].lt(0.5).float()), torch.ones(1)
    )
    torch.manual_seed(1)
    normal = torch.ones(len(MOTIONS), dtype=torch.long)
    moves = generate(torch.arange(len(MOTIONS)), normal, normal, layout.expand(18, -1, -1, -1))
    flows = (Flow(move.numpy() * field.UNIT, field.KEY_FRAMES) for move in [*moves, 0 * moves[0]])
    named = [ClipFlow(warp([Layer(picture, flow)], 192, 192)).motion(layout) for flow in flows]
    assert named == [*MOTIONS, NO_MOTION]


def test_the_speller_mends_slips_and_leaves_real_words():
    speller = SpellChecker(["the", "put", "zoom", "pull", "tilt"], english={"room"})
    assert speller.correct("Zom, PUL, titl the room: xyzzy") == "zoom, pull, tilt the room: xyzzy"
