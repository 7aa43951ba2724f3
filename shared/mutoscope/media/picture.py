"""Reads a user's picture as upright 8-bit sRGB."""

import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pi_heif
from PIL import Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from mutoscope.errors import JobError
from mutoscope.media import png
from mutoscope.media.bit_depth import on_white, split_alpha, to_eight_bits
from mutoscope.media.metadata import SIDEWAYS, Colours, orientation_of
from mutoscope.protocol.limits import MAX_PICTURE_PIXELS

# Pillow tries these readers alone: some of its others run outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF")
HEADROOM = 1.5  # pixels kept beyond the video's size, for a crop or a zoom to draw on
PIXEL_LIMIT = f"the limit is {MAX_PICTURE_PIXELS:,} pixels."
MAX_HEADER_READS = 600_000  # the largest file takes 500,000 if it is all one GIF comment
MAX_EXIF_SEGMENTS = 16  # of 64 kB. The tags that matter are in the first.

pi_heif.register_heif_opener()
warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
warnings.filterwarnings("ignore", category=UserWarning, module="PIL")  # damage gets our message


def check_header(data: bytes) -> tuple[int, int]:
    """The upright width and height. Raises JobError for what shows without decoding any pixels."""
    with _job_errors():
        stored = _open(data)
    return _turned(stored.size, orientation_of(stored))


def check_pixels(data: bytes) -> None:
    """Raises JobError for what shows only in decoding, which it does as small as it can."""
    read_picture(data, lambda *_: (2, 2))


def read_picture(data: bytes, sides_for: Callable[[int, int], tuple[int, int]]) -> Image.Image:
    """The whole picture (an animation's first frame), reduced if it is much larger than its video.

    `sides_for` gives the video's width and height for the picture's full, upright ones, and its
    last call has the true ones. A crop to the video's proportions keeps HEADROOM times its sides.
    """

    def least_for(sides: tuple[int, int]) -> tuple[int, int]:
        width, height = sides_for(*_turned(sides, turn))
        return _turned((math.ceil(width * HEADROOM), math.ceil(height * HEADROOM)), turn)

    with _job_errors():
        stored = _open(data)
    turn, colours = orientation_of(stored), Colours(stored, data)
    least = least_for(stored.size)
    with _job_errors():
        stored.draft(None, least)
        expected = stored.size
        stored.load()
    if stored.size != expected:  # a HEIC's or a TIFF's header may not tell how it is turned
        least = least_for(stored.size)
    factor = min(stored.width // least[0], stored.height // least[1])
    with _job_errors():
        picture = to_eight_bits(stored)
        del stored  # a full-sized copy
        if turn is not None:
            picture = picture.transpose(turn)
        picture, alpha = split_alpha(picture.reduce(factor) if factor > 1 else picture)
        picture = on_white(colours.to_srgb(picture), alpha)
    picture.info.clear()  # or a model's library would turn it, or convert it, a second time
    return picture


def _turned(sides: tuple[int, int], turn: Image.Transpose | None) -> tuple[int, int]:
    return (sides[1], sides[0]) if turn in SIDEWAYS else sides


def _open(data: bytes) -> ImageFile:
    pixels, info = png.split_png(data) if data.startswith(png.SIGNATURE) else (data, {})
    file = _File(pixels)
    stored = Image.open(file, formats=FORMATS)
    file.is_at_header = False
    stored.info.update(info.items())
    if stored.width * stored.height > MAX_PICTURE_PIXELS:
        size = f"{stored.width:,} x {stored.height:,}"
        raise JobError("too_large", f"The picture is {size} pixels, and {PIXEL_LIMIT}")
    return stored


class _File(io.BytesIO):
    """Bounds what a header can cost. Pillow keeps every piece of metadata, so millions of empty
    ones would take gigabytes, and it joins a JPEG's EXIF segments in quadratic time.
    """

    is_at_header = True
    _reads = _exif_segments = 0

    def read(self, size: int | None = -1, /) -> bytes:
        piece = super().read(size)
        if not self.is_at_header:
            return piece
        self._reads += 1
        if self._reads > MAX_HEADER_READS:
            raise JobError(
                "too_large",
                "The picture's metadata comes in too many pieces. Save it again without metadata.",
            )
        if piece.startswith(b"Exif\0\0"):
            self._exif_segments += 1
            if self._exif_segments > MAX_EXIF_SEGMENTS:
                return bytes(len(piece))
        return piece


@contextmanager
def _job_errors() -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except Image.DecompressionBombError as error:
        message = f"The picture unpacks to far too much: {PIXEL_LIMIT}"
        raise JobError("too_large", message) from error
    except UnidentifiedImageError as error:
        raise JobError(
            "invalid",
            "The image is not a JPEG, PNG, WebP, HEIC, AVIF, GIF, BMP or TIFF picture, or its "
            "header is truncated or damaged.",
        ) from error
    except Exception as error:  # each decoder has exceptions of its own
        if "Exif" in str(error):  # libavif reads no picture whose EXIF it cannot parse
            message = "The picture's EXIF metadata cannot be read. Save it again without metadata."
            raise JobError("invalid", message) from error
        raise JobError("invalid", f"The picture is truncated or damaged: {error}") from error
