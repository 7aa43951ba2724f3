"""Layers, several motions and loops, with the shipped weights."""

import cv2
import numpy as np
import pytest
from PIL import Image

from mutoscope.models import Reporter
from mutoscope.models.builtin.model import EXAMPLE_PHOTOS
from samples import difference, frames_of, saved
from watching import film, scene_move

ROWS, COLUMNS = np.indices((384, 512))
LINES = 128 + 90 * np.cos(2 * np.pi * (COLUMNS + 0.4 * ROWS) / 36)


def cup_before_lines():
    picture = np.repeat(LINES.astype(np.uint8)[..., None], 3, axis=2)
    inside = np.hypot(ROWS - 192, COLUMNS - 256) < 90
    picture[inside] = np.asarray(Image.open(EXAMPLE_PHOTOS / "coffee.jpg").resize((512, 384)))[
        inside
    ]
    return saved(Image.fromarray(picture))


@pytest.mark.parametrize("prompt", ["bounce", "sway", "breathe"])
def test_lines_behind_a_moving_subject_stay_straight_and_still(builtin, prompt):
    frames = frames_of(film(builtin, prompt, cup_before_lines(), size=512).video).astype(float)
    is_cup = np.ptp(frames, axis=-1) > 40
    assert (is_cup != is_cup[0]).sum((1, 2)).max() > 500  # it did move
    middle = np.hypot(ROWS - 192, COLUMNS - 256)
    nearby = (middle < 140) & (cv2.dilate(is_cup.any(0).astype(np.uint8), np.ones((21, 21))) == 0)
    slope = np.abs(np.gradient(frames[0, ..., 1], axis=1))[nearby].mean()
    assert np.abs(frames - frames[0])[:, nearby].mean((1, 2)).max() / slope < 0.5  # in pixels


@pytest.mark.parametrize("kind", ["fills", "none"])
def test_with_no_subject_to_cut_out_the_whole_picture_moves_as_one(builtin, kind):
    picture = Image.open(EXAMPLE_PHOTOS / "cat.jpg")
    if kind == "none":
        grain = np.random.default_rng(0).integers(0, 256, (60, 80), np.uint8)
        picture = Image.fromarray(grain).resize((400, 300), Image.Resampling.BICUBIC).convert("RGB")
    assert builtin.pipeline.encode_picture(picture)[1].kind == kind
    output = film(builtin, "bounce", saved(picture), frames=4)
    first, second, *_ = (cv2.cvtColor(f, cv2.COLOR_RGB2GRAY) for f in frames_of(output.video))
    corners = cv2.goodFeaturesToTrack(first[20:-20, 20:-20], 100, 0.01, 10) + 20
    moves = (cv2.calcOpticalFlowPyrLK(first, second, corners, None)[0] - corners)[:, 0]
    assert output.warnings == [] and moves[:, 1].max() < -2 and moves.std(0).max() < 0.5


@pytest.mark.parametrize(
    ("prompt", "played"),
    [
        ("zoom in while the water ripples", [["zoom_in", "ripple"]]),
        ("The cat sways as the clouds drift left.", [["sway", "drift_left"]]),
        ("zoom out and tilt up, then pan right", [["zoom_out", "tilt_up"], ["pan_right"]]),
        ("zoom in, slowly, then pan left", [["zoom_in"], ["pan_left"]]),
        ("pan left after zooming in", [["zoom_in"], ["pan_left"]]),
        ("pan left and up", [["pan_left", "tilt_up"]]),
        ("a slow and subtle zoom in", [["zoom_in"]]),
        ("bob up and down", [["bounce"]]),
        ("dolly in while zooming out", [["dolly_zoom"]]),
        ("she smiles and waves", []),
    ],
)
def test_a_prompt_is_cut_into_its_motions(builtin, prompt, played):
    script, _ = builtin.encode_script(prompt, Reporter())
    assert [[part.motion for part in act] for act in script.acts] == played


def test_motions_combine_at_once_or_in_turn(builtin):
    both = scene_move(film(builtin, "zoom in while panning left").video)
    assert both["larger"] > 5 and both["right"] > 5
    video = film(builtin, "zoom in, then pan left", frames=13).video
    first, second = scene_move(video, 0, 6), scene_move(video, 6, 12)
    assert first["larger"] > 5 > abs(first["right"]) and second["right"] > 5 > abs(second["larger"])


@pytest.mark.parametrize("prompt", ["zoom in", "ripple", "bounce, then pan left"])
def test_a_loop_has_no_seam(builtin, prompt):
    frames = frames_of(film(builtin, prompt, frames=24, loop=True).video)
    steps = [difference(frames[n - 1], frames[n]) for n in range(24)]
    assert (
        steps[0] <= np.median(steps)
        and max(difference(frames[0], f) for f in frames) > 3 * steps[0]
    )
