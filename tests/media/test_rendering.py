import cv2
import numpy as np
import pytest
import torch
from benchmarks.rung import grid_sampled
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mutoscope.media.flow import Flow, pixel_centres
from mutoscope.media.gpu_warp import warp_on
from mutoscope.media.inpaint import inpaint
from mutoscope.media.layers import Layer, separate
from mutoscope.media.video import EXACT
from mutoscope.media.warp import warp
from samples import PHOTO, difference


def rough(seed, size):
    return np.random.default_rng(seed).normal(0, size, (4, 2, 6, 6)).astype(np.float32)


@given(st.integers(0, 1000), st.floats(0, 2), st.integers(2, 20))
def test_no_motion_however_wild_folds_a_pixel_or_reads_beyond_the_picture(seed, size, frames):
    flow = Flow(rough(seed, size), frames)
    axis = flow.axis(pixel_centres(200))
    reads = axis @ flow.positions @ axis.T
    assert np.abs(reads).max() <= 1
    (x_down, x_across), (y_down, y_across) = (np.gradient(reads[:, i], axis=(1, 2)) for i in (0, 1))
    assert (x_across * y_down - x_down * y_across).min() > 0


def test_the_crop_is_no_tighter_than_the_motion_needs():
    slide = np.zeros((2, 2, 4, 4), np.float32)
    slide[1, 0] = 0.1
    flow = Flow(slide, 10)
    assert flow.damping == 1 and flow.crop == pytest.approx(0.9, abs=0.005)


def test_a_motion_that_is_not_a_number_is_an_error():
    with pytest.raises(ValueError, match="usable"):
        Flow(rough(0, 1) * np.nan, 4)


@pytest.mark.parametrize("layered", [False, True])
@pytest.mark.parametrize("device", [None, "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_fast_renderers_show_what_the_plain_one_does(layered, device):
    layers = [Layer(Image.open(PHOTO), Flow(rough(0, 0.03), 3))]
    if layered:
        subject = cv2.circle(np.zeros((160, 160), np.uint8), (80, 80), 40, 1, -1)
        layers = separate(layers[0].picture, subject, Flow(rough(0, 0), 3), layers[0].flow)
    frames = warp_on(torch.device(device), layers, 384, 384) if device else warp(layers, 384, 384)
    plain_frames = grid_sampled(layers, 384, 384, torch.device("cpu"))
    for fast, plain in zip(list(frames), plain_frames, strict=True):
        shown = fast.reformat(format="rgb24", interpolation=EXACT).to_ndarray()
        assert difference(shown, plain) < 2 < difference(shown[:, 1:], plain[:, :-1])


@pytest.mark.parametrize("centre", [(80, 80), (0, 159), (-99, -99)])
def test_drawing_a_subject_only_within_its_box_changes_nothing(centre):
    subject = cv2.circle(np.zeros((160, 160), np.float32), centre, 40, 1, -1)
    back = Layer(Image.open(PHOTO).resize((160, 160)), Flow(rough(0, 0.02), 3))
    front = Layer(back.picture.rotate(90), Flow(rough(1, 0.03), 3))
    boxed, whole = (
        np.stack([f.to_ndarray() for f in warp([back, front._replace(matte=matte)], 126, 98)])
        for matte in (subject, subject + 1e-9)  # the second box is the whole frame
    )
    assert np.abs(boxed.astype(int) - whole).max() <= 1 and (boxed != whole).mean() < 1e-3


@given(st.floats(0, np.pi), st.integers(18, 40))
@settings(max_examples=15)
def test_straight_lines_run_on_into_a_hole(angle, gap):
    rows, columns = np.indices((240, 320))
    waves = np.cos(2 * np.pi * (rows * np.cos(angle) + columns * np.sin(angle)) / gap)
    truth = np.repeat((128 + 100 * waves).astype(np.uint8)[..., None], 3, axis=2)
    distance = np.hypot(rows - 120, columns - 160)
    hole, uncovered = distance < 60, (distance < 60) & (distance > 45)
    filled = inpaint(np.where(hole[..., None], 255, truth).astype(np.uint8), hole)
    assert (filled[~hole] == truth[~hole]).all()
    assert difference(filled[uncovered], truth[uncovered]) < 12  # a flat grey would be 64 off
