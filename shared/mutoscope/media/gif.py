"""Writes a looping GIF, a frame at a time.

    file  = "GIF89a" width:u16 height:u16 flags:3 loop frame* ";"
    frame = delay, place, palette and pixels, as Pillow packs them

A frame redraws only the pixels that have changed, so what stands still never flickers, whether from
dither or from a new palette. FFmpeg's encoder can do that with the first frame's palette alone.
"""

import struct
from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from PIL import GifImagePlugin, Image, ImageChops

from mutoscope.media.durations import with_durations
from mutoscope.media.palette import MAX_COLOURS, Palette, Sampler

LOOP_FOR_EVER = b"!\xff\x0bNETSCAPE2.0\x03\x01\0\0\0"
UNCHANGED = MAX_COLOURS  # the transparent index
LEAVE_IN_PLACE = 1  # a frame's disposal
UNSEEN_LEVELS = 2  # a pixel that has moved no further since it was drawn is left as it is
IS_SEEN = [255 * (level > UNSEEN_LEVELS) for level in range(256)]


def write_gif(pictures: Iterable[Image.Image], sides: tuple[int, int], rate: Fraction) -> bytes:
    parts = [b"GIF89a", struct.pack("<HH3B", *sides, 0x70, 0, 0), LOOP_FOR_EVER]
    canvas = _Canvas(*sides)
    for picture, length_cs in with_durations(pictures, rate, 100):
        patch, corner = canvas.draw(picture)
        parts += GifImagePlugin.getdata(
            patch,
            corner,
            duration=10 * length_cs,
            disposal=LEAVE_IN_PLACE,
            include_color_table=True,
            transparency=patch.info.get("transparency"),
        )
    return b"".join([*parts, b";"])


class _Canvas:
    def __init__(self, width: int, height: int) -> None:
        self._sampler = Sampler(width * height)
        self._palette: Palette | None = None
        self._meant: Image.Image | None = None  # each pixel's true colour, when it was last drawn
        self._worst_error = 0  # of the palettes that those pixels were drawn with

    def draw(self, picture: Image.Image) -> tuple[Image.Image, tuple[int, int]]:
        """The patch that turns the last frame into this one, and its top left corner."""
        sample = self._sampler(np.asarray(picture))
        if self._palette is None or not self._palette.suits(sample):
            self._palette = Palette(sample)
        self._worst_error = max(self._worst_error, self._palette.worst_error)
        # Pixels left from a much coarser palette would show as specks, so all are drawn again.
        if self._meant is None or self._worst_error > 2 * self._palette.worst_error + UNSEEN_LEVELS:
            self._meant, self._worst_error = picture.copy(), self._palette.worst_error
            # A transparent index in the first frame would make readers take the GIF for RGBA.
            return self._palette.dithered(picture), (0, 0)
        by_channel = ImageChops.difference(picture, self._meant).point(IS_SEEN * 3)
        changed = by_channel.convert("L").point(IS_SEEN, "1")
        self._meant.paste(picture, mask=changed)
        box = changed.getbbox() or (0, 0, 1, 1)
        patch = self._palette.dithered(picture.crop(box))
        patch.paste(UNCHANGED, mask=ImageChops.invert(changed.crop(box)))
        patch.putpalette(self._palette.colours.tobytes().ljust(3 * 256, b"\0"))
        patch.info["transparency"] = UNCHANGED
        return patch, box[:2]
