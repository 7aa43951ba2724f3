import numpy as np
import pytest
import torch
from benchmarks.rung import grid_sampled
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mutoscope.media.flow import Flow, pixel_centres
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


def test_the_fast_renderer_shows_what_the_plain_one_does():
    scene = (Image.open(PHOTO), Flow(rough(0, 0.03), 3), 384, 384)
    for fast, plain in zip(warp(*scene), grid_sampled(*scene, torch.device("cpu")), strict=True):
        shown = fast.reformat(format="rgb24", interpolation=EXACT).to_ndarray()
        assert difference(shown, plain) < 2 < difference(shown[:, 1:], plain[:, :-1])
