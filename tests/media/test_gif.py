import io
import weakref
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from mutoscope.media.video import ENCODINGS, write_video
from samples import PHOTO, difference, frames_of

STILL = np.asarray(Image.open(PHOTO).crop((100, 0, 260, 120)))
SHARES = np.linspace(0, 1, 16)


def played(frames):
    """By FFmpeg, and the same by Pillow."""
    video = write_video(frames, 24, ENCODINGS["gif"])
    pictures = ImageSequence.Iterator(Image.open(io.BytesIO(video)))
    shown = frames_of(video)
    assert np.array_equal(shown, [np.asarray(picture.convert("RGB")) for picture in pictures])
    return shown


@pytest.mark.parametrize(
    "frames",
    [
        [STILL * share for share in SHARES],
        [STILL * share for share in SHARES[::-1]],
        [STILL * share + STILL[..., ::-1] * (1 - share) for share in SHARES],
        [STILL, STILL, 255 - STILL, STILL],
        [STILL * 0 + level for level in range(120)],
    ],
    ids=["fade in", "fade out", "new hues", "flash", "slow fade"],
)
def test_every_frame_has_its_own_colours(frames):
    frames = np.uint8(frames)
    assert max(map(difference, played(frames), frames)) < 4.5


def test_a_fade_out_ends_in_black():
    assert played([np.uint8(STILL * share) for share in SHARES[::-1]])[-1].max() <= 4


def test_a_busy_frame_leaves_no_specks_on_a_plain_one():
    busy = np.random.default_rng(0).integers(0, 256, STILL.shape, np.uint8)
    busy[::8, ::8] = 100
    assert (played([busy, np.full_like(busy, 100)])[1] == 100).all()


@given(st.lists(st.tuples(*[st.integers(0, 255)] * 3), min_size=1, max_size=5))
def test_flat_frames_keep_their_colours_in_any_order(colours):
    frames = np.stack([np.full((6, 6, 3), colour, np.uint8) for colour in colours * 2])
    assert np.abs(played(frames) - frames.astype(int)).max() <= 4


@pytest.mark.parametrize("colour", [(0, 255, 0), (255, 0, 255), (0, 200, 220)])
def test_a_spark_has_its_colour_and_disturbs_nothing_else(colour):
    frames = np.stack([STILL] * 5)
    frames[2, 50:52, 50:52] = colour
    shown = played(frames)
    assert shown[2, 50:52, 50:52].mean(axis=(0, 1)) == pytest.approx(colour, abs=8)
    assert difference(shown[3, 50:52, 50:52], STILL[50:52, 50:52]) < 8
    shown[:, 50:52, 50:52] = 0
    assert (shown == shown[0]).all()


def test_a_steady_scene_does_not_flicker_beside_a_changing_one():
    grain = np.random.default_rng(0).integers(-1, 2, (16, *STILL.shape))
    frames = (STILL + grain).clip(0, 255).astype(np.uint8)
    frames[:, :40] = [STILL[:40, :, ::-1] * share for share in SHARES]
    steady = played(frames)[:, 40:]
    assert (steady == steady[0]).all()


def test_a_pan_over_one_scene_keeps_one_palette():
    shown = played([np.roll(STILL, 3 * step, axis=1) for step in range(8)])
    assert len(np.unique(shown.reshape(-1, 3), axis=0)) <= 256


@pytest.mark.parametrize("name", ["gif", "webp"])
def test_an_animated_picture_holds_only_a_few_frames_at_a_time(name):
    held = weakref.WeakValueDictionary()

    def pictures():
        for step in range(12):
            assert len(held) <= 3
            held[step] = picture = Image.fromarray(np.roll(STILL, step, axis=1))
            yield picture

    assert len(frames_of(ENCODINGS[name](pictures(), (160, 120), Fraction(24)))) == 12
