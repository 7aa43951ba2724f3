import io
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile, ImageOps

from mutoscope import JobError
from mutoscope.media.picture import check_header, read_picture
from samples import PHOTO, TINY, difference, noise, saved

UPRIGHT = Image.open(PHOTO).crop((100, 0, 400, 200))
GREY = np.asarray(UPRIGHT.convert("L"))


def read(data):
    return read_picture(data, lambda width, height: (width, height))


def asked_and_read(data, sides=(300, 200)):
    """The sides that the video's were last chosen for, and the picture."""
    asked = []
    picture = read_picture(data, lambda *upright: asked.append(upright) or sides)
    return asked[-1], picture


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("PNG", "P"), ("WEBP", "RGB"),
        ("AVIF", "RGB"), ("GIF", "RGB"), ("BMP", "RGB"), ("TIFF", "CMYK"), ("TIFF", "YCbCr"),
    ],
)  # fmt: skip
def test_every_format_gives_the_same_picture(kind, mode):
    stored = UPRIGHT.quantize() if mode == "P" else UPRIGHT.convert(mode)
    size, picture = asked_and_read(saved(stored, kind))
    assert size == (300, 200) and difference(picture, UPRIGHT) < 4


def test_an_iphones_heic_is_upright():
    """The file is our example photo, stored on its side with a rotation to undo that."""
    data = (Path(__file__).parent / "sideways.heic").read_bytes()
    size, picture = asked_and_read(data)
    assert size == check_header(data) == (300, 200) and difference(picture, UPRIGHT) < 4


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
    data = saved(Image.fromarray(stored), kind, exif=turned(orientation))
    size, picture = asked_and_read(data)
    assert size == check_header(data) == (300, 200) and difference(picture, UPRIGHT) < 4
    assert ImageOps.exif_transpose(picture).tobytes() == picture.tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"])
def test_checking_a_header_decodes_no_pixels(kind, monkeypatch):
    data, decoded = saved(UPRIGHT, kind), []
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda picture: decoded.append(kind))
    assert check_header(data) == (300, 200) and not decoded


def test_a_turn_that_shows_only_in_decoding_reaches_the_last_call():
    stored = UPRIGHT.transpose(Image.Transpose.ROTATE_90)
    size, picture = asked_and_read(saved(stored, "TIFF", tiffinfo={700: b'tiff:Orientation="6"'}))
    assert size == (300, 200) and difference(picture, UPRIGHT) == 0


def test_a_colour_profile_is_applied():
    """An sRGB profile with its red and blue primaries swapped turns stored red into blue."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    red = Image.new("RGB", (8, 8), "red")
    assert difference(read(saved(red, icc_profile=swapped)).getpixel((0, 0)), (0, 0, 255)) < 2
    assert read(saved(red, icc_profile=b"damaged")).getpixel((0, 0)) == (255, 0, 0)


def test_transparency_is_shown_on_white():
    assert read(saved(Image.new("RGBA", (8, 8), (9, 9, 9, 0)))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@given(
    photo=st.tuples(st.integers(1, 900), st.integers(1, 900)),
    video=st.tuples(st.integers(2, 200), st.integers(2, 200)),
    is_sideways=st.booleans(),
)
def test_a_crop_to_the_videos_proportions_keeps_its_headroom(kind, photo, video, is_sideways):
    stored = Image.new("L", photo[::-1] if is_sideways else photo)
    asked, picture = asked_and_read(saved(stored, kind, exif=turned(1 + 5 * is_sideways)), video)
    headroom = min(np.divide(picture.size, video))
    assert asked == photo
    assert headroom >= 1.5 or picture.size == photo
    assert headroom <= 3.5
    (width, height), (full_width, full_height) = picture.size, photo
    assert abs(width * full_height - height * full_width) <= max(photo)  # nothing is cropped


def test_a_large_jpeg_is_decoded_at_the_least_scale_that_will_do():
    data = saved(UPRIGHT.resize((2400, 1600)), "JPEG")
    with Image.open(io.BytesIO(data)) as quarter:
        quarter.draft(None, (600, 400))
        assert asked_and_read(data, (300, 200))[1].tobytes() == quarter.tobytes()
    assert asked_and_read(data, (300, 300))[1].size == (1200, 800)


@pytest.mark.parametrize("error", [JobError("invalid", "Too narrow."), KeyError("a bug")])
def test_an_error_in_choosing_the_sides_is_not_blamed_on_the_picture(error):
    def sides_for(width, height):
        raise error

    with pytest.raises(type(error)) as raised:
        read_picture(TINY, sides_for)
    assert raised.value is error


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
