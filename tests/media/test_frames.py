import numpy as np
import pytest
import torch
from av import VideoFrame
from PIL import Image

from mutoscope.media.video import ENCODINGS, as_video_frame, video_sides, write_video
from samples import difference, frames_of, noise

RGB = np.asarray(noise(10, 6))
GREY = RGB[..., 0]
GREY_AS_RGB = np.dstack([GREY] * 3)
LEFT_CLEAR = np.dstack([RGB, np.tile(np.uint8([0] * 5 + [255] * 5), (6, 1))])
LEFT_WHITE = np.where(LEFT_CLEAR[..., 3:], RGB, 255)
INDEXED = Image.fromarray(np.uint8([[0, 1]]))
INDEXED.putpalette([9, 9, 9, 200, 80, 60])
INDEXED.info["transparency"] = 0

GOOD = {
    "read-only": (RGB, RGB),
    "reversed": (RGB[::-1, :, ::-1], RGB[::-1, :, ::-1]),
    "column-major": (np.asfortranarray(RGB), RGB),
    "grey": (GREY, GREY_AS_RGB),
    "one channel": (GREY[..., None], GREY_AS_RGB),
    "RGBA array": (LEFT_CLEAR, LEFT_WHITE),
    "RGBA": (Image.fromarray(LEFT_CLEAR), LEFT_WHITE),
    "RGBa": (Image.fromarray(LEFT_CLEAR).convert("RGBa"), LEFT_WHITE),
    "La": (Image.new("La", (1, 1)), [[[255] * 3]]),
    "CMYK": (Image.fromarray(RGB).convert("CMYK"), RGB),
    "I;16": (Image.fromarray(GREY.astype(np.uint16) * 257), GREY_AS_RGB),
    "1": (Image.new("1", (1, 1), 1), [[[255] * 3]]),
    "P": (INDEXED, [[[255] * 3, [200, 80, 60]]]),
}
BAD = {
    "0 to 1": (RGB / 255, "float64. Give uint8"),
    "0 to 255": (np.float32(RGB), "float32. Give uint8"),
    "NaN": (np.full((6, 10, 3), np.nan, np.float16), "NaN.*uint8"),
    "int64": (np.int64(RGB), "int64. Give uint8"),
    "uint16": (np.uint16(RGB), "uint16. Give uint8"),
    "bool": (RGB > 9, "bool. Give uint8"),
    "channels first": (RGB.transpose(2, 0, 1), r"\[3, 6, 10\].*channels come first"),
    "a batch": (RGB[None], r"\[1, 6, 10, 3\]"),
    "a row": (RGB[0], r"\[10, 3\]"),
    "F": (Image.fromarray(np.float32(GREY)), "mode F"),
    "I": (Image.fromarray(np.int32(GREY)), "mode I"),
    "empty array": (RGB[:0], "empty"),
    "empty picture": (Image.new("RGB", (0, 4)), "empty"),
    "empty PyAV frame": (VideoFrame(), "empty"),
    "too wide": (np.zeros((2, 20_000, 3), np.uint8), "limit is 16382"),
    "tensor": (torch.tensor(RGB), r"Tensor.*\.cpu\(\)\.numpy\(\)"),
    "None": (None, "is None"),
    "list": (RGB.tolist(), "of type list"),
}


@pytest.mark.parametrize(("frame", "shown"), GOOD.values(), ids=GOOD)
def test_a_frame_that_can_mean_only_one_thing_is_taken(frame, shown):
    assert np.array_equal(as_video_frame(frame).to_ndarray(format="rgb24"), shown)


@pytest.mark.parametrize(("frame", "cause"), BAD.values(), ids=BAD)
def test_any_other_frame_is_refused_with_its_cause(frame, cause):
    with pytest.raises(ValueError, match=cause):
        write_video([RGB, frame], 24, ENCODINGS["mp4"])


def test_a_model_may_draw_over_a_frame_that_it_has_handed_back():
    array, picture = RGB.copy(), Image.fromarray(RGB)
    frames = [as_video_frame(array), as_video_frame(picture)]
    array[:] = 0
    picture.paste("black", (0, 0, 10, 6))
    assert all(np.array_equal(frame.to_ndarray(), RGB) for frame in frames)
    assert as_video_frame(frames[0]) is frames[0]


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_pyav_frames_transparency_is_shown_on_white(name):
    clear = VideoFrame.from_ndarray(np.zeros((16, 16, 4), np.uint8), format="rgba")
    assert frames_of(write_video([clear], 24, ENCODINGS[name])).min() > 250


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_frame_of_another_size_is_scaled_but_never_stretched(name):
    picture = Image.radial_gradient("L").resize((64, 48))
    shown = frames_of(write_video([picture, picture.resize((128, 96))], 24, ENCODINGS[name]))
    assert difference(shown[1], picture.convert("RGB")) < 3
    with pytest.raises(ValueError, match="48 x 64 pixels, but the first was 64 x 48"):
        write_video([picture, picture.resize((48, 64))], 24, ENCODINGS[name])


@pytest.mark.parametrize("name", ENCODINGS)
def test_odd_sides_grow_by_a_pixel_and_stay_sharp(name):
    stripes = np.tile(np.uint8([0, 255]), (31, 32))[:, :63]
    (shown,) = frames_of(write_video([stripes], 24, ENCODINGS[name]))
    assert video_sides(as_video_frame(stripes)) == shown.shape[1::-1] == (64, 32)
    assert difference(shown[:31, :63, 1], stripes) < 6
