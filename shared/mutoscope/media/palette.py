"""Chooses a GIF's colours, and tells when a frame needs others."""

import heapq

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Colours = NDArray[np.uint8]  # [count, 3]

MAX_COLOURS = 255  # a GIF has 256, and one stands for "as in the last frame"
SAMPLE_PIXELS = 8192
# A palette is kept until it does worse, by so many levels, than on the frame it was chosen for.
MAX_EXTRA_BIAS, MAX_EXTRA_ERROR = 1.0, 12


class Sampler:
    """Takes a frame's common colours by area, and its rare ones however few pixels have them."""

    def __init__(self, pixel_count: int) -> None:
        # Scattered, since a stride could fall in step with stripes. The same for every frame.
        self._places = np.random.default_rng(0).integers(pixel_count, size=SAMPLE_PIXELS)
        self._numbers = np.arange(pixel_count, dtype=np.int32)

    def __call__(self, pixels: NDArray[np.uint8]) -> Colours:
        flat = pixels.reshape(-1, 3)
        red, green, blue = (flat >> 3).T
        cells = red.astype(np.uint16) << 10 | green.astype(np.uint16) << 5 | blue
        one_in_cell = np.full(2**15, -1, np.int32)
        one_in_cell[cells] = self._numbers
        return flat[np.concatenate([self._places, one_in_cell[one_in_cell >= 0]])]


class Palette:
    def __init__(self, sample: Colours) -> None:
        self.colours = _cut(sample)
        self._holder = Image.new("P", (1, 1))
        self._holder.putpalette(self.colours.tobytes())
        self._bias, self.worst_error = self._misfit(sample)

    def suits(self, sample: Colours) -> bool:
        bias, error = self._misfit(sample)
        return bias <= self._bias + MAX_EXTRA_BIAS and error <= self.worst_error + MAX_EXTRA_ERROR

    def dithered(self, picture: Image.Image) -> Image.Image:
        return picture.quantize(palette=self._holder)

    def _misfit(self, sample: Colours) -> tuple[float, int]:
        """How far the colours lie from the middle of the pixels that they stand for, which grows
        in a fade, and how far the worst pixel lies from its colour, which grows with a new object.
        """
        row = Image.fromarray(sample[None])
        nearest = np.asarray(row.quantize(palette=self._holder, dither=Image.Dither.NONE))[0]
        errors = sample.astype(np.int16) - self.colours[nearest]
        sums = [np.bincount(nearest, channel) for channel in errors.T]
        return np.abs(sums).sum() / errors.size, int(np.abs(errors).max())


def _cut(sample: Colours) -> Colours:
    """Halves the group of colours with the largest squared error, until there are enough groups.

    Pillow's median cut is several times slower and passes over small objects, and its octree has
    only 16 greys.
    """

    def group(points: NDArray[np.float32]) -> tuple[float, int, NDArray[np.float32], int]:
        offsets = points - points.mean(axis=1, keepdims=True)  # [3, count]
        errors = np.einsum("cn,cn->c", offsets, offsets)
        return -float(errors.sum()), next(order), points, int(errors.argmax())

    order = iter(range(2 * MAX_COLOURS))  # breaks ties
    groups = [group(np.ascontiguousarray(sample.T, np.float32))]
    while len(groups) < MAX_COLOURS and groups[0][0] < 0:
        _, _, points, channel = heapq.heappop(groups)
        is_low = points[channel] <= points[channel].mean(dtype=np.float64)
        heapq.heappush(groups, group(points.compress(is_low, axis=1)))
        heapq.heappush(groups, group(points.compress(~is_low, axis=1)))
    return np.round([points.mean(axis=1) for _, _, points, _ in groups]).astype(np.uint8)
