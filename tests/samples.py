"""Pictures to send, and ways to look at what comes back."""

import io
import struct
import zlib

import av
import numpy as np
from PIL import Image

from mutoscope.models.builtin.model import EXAMPLE_PHOTOS

PHOTO = EXAMPLE_PHOTOS / "astronaut.jpg"


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def bomb(side):
    """A PNG that declares side x side pixels."""
    data = saved(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def frames_of(video):
    """[frames, height, width, 3]"""
    if video[8:12] == b"WEBP":
        picture = Image.open(io.BytesIO(video))
        frames = [picture.seek(i) or picture.convert("RGB") for i in range(picture.n_frames)]
        return np.stack(frames)
    with av.open(io.BytesIO(video)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


TINY = saved(noise(48, 32))
