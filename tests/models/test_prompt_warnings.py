"""What the built-in model does not use of a prompt, it warns of."""

import copy

import numpy as np
import pytest
import torch

from mutoscope.errors import JobError
from mutoscope.models import Reporter
from mutoscope.models.builtin.model import EXAMPLE_PHOTOS
from mutoscope.models.builtin.prompt.warnings import script_warnings
from watching import film, scene_move


def heard(model, prompt):
    """The motions and the warnings, for a photo whose subject can be cut out."""
    script, _ = model.encode_script(prompt, reporter := Reporter())
    return script.motions, [
        *reporter.warnings,
        *script_warnings(script, back_holds=True, front_holds=True),
    ]


@pytest.mark.parametrize(
    ("prompt", "motions", "quote"),
    [
        ("zoom in, hair blowing", "zoom_in", "hair blowing"),
        ("pan right, hair blowing", "pan_right", "hair blowing"),
        ("zoom in hair blowing", "zoom_in", "hair blowing"),
        ("slow zoom in with her hair blowing about", "zoom_in", "her hair blowing about"),
        ("zoom in, feathers fluttering", "zoom_in", "feathers fluttering"),
        ("pan left as the dog runs", "pan_left", "the dog runs"),
        ("pan left the dog runs", "pan_left", "the dog runs"),
        ("She smiles and the camera zooms out", "zoom_out", "She smiles"),
        ("she smiles camera zooms out", "zoom_out", "she smiles"),
        ("zoom in, the car moves", "zoom_in", "the car moves"),
        ("zoom in with rain", "zoom_in", "rain"),
        ("breathe and snore", "breathe", "snore"),
        ("zoom in, 头发飘动", "zoom_in", "头发飘动"),
        ("zoom in 2x", "zoom_in", "2x"),
        ("her veil flutters", "ripple", "her veil flutters"),
        ("the cat's tail sways", "sway", "the cat's tail sways"),
        ("water ripples, buildings stay still", "ripple", "buildings stay still"),
        ("buildings stay still water ripples", "ripple", "buildings stay still"),
        ("water ripples but not the buildings", "ripple", "not the buildings"),
        ("water ripples, nothing else moves", "ripple", "nothing else moves"),
        ("only the lake ripples", "ripple", "only the lake ripples"),
        ("pan right and keep the man in place", "pan_right", "keep the man in place"),
        ("clouds drift left, the buildings do not move", "drift_left", "the buildings do not move"),
        ("sway, keep the subject still", "sway", "keep the subject still"),
        ("zoom in, static camera", "zoom_in", "static camera"),
        ("pan left, no panning", "pan_left", "no panning"),
        ("zoom in on the logo", "zoom_in", "zoom in on the logo"),
        ("zoom out from the left edge", "zoom_out", "zoom out from the left edge"),
        ("bounce and sway and breathe and ripple", "bounce sway breathe", "ripple"),
        ("pan left and pan right", "pan_left", "pan right"),
        ("zoom in and out", "zoom_in", "zoom out"),
    ],
)  # fmt: skip
def test_the_known_motion_is_made_and_the_rest_is_quoted(builtin, prompt, motions, quote):
    made, (warning,) = heard(builtin, prompt)
    assert made == motions.split() and f'"{quote}"' in warning


@pytest.mark.parametrize(
    ("prompt", "motions"),
    [
        ("pan right, no shake", "pan_right"),
        ("zoom out without rotating", "zoom_out"),
        ("no zoom just pan left", "pan_left"),
        ("don't zoom in, zoom out", "zoom_out"),
        ("zoom in, keep it steady", "zoom_in"),
        ("breathe, the camera stays still", "breathe"),
        ("bounce, only the subject moves", "bounce"),
        ("ripple, no camera movement", "ripple"),
        ("keep the cyclist still while the scenery moves right", "drift_right"),
        ("the ball stays still while the camera tracks to the right", "pan_right"),
        ("zoom in on the middle", "zoom_in"),
        ("the girl in a red dress sways", "sway"),
        ("my dog in the park, zoom out", "zoom_out"),
        ("pan right past the shops and cafes", "pan_right"),
        ("hey, zoom out please, cinematic, 8k, thank you", "zoom_out"),
        ("tilt up without rushing", "tilt_up"),
        ("give the picture the heebie-jeebies, all twitchy", "shake"),
        ("without a tripod", "shake"),
    ],
)
def test_an_honoured_constraint_or_a_description_needs_no_warning(builtin, prompt, motions):
    assert heard(builtin, prompt) == (motions.split(), [])


@pytest.mark.parametrize(
    "prompt",
    [
        "slow zoom in", "pan to the left", "strong 3D parallax", "ripple like water", "sway gently",
        "dolly zoom", "pan to the left, quickly", "rotate the picture clockwise",
        "zoom in while the water ripples", "tilt up, then pan left",
    ],
)  # fmt: skip
def test_a_documented_prompt_is_sampled_as_written_with_no_warning(builtin, prompt):
    texts = prompt.replace(", then ", " while ").split(" while ")
    contexts = [context for act in builtin.encode_script(prompt, Reporter())[1] for context in act]
    for text, context in zip(texts, contexts, strict=True):
        assert torch.equal(context, builtin.pipeline.encode_prompt(text)[0])
    assert heard(builtin, prompt)[1] == []


def test_a_manner_outlives_the_clause_that_is_left_out(builtin):
    slow, fast = (
        film(builtin, f"pan left, {manner}, the dog runs") for manner in ("slowly", "quickly")
    )
    assert '"the dog runs"' in slow.warnings[0]
    assert 0 < 1.5 * scene_move(slow.video)["right"] < scene_move(fast.video)["right"]


@pytest.mark.parametrize(
    "prompt",
    ["no camera shake", "remove the camera shake", "parallax is not allowed", "hair blowing"],
)
def test_a_motion_that_is_only_negated_or_of_a_part_is_not_made(builtin, prompt):
    motions, (warning,) = heard(builtin, prompt)
    assert motions == [] and "cannot perform this prompt" in warning


def test_the_stand_in_for_no_zoom_is_no_zoom(builtin):
    output = film(builtin, "no zoom")
    moved = scene_move(output.video)
    assert "gentle pan right" in output.warnings[0]
    assert abs(moved["larger"]) < 0.5 and moved["right"] < -2


@pytest.mark.parametrize(("photo", "is_warned"), [("astronaut.jpg", False), ("cat.jpg", True)])
def test_the_background_holds_only_behind_a_subject_that_is_cut_out(builtin, photo, is_warned):
    image = (EXAMPLE_PHOTOS / photo).read_bytes()
    warnings = film(builtin, "sway, keep the background fixed", image, frames=3).warnings
    assert ['"keep the background fixed"' in each for each in warnings] == [True] * is_warned


def test_text_past_the_last_token_is_quoted_and_not_performed(builtin):
    fits = "zoom in" + " please" * 124  # with its start and end marks, 128 tokens
    assert heard(builtin, fits) == (["zoom_in"], [])
    motions, (warning,) = heard(builtin, f"{fits} then pan left")
    assert motions == ["zoom_in"] and 'from "then pan left" on' in warning


def test_a_plain_prompt_takes_one_pass_and_the_clauses_of_another_share_one(builtin):
    batches = []
    with builtin.pipeline.reader.register_forward_hook(lambda *call: batches.append(len(call[2]))):
        heard(builtin, "slow zoom in")
        assert batches == [1]
        heard(builtin, "zoom in, hair blowing, cinematic, 8k")
    assert batches[1:3] == [1, 4]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_motion_that_is_not_finite_fails_the_job(builtin, monkeypatch, value):
    damaged = copy.deepcopy(builtin.pipeline.student)
    next(damaged.parameters()).fill_(value)
    monkeypatch.setattr(builtin.pipeline, "student", damaged)
    with pytest.raises(JobError, match="not finite") as raised:
        film(builtin, "zoom in")
    assert raised.value.code == "failed"
