"""Reads a user's picture as upright 8-bit sRGB."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pi_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from mutoscope.errors import JobError
from mutoscope.protocol.limits import MAX_PICTURE_PIXELS

# Pillow tries these readers alone: some of its others run outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF")
HEADROOM = 1.5  # pixels kept beyond the video's size, for a crop or a zoom to draw on
SRGB = ImageCms.createProfile("sRGB")

pi_heif.register_heif_opener()
warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
warnings.filterwarnings("ignore", category=UserWarning, module="PIL")  # damage gets our message


@contextmanager
def _opened(data: bytes) -> Iterator[ImageFile]:
    limit = f"the limit is {MAX_PICTURE_PIXELS:,} pixels."
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > MAX_PICTURE_PIXELS:
            size = f"{picture.width:,} x {picture.height:,}"
            raise JobError("too_large", f"The picture is {size} pixels, and {limit}")
        yield picture
    except JobError:
        raise
    except Image.DecompressionBombError as error:
        raise JobError("too_large", f"The picture unpacks to far too much: {limit}") from error
    except UnidentifiedImageError as error:
        raise JobError(
            "invalid",
            "The image is not a JPEG, PNG, WebP, HEIC, AVIF, GIF, BMP or TIFF picture, or its "
            "header is truncated or damaged.",
        ) from error
    except Exception as error:  # each decoder has exceptions of its own
        raise JobError("invalid", f"The picture is truncated or damaged: {error}") from error


def check_header(data: bytes) -> None:
    """Raises JobError for what shows without decoding any pixels."""
    with _opened(data):
        pass


def read_picture(data: bytes, size: int) -> tuple[Image.Image, tuple[int, int]]:
    """The picture (an animation's first frame), and the width and height of its video.

    The video's longer side is `size`, and both sides are even, as H.264 needs. A picture much
    larger than that comes back reduced.
    """
    with _opened(data) as stored:
        scale = size // 2 * 2 / max(stored.size)
        sides = sorted(max(2, 2 * round(side * scale / 2)) for side in stored.size)
        width, height = (math.ceil(side * scale * HEADROOM) for side in stored.size)
        stored.draft(None, (width, height))
        stored.load()
        profile = stored.info.get("icc_profile")
        ImageOps.exif_transpose(stored, in_place=True)
        picture = _to_eight_bits(stored)
        if (factor := int(max(picture.size) / (size * HEADROOM))) > 1:
            picture = picture.reduce(factor)
        short, long = sides
        video_size = (long, short) if stored.width >= stored.height else (short, long)
        return _to_srgb(picture, profile), video_size


def _to_eight_bits(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep greys to white. A float picture runs from 0 to 1.
        levels = np.nan_to_num(np.asarray(picture, dtype=np.float32))
        if picture.mode.startswith("I;16"):
            bits = getattr(picture, "tag_v2", {}).get(258, (16,))[0]  # a TIFF may use only 12
            white = 2.0**bits - 1
        else:
            whites = (1, 255, 65535, 2**31) if picture.mode == "F" else (255, 65535, 2**31)
            white = next((w for w in whites if levels.max() <= 1.5 * w), levels.max())
        return Image.fromarray((levels * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if picture.has_transparency_data:
        return picture.convert("LA" if picture.mode in ("1", "L", "LA") else "RGBA")
    return (
        picture.convert({"1": "L", "P": "RGB"}[picture.mode]) if picture.mode in "1P" else picture
    )


def _to_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    alpha = picture.getchannel("A") if picture.mode in ("LA", "RGBA") else None
    if alpha:
        picture = picture.convert(picture.mode[:-1])
    try:
        if profile:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            picture = ImageCms.profileToProfile(picture, source, SRGB, outputMode="RGB") or picture
    except (OSError, ImageCms.PyCMSError):
        pass  # browsers, too, show a picture with an unusable profile as sRGB
    picture = picture.convert("RGB")
    return (
        Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)
        if alpha
        else picture
    )
