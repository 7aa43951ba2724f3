import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from mutoscope import JobError
from mutoscope.media.picture import check_header, read_picture
from samples import difference, noise, saved

BRICK = (200, 80, 60)
WIDE = noise(12, 8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_FOR_BLUE = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
P3_POINTS = (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
SRGB_POINTS = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
# From linear RGB to linear sRGB, by CICP's code point for the primaries.
MATRICES = {
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
}


def read(data):
    return read_picture(data, lambda width, height: (width, height))


def colour_of(data):
    return read(data).getpixel((2, 2))


def flat(colour=BRICK):
    return Image.new("RGB", (8, 8), colour)


def in_srgb(pixels, primaries):
    signal = np.asarray(pixels) / 255
    light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    light = (light @ np.transpose(MATRICES[primaries])).clip(0, 1)
    return 255 * np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(picture, *chunks, at=33):
    data = saved(picture)
    return data[:at] + b"".join(chunks) + data[at:]


def jpeg(picture, segments):
    data = saved(picture, "JPEG")
    return data[:2] + segments + data[2:]


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def cicp(primaries, transfer, full_range=1):
    return chunk(b"cICP", bytes([primaries, transfer, 0, full_range]))


def gama(gamma):
    return chunk(b"gAMA", struct.pack(">I", round(gamma * 100_000)))


def chrm(points):
    return chunk(b"cHRM", struct.pack(">8I", *(round(point * 100_000) for point in points)))


def iccp(profile):
    return chunk(b"iCCP", b"name\0\0" + zlib.compress(profile, 1))


def with_nclx(data, primaries, transfer):
    at = data.index(b"colrnclx") + 8
    return data[:at] + struct.pack(">HH", primaries, transfer) + data[at + 4 :]


def sideways_exif(padding=0):
    exif = Image.Exif()
    exif[0x0112], exif[0x010E] = 6, "x" * padding
    return exif.tobytes()


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    "kind", ["zTXt", "iTXt", "tEXt", "private", "XMP", "hex EXIF", "eXIf", "many"]
)
def test_a_png_with_large_metadata_is_read_and_turned(kind, at):
    text, exif = b"x" * 2_000_000, sideways_exif(2_000_000)
    xmp = zlib.compress(text + b'tiff:Orientation="6"')
    digits = zlib.compress(b"\nexif\n%d\n%s\n" % (len(exif), exif.hex("\n", 36).encode()))
    turn = chunk(b"eXIf", sideways_exif()[6:])
    chunks = {
        "zTXt": chunk(b"zTXt", b"notes\0\0" + zlib.compress(text)) + turn,
        "iTXt": chunk(b"iTXt", b"notes\0\1\0\0\0" + zlib.compress(text)) + turn,
        "tEXt": chunk(b"tEXt", b"workflow\0" + text) + turn,
        "private": chunk(b"mkTS", text) + turn,
        "XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + xmp),
        "hex EXIF": chunk(b"zTXt", b"Raw profile type exif\0\0" + digits),
        "eXIf": chunk(b"eXIf", exif[6:]),
        "many": chunk(b"zTXt", b"notes\0\0" + zlib.compress(text[:900_000])) * 100 + turn,
    }[kind]
    data = png(WIDE, chunks, at=at)
    assert check_header(data) == (8, 12)
    assert np.array_equal(read(data), np.rot90(WIDE, -1))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "AVIF", "TIFF"])
def test_a_large_colour_profile_is_applied(kind):
    data = saved(flat("red"), kind, icc_profile=RED_FOR_BLUE + bytes(3_000_000))
    assert colour_of(data) == pytest.approx((0, 0, 255), abs=3)


def test_a_jpeg_whose_exif_takes_many_segments_is_turned():
    exif = sideways_exif(3_000_000)[6:]
    pieces = (exif[at : at + 60_000] for at in range(0, len(exif), 60_000))
    data = jpeg(WIDE, b"".join(segment(0xE1, b"Exif\0\0" + piece) for piece in pieces))
    assert read(data).size == (8, 12)


def test_a_gif_with_a_long_comment_is_read():
    assert colour_of(saved(flat(), "GIF", comment=b"x" * 3_000_000)) == BRICK


@pytest.mark.parametrize("keyword", [b"notes", b"XML:com.adobe.xmp", b"Raw profile type exif"])
def test_text_that_unpacks_to_gigabytes_takes_little_memory(keyword):
    packer = zlib.compressobj(1)
    head, more = (packer.compress(bytes(2**22)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    data = png(flat(), chunk(b"zTXt", keyword + b"\0\0" + head + more * 128) * 4)
    tracemalloc.start()
    try:
        assert colour_of(data) == BRICK
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "make",
    [
        lambda: png(flat(), iccp(bytes(33_000_000))),
        lambda: png(flat(), chunk(b"noTe", b"") * 500_000),
        lambda: jpeg(flat(), segment(0xFE, b"") * 200_000),
        lambda: saved(flat(), "AVIF", exif=sideways_exif(9)).replace(b"MM\0*", b"junk"),
    ],
    ids=["profile", "chunks", "segments", "AVIF's EXIF"],
)
def test_a_refusal_for_metadata_blames_the_metadata(make):
    with pytest.raises(JobError, match="metadata") as raised:
        check_header(make())
    assert "damaged" not in raised.value.message


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_exif_that_makes_no_sense_is_passed_over(kind):
    data = saved(flat(), kind, exif=b"Exif\0\0no such thing")
    assert colour_of(data) == pytest.approx(BRICK, abs=5)


@given(
    st.sampled_from([b"iCCP", b"zTXt", b"iTXt", b"tEXt", b"eXIf", b"cICP", b"gAMA", b"cHRM"]),
    st.sampled_from([b"", b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"interlace\0"]),
    st.one_of(*(st.binary(min_size=size, max_size=size) for size in (0, 1, 4, 9, 32))),
)
def test_no_metadata_makes_a_good_png_unreadable(kind, keyword, junk):
    assert read(png(flat(), gama(0.5), chunk(kind, keyword + junk))).size == (8, 8)


@pytest.mark.parametrize("primaries", MATRICES)
@given(colour=st.tuples(*[st.integers(0, 255)] * 3))
def test_a_pngs_wide_colours_are_converted(primaries, colour):
    data = png(flat(colour), cicp(primaries, 13))
    assert colour_of(data) == pytest.approx(in_srgb(colour, primaries), abs=1)


@pytest.mark.parametrize("primaries", MATRICES)
@pytest.mark.parametrize("kind", ["AVIF", "AVIF with alpha", "animated AVIF", "HEIC"])
def test_wide_colours_in_nclx_are_converted(kind, primaries):
    plain = {
        "AVIF": saved(flat(), "AVIF"),
        "AVIF with alpha": saved(Image.new("RGBA", (8, 8), (*BRICK, 254)), "AVIF"),
        "animated AVIF": saved(flat(), "AVIF", save_all=True, append_images=[flat("blue")]),
        "HEIC": (Path(__file__).parent / "sideways.heic").read_bytes(),
    }[kind]
    wanted = in_srgb(read(plain), primaries)
    assert difference(read(with_nclx(plain, primaries, 13)), wanted) < 0.7


def test_the_colours_of_an_avifs_other_items_are_not_the_pictures():
    data = with_nclx(saved(flat(), "AVIF"), 12, 13)
    at = data.index(b"ipma") + 18
    assert data[at] == 4  # the last of the picture's properties, which is colr
    assert colour_of(data[:at] + b"\0" + data[at + 1 :]) == pytest.approx(BRICK, abs=2)


@pytest.mark.parametrize(
    ("chunks", "shown"),
    [
        ([gama(1)], (229, 152, 79)),
        ([gama(1 / 1.8)], (210, 99, 26)),
        ([gama(1 / 2.2)], (200, 80, 20)),
        ([chrm(P3_POINTS)], (200, 80, 20)),
        ([chrm(P3_POINTS), gama(1 / 2.2)], (218, 67, 0)),
        ([chunk(b"sRGB", b"\0"), gama(1)], (200, 80, 20)),
        ([cicp(1, 5)], (189, 56, 3)),
        ([cicp(1, 8)], (229, 152, 79)),
        ([cicp(4, 13)], (234, 71, 0)),
        ([cicp(11, 13)], (212, 69, 0)),
    ],
)
def test_a_png_has_the_colours_that_chromium_shows(chunks, shown):
    assert colour_of(png(flat((200, 80, 20)), *chunks)) == pytest.approx(shown, abs=1)


def test_a_png_that_spells_out_srgb_is_left_as_it_is():
    assert np.array_equal(read(png(WIDE, gama(1 / 2.2), chrm(SRGB_POINTS))), WIDE)


def test_in_a_png_cicp_outranks_a_profile_which_outranks_gamma():
    assert colour_of(png(flat("red"), cicp(1, 13), iccp(RED_FOR_BLUE))) == (255, 0, 0)
    assert colour_of(png(flat(), iccp(SRGB), gama(1))) == BRICK


def test_narrow_range_is_widened():
    assert colour_of(png(flat((16, 235, 126)), cicp(1, 13, full_range=0))) == (0, 255, 128)


@pytest.mark.parametrize(("transfer", "grey", "paper"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_hdr_keeps_its_mid_tones_and_its_highlights(transfer, grey, paper):
    """The signals are ITU-R BT.2408's, for a grey card of 26 nits and a white of 203."""
    ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[None]).convert("RGB")
    levels = np.asarray(read(png(ramp, cicp(9, transfer))), int)[0, :, 1]
    assert levels[round(255 * grey)] == pytest.approx(100, abs=2)
    assert levels[0] == 0 and 220 < levels[round(255 * paper)] < levels[255] - 15
    assert (np.diff(levels) >= 0).all()


@pytest.mark.parametrize(
    ("tags", "shown"),
    [
        ({0xA001: 0xFFFF, 0xA005: {1: "R03"}}, (227, 100, 42)),
        ({0xA001: 2}, (227, 100, 42)),
        ({0xA001: 0xFFFF, 0xA005: {1: "R98"}}, (200, 100, 50)),
        ({0xA001: 0xFFFF}, (200, 100, 50)),
        ({0xA001: 1, 0xA005: {1: "R03"}}, (200, 100, 50)),
    ],
)
def test_a_cameras_adobe_rgb_flag_is_heeded(tags, shown):
    exif = Image.Exif()
    exif[0x8769] = tags
    data = saved(flat((200, 100, 50)), "JPEG", exif=exif, quality=100)
    assert colour_of(data) == pytest.approx(shown, abs=2)


def test_a_tiffs_own_primaries_are_heeded():
    data = saved(flat((200, 80, 20)), "TIFF", tiffinfo={318: P3_POINTS[:2], 319: P3_POINTS[2:]})
    assert colour_of(data) == pytest.approx((218, 67, 0), abs=1)


def test_a_bmps_embedded_profile_is_applied():
    pixels = b"\0\0\xff" * 64
    header = struct.pack("<IiiHH40x4s52xII4x", 124, 8, 8, 1, 24, b"DEBM", 316, len(RED_FOR_BLUE))
    data = struct.pack("<2s8xI", b"BM", 138) + header + pixels + RED_FOR_BLUE
    assert colour_of(data) == pytest.approx((0, 0, 255), abs=2)
