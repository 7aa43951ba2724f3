import io
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from mutoscope.media.video import ENCODINGS, write_video
from samples import frames_of

GREY = np.full((16, 16, 3), 128, np.uint8)
TICKS_S = {"gif": 0.01, "webp": 0.001, "mp4": 0.001, "webm": 0.001}


def lengths_s(video):
    pictures = ImageSequence.Iterator(Image.open(io.BytesIO(video)))
    return [picture.load() and picture.info["duration"] / 1000 for picture in pictures]


def duration_s(video, name):
    if name in ("gif", "webp"):
        return sum(lengths_s(video))
    with av.open(io.BytesIO(video)) as container:
        return container.duration / av.time_base


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("fps", [0.1, 7, 8, 16, 23.976, 25, 30, 50, 60])
@pytest.mark.parametrize("count", [1, 25])
def test_a_video_lasts_as_long_as_its_frames_even_if_they_are_alike(name, fps, count):
    video = write_video([GREY] * count, fps, ENCODINGS[name])
    slack_s = 0.004 if fps > 50 and name == "webp" else TICKS_S[name]
    assert duration_s(video, name) == pytest.approx(count / fps, abs=slack_s)
    if fps <= 50 or name in ("mp4", "webm"):
        assert len(frames_of(video)) == count


@pytest.mark.parametrize("name", ["gif", "webp"])
@given(fps=st.floats(1, 240), count=st.integers(1, 30))
def test_each_frame_comes_on_time_and_no_browser_slows_it_down(name, fps, count):
    video = write_video([GREY * 0 + 8 * n for n in range(count)], fps, ENCODINGS[name])
    lengths, numbers = lengths_s(video), np.round(frames_of(video).mean(axis=(1, 2, 3)) / 8)
    assert min(lengths) >= 0.02
    assert np.cumsum([0, *lengths]) == pytest.approx(np.append(numbers, count) / fps, abs=0.0201)
    assert numbers[0] == 0 and (numbers[-1] == count - 1 or count / fps < 0.04)


@pytest.mark.parametrize("name", ["mp4", "webm"])
def test_frames_from_another_video_leave_its_timing_behind(name):
    with av.open(io.BytesIO(write_video([GREY] * 3, 1, ENCODINGS["mp4"]))) as container:
        video = write_video(container.decode(video=0), 30, ENCODINGS[name])
    assert duration_s(video, name) == pytest.approx(0.1, abs=0.001)


@pytest.mark.parametrize("fps", [np.float32(12.5), np.int64(25), Fraction(25, 2)])
def test_any_kind_of_number_is_an_fps(fps):
    assert duration_s(write_video([GREY], fps, ENCODINGS["mp4"]), "mp4") == pytest.approx(1 / fps)


@pytest.mark.parametrize("fps", [0, -24, np.nan, np.inf, 1e-9, 1e9, "24", None, True])
def test_an_fps_that_is_no_frame_rate_is_refused(fps):
    with pytest.raises(ValueError, match="fps is"):
        write_video([GREY], fps, ENCODINGS["mp4"])
