"""What a picture's metadata says about showing it: which way is up, and what its colours mean.

Metadata that makes no sense is passed over, as browsers do: the pixels are still good.
"""

import io
import math
import struct
from contextlib import suppress
from typing import Any

from PIL import Image, ImageCms
from PIL.ExifTags import IFD, Base, Interop

from mutoscope.media.avif import primaries_and_transfer
from mutoscope.media.colour import ADOBE_RGB, BT709, Primaries, Space, is_gamut, to_srgb

SRGB = ImageCms.createProfile("sRGB")
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = {TURNS[orientation] for orientation in (5, 6, 7, 8)}
EXIF_SRGB, EXIF_ADOBE_RGB = 1, 2
ADOBE_GAMMA = 563 / 256


def orientation_of(stored: Image.Image) -> Image.Transpose | None:
    """What makes the decoded pixels upright."""
    if stored.format == "TIFF":  # its reader turns it
        return None
    with suppress(Exception):
        return TURNS.get(_exif(stored).get(Base.Orientation, 1))
    return None


class Colours:
    """A picture's ICC profile, and the space that holds if it has no usable one."""

    def __init__(self, stored: Image.Image, data: bytes) -> None:
        self._profile = _bmp_profile(data) if stored.format == "BMP" else None
        self._space = Space()
        if cicp := stored.info.get("cicp"):  # in a PNG it outranks a profile
            self._space = Space.from_cicp(cicp[0], cicp[1], is_full_range=cicp[3] != 0)
            return
        self._profile = self._profile or stored.info.get("icc_profile")
        with suppress(Exception):
            self._space = _coded(stored, data) or _in_png(stored.info) or _in_exif(_exif(stored))

    def to_srgb(self, picture: Image.Image) -> Image.Image:
        if self._profile:
            with suppress(OSError, TypeError, ImageCms.PyCMSError):
                source = ImageCms.ImageCmsProfile(io.BytesIO(self._profile))
                return ImageCms.profileToProfile(picture, source, SRGB, outputMode="RGB") or picture
        return to_srgb(picture, self._space)


def _exif(stored: Image.Image) -> Image.Exif:
    return Image.Image.getexif(stored)  # a PNG's own method would decode it


def _bmp_profile(data: bytes) -> bytes | None:
    """Pillow skips the end of a version 5 header, which says where a profile is embedded."""
    if data[14:18] != struct.pack("<I", 124) or data[70:74] != b"DEBM":
        return None
    offset, size = struct.unpack_from("<II", data, 126)
    return data[14 + offset : 14 + offset + size]


def _coded(stored: Image.Image, data: bytes) -> Space | None:
    """Encoders write sRGB's code points when they are told none, so those settle nothing."""
    if nclx := stored.info.get("nclx_profile"):
        space = Space.from_cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    elif stored.format == "AVIF" and (points := primaries_and_transfer(data)):
        space = Space.from_cicp(*points)
    else:
        return None
    return None if space == Space() else space


def _in_png(info: dict[Any, Any]) -> Space | None:
    """Browsers heed cHRM only beside gAMA, and neither beside sRGB."""
    if "srgb" in info:
        return Space()
    return _measured(info.get("chromaticity", ()), 1 / info["gamma"]) if info.get("gamma") else None


def _in_exif(exif: Image.Exif) -> Space:
    tags = exif.get_ifd(IFD.Exif)
    if tags.get(Base.ColorSpace) == EXIF_SRGB:
        return Space()
    # A camera that is set to Adobe RGB embeds no profile. It names DCF's option file, R03.
    index = exif.get_ifd(IFD.Interop).get(Interop.InteropIndex) if IFD.Interop in tags else None
    if index == "R03" or tags.get(Base.ColorSpace) == EXIF_ADOBE_RGB:
        return Space(ADOBE_RGB, gamma=ADOBE_GAMMA)
    points = (*exif.get(Base.WhitePoint, ()), *exif.get(Base.PrimaryChromaticities, ()))
    return _measured(tuple(map(float, points)), float(tags.get(Base.Gamma, 2.2)))


def _measured(primaries: Primaries, gamma: float) -> Space:
    """Many programs describe plain sRGB in these terms, with a gamma of 2.2 for its curve."""
    if not is_gamut(primaries) or math.dist(primaries, BT709) < 0.005:
        primaries = BT709
    if not 0.1 <= gamma <= 10 or (primaries == BT709 and abs(gamma - 2.2) < 0.05):
        return Space(primaries)
    return Space(primaries, gamma=gamma)
