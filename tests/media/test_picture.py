from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from mutoscope import JobError
from mutoscope.media.picture import read_picture
from samples import PHOTO, TINY, difference, noise, saved

UPRIGHT = Image.open(PHOTO).crop((100, 0, 400, 200))
GREY = np.asarray(UPRIGHT.convert("L"))


def read(data):
    return read_picture(data, 300)[0]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("PNG", "P"), ("WEBP", "RGB"),
        ("AVIF", "RGB"), ("GIF", "RGB"), ("BMP", "RGB"), ("TIFF", "CMYK"), ("TIFF", "YCbCr"),
    ],
)  # fmt: skip
def test_every_format_gives_the_same_picture(kind, mode):
    stored = UPRIGHT.quantize() if mode == "P" else UPRIGHT.convert(mode)
    picture, size = read_picture(saved(stored, kind), 300)
    assert size == (300, 200) and difference(picture, UPRIGHT) < 4


def test_an_iphones_heic_is_upright():
    """The file is our example photo, stored on its side with a rotation to undo that."""
    data = (Path(__file__).parent / "sideways.heic").read_bytes()
    picture, size = read_picture(data, 300)
    assert size == (300, 200) and difference(picture, UPRIGHT) < 4


@pytest.mark.parametrize(
    ("kind", "levels"),
    [
        ("PNG", GREY.astype(np.uint16) * 257),
        ("TIFF", GREY.astype(">u2") * 257),
        ("TIFF", GREY.astype(np.int32) * 257),
        ("TIFF", GREY.astype(np.float32) / 255),
    ],
    ids=["png 16", "tiff 16", "tiff 32", "tiff float"],
)
def test_deep_greys_keep_their_tones(kind, levels):
    assert difference(read(saved(Image.fromarray(levels), kind)).convert("L"), GREY) < 0.5


def test_sixteen_bit_colour_keeps_its_tones():
    codec = av.CodecContext.create("png", "w")
    codec.width, codec.height, codec.pix_fmt = 300, 200, "rgb48be"
    frame = av.VideoFrame.from_ndarray(np.asarray(UPRIGHT).astype(np.uint16) * 257, "rgb48be")
    (packet,) = [*codec.encode(frame), *codec.encode()]
    assert difference(read(bytes(packet)), UPRIGHT) < 0.5


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "TIFF", "PNG", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_rotated_phone_photo_comes_out_upright(kind, orientation):
    pixels = np.asarray(UPRIGHT)
    stored = {
        1: pixels, 2: pixels[:, ::-1], 3: pixels[::-1, ::-1], 4: pixels[::-1],
        5: pixels.swapaxes(0, 1), 6: np.rot90(pixels), 7: np.rot90(pixels)[:, ::-1],
        8: np.rot90(pixels, -1),
    }[orientation]  # fmt: skip
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture, size = read_picture(saved(Image.fromarray(stored), kind, exif=exif), 300)
    assert size == (300, 200) and difference(picture, UPRIGHT) < 4


def test_a_colour_profile_is_applied():
    """An sRGB profile with its red and blue primaries swapped turns stored red into blue."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    red = Image.new("RGB", (8, 8), "red")
    assert difference(read(saved(red, icc_profile=swapped)).getpixel((0, 0)), (0, 0, 255)) < 2
    assert read(saved(red, icc_profile=b"damaged")).getpixel((0, 0)) == (255, 0, 0)


def test_transparency_is_shown_on_white():
    assert read(saved(Image.new("RGBA", (8, 8), (9, 9, 9, 0)))).getpixel((0, 0)) == (255, 255, 255)


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 600))
def test_the_video_has_even_sides_in_the_pictures_proportions(width, height, size):
    _, sides = read_picture(saved(Image.new("L", (width, height))), size)
    scale = size // 2 * 2 / max(width, height)
    assert max(sides) == size // 2 * 2 and not any(side % 2 for side in sides)
    assert sides == pytest.approx((width * scale, height * scale), abs=2)


@pytest.mark.parametrize("kind", ["EPS", "PPM", "TGA", "ICO"])
def test_pillows_other_readers_are_never_tried(kind):
    with pytest.raises(JobError, match="not a JPEG"):
        read(saved(UPRIGHT, kind))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"])
@given(share=st.floats(0, 0.8))
def test_a_truncated_file_is_invalid(kind, share):
    data = saved(noise(40, 40), kind)
    with pytest.raises(JobError, match="truncated"):
        read(data[: int(len(data) * share)])


@given(st.integers(0, 80), st.binary(min_size=1, max_size=4))
def test_a_damaged_header_gives_a_picture_or_a_job_error(at, junk):
    try:
        assert read(TINY[:at] + junk + TINY[at + len(junk) :]).mode == "RGB"
    except JobError as error:
        assert error.code in ("invalid", "too_large")
