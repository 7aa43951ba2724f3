from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mutoscope import JobError
from mutoscope.protocol.geometry import Framing, Geometry
from mutoscope.protocol.limits import MAX_CLIP_PIXELS, MAX_FRAMES, MAX_SIZE

PLAIN = Geometry()
BOTH = Geometry(width=1280, height=704, frames=121, keeps="both", multiple=32, stride=4)
AREA = Geometry(width=832, height=480, frames=81, fps=16, keeps="area", multiple=16, stride=4)
SHORTER = Geometry(width=1360, height=768, frames=81, keeps="shorter", multiple=16, stride=16)
FIXED = Geometry(width=720, height=480, frames=49, keeps="only these", stride=8, max_frames=49)
DECLARED = Geometry(shapes=((832, 480, 81), (480, 832, 81), (832, 480, 33)), frames=81)
WIDE, TALL, SQUARE = (4032, 2268), (2268, 4032), (900, 900)


@pytest.mark.parametrize(
    ("geometry", "photo", "asked", "made", "warned"),
    [
        (PLAIN, (451, 300), {}, (512, 340, 48), None),
        (PLAIN, SQUARE, {"aspect_ratio": "9:16", "seconds": 3}, (288, 512, 72), None),
        (PLAIN, WIDE, {"size": 2048, "frames": 200}, (2048, 1152, 200), None),
        (BOTH, WIDE, {}, (1280, 704, 121), None),
        (BOTH, TALL, {}, (704, 1280, 121), None),
        (BOTH, SQUARE, {}, (1280, 704, 121), "45% of the photo"),
        (BOTH, TALL, {"aspect_ratio": "16:9", "seconds": 2}, (1280, 704, 49), None),
        (BOTH, WIDE, {"aspect_ratio": "1:1"}, (928, 928, 121), None),
        (BOTH, SQUARE, {"size": 512, "frames": 48}, (512, 512, 49), None),
        (BOTH, WIDE, {"size": 640, "frames": 480}, (640, 352, 477), "480 `frames`"),
        (AREA, (832, 480), {}, (832, 480, 81), None),
        (AREA, (3000, 4000), {"seconds": 5}, (544, 720, 81), None),
        (AREA, (9000, 300), {}, (2048, 64, 81), None),
        (SHORTER, (4000, 3000), {}, (1024, 768, 81), None),
        (SHORTER, (1000, 3000), {"frames": 45}, (768, 1360, 49), "45 `frames`"),
        (FIXED, WIDE, {"aspect_ratio": "9:16"}, (720, 480, 49), "`aspect_ratio` of 9:16"),
        (FIXED, (900, 600), {"size": 1024, "seconds": 9}, (720, 480, 49), "1024 and 9 `seconds`"),
        (DECLARED, TALL, {}, (480, 832, 81), None),
        (DECLARED, WIDE, {"frames": 33}, (832, 480, 33), None),
    ],
)
def test_a_job_gets_what_it_names_or_else_the_models_own(geometry, photo, asked, made, warned):
    shape = geometry.choose(photo, Framing(**asked))
    assert shape == made
    warnings = geometry.departures(photo, Framing(**asked), shape, geometry.fps)
    assert warned in warnings[0] if warned else warnings == []


@pytest.mark.parametrize("asked", [Framing(2048, 129), Framing(seconds=21)])
def test_a_video_past_a_limit_is_refused(asked):
    with pytest.raises(JobError) as refused:
        PLAIN.choose(SQUARE, asked)
    assert refused.value.code == "too_large"


@given(
    st.sampled_from([PLAIN, BOTH, AREA, SHORTER]),
    st.tuples(st.integers(1, 9000), st.integers(1, 9000)),
    st.none() | st.integers(32, MAX_SIZE),
    st.none() | st.integers(2, MAX_FRAMES),
    st.none() | st.sampled_from(["16:9", "9:16", "1:1", "2.39:1", "99999:0.0001"]),
)
def test_every_shape_is_on_the_grid_and_within_the_limits(geometry, photo, size, frames, aspect):
    try:
        shape = geometry.choose(photo, Framing(size, frames, aspect))
    except JobError:
        assert (size or MAX_SIZE) ** 2 * ((frames or 121) + 8) > 0.9 * MAX_CLIP_PIXELS
        return
    assert shape.width % geometry.multiple == shape.height % geometry.multiple == 0
    assert (shape.frames - 1) % geometry.stride == 0 and 2 <= shape.frames <= MAX_FRAMES
    assert min(shape) >= 2 and max(shape) <= MAX_SIZE and prod(shape) <= MAX_CLIP_PIXELS
    assert not size or abs(max(shape[:2]) - size) <= geometry.multiple / 2 + 1
    assert not frames or abs(shape.frames - frames) < geometry.stride
