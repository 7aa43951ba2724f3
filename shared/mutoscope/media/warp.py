"""Renders layers straight into the 8-bit planes that video encoders take."""

from collections.abc import Iterator

import cv2
import numpy as np
from av import VideoFrame
from PIL import Image

from mutoscope.media.flow import Floats, Flow, pixel_centres
from mutoscope.media.inpaint import Pixels
from mutoscope.media.layers import Layer
from mutoscope.media.video import RGB_TO_YUV, yuv_frame

STRIP_PIXELS = 4096
EDGE = cv2.BORDER_REPLICATE
EVERYWHERE = np.s_[:, :]


def fit_source(picture: Image.Image, flow: Flow, width: int, height: int) -> Image.Image:
    """Warping does not filter, so a larger picture is first shrunk to about a pixel a pixel."""
    wanted = (round(width / flow.crop), round(height / flow.crop))
    larger = picture.width > wanted[0] and picture.height > wanted[1]
    return picture.resize(wanted, Image.Resampling.LANCZOS) if larger else picture


def warp(layers: list[Layer], width: int, height: int) -> Iterator[VideoFrame]:
    bottom, *above = (_Source(layer, width, height) for layer in layers)
    positions = layers[0].flow.positions
    behind = np.empty((height * 3 // 2, width), dtype=np.uint8)
    for number in range(len(positions)):
        if number == 0 or not np.array_equal(positions[number], positions[number - 1]):
            bottom.draw(number, _split(behind))
        planes = behind.copy()
        for source in above:
            source.draw_over(number, _split(planes))
        yield yuv_frame(planes)


def _split(planes: Pixels) -> list[Pixels]:
    """Views of a 4:2:0 frame's Y, U and V."""
    height, width = len(planes) * 2 // 3, planes.shape[1]
    return [planes[:height], *planes[height:].reshape(2, -1, width // 2)]


class _Source:
    """A layer, made ready for reading."""

    def __init__(self, layer: Layer, width: int, height: int) -> None:
        picture, flow, self._matte = layer
        luma, *chroma = cv2.split(cv2.transform(np.asarray(picture), RGB_TO_YUV))
        # Bilinear reads are visibly soft, and cubic ones slow. Bilinear reads of a picture that was
        # doubled once are neither. Chroma is read at half its resolution, and loses nothing.
        self._planes = [cv2.resize(luma, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC), *chroma]
        half_size = np.array(picture.size, dtype=np.float32)[:, None, None] / 2
        self._nodes = (flow.positions + 1) * half_size - 0.5
        self._across = flow.axis(pixel_centres(width)).T.copy()
        self._down = flow.axis(pixel_centres(height))
        # A chroma sample lies on an even column, halfway between two rows.
        self._chroma_across = self._across[:, ::2].copy()
        self._chroma_down = flow.axis(pixel_centres(height // 2))

    def draw(self, number: int, planes: list[Pixels]) -> None:
        luma, chroma = self._luma_reads(number, EVERYWHERE), self._chroma_reads(number)
        for source, (x, y), out in zip(self._planes, (luma, chroma, chroma), planes, strict=True):
            cv2.remap(source, x, y, cv2.INTER_LINEAR, out, EDGE)

    def draw_over(self, number: int, planes: list[Pixels]) -> None:
        """Only within the box around its matte, which for most subjects is a small part."""
        assert self._matte is not None
        x, y = reads = self._chroma_reads(number)
        # It is soft, so half its resolution will do.
        matte = cv2.remap(self._matte, x, y, cv2.INTER_LINEAR, None, EDGE)
        left, top, width, height = cv2.boundingRect((matte > 0).view(np.uint8))
        half = np.s_[max(top - 1, 0) : top + height + 1, max(left - 1, 0) : left + width + 1]
        full = tuple(slice(2 * side.start, 2 * side.stop) for side in half)
        luma = full, self._luma_reads(number, full), cv2.resize(matte[half], None, fx=2, fy=2)
        chroma = half, reads[:, *half], matte[half]
        for source, part, out in zip(self._planes, (luma, chroma, chroma), planes, strict=True):
            box, (x, y), opacity = part
            front = cv2.remap(source, x, y, cv2.INTER_LINEAR, None, EDGE)
            out[box] = cv2.blendLinear(front, out[box], opacity, 1 - opacity)

    def _luma_reads(self, number: int, box: tuple[slice, ...]) -> Floats:
        return _spread(self._down[box[0]], 2 * self._nodes[number] + 0.5, self._across[:, box[1]])

    def _chroma_reads(self, number: int) -> Floats:
        return _spread(self._chroma_down, self._nodes[number], self._chroma_across)


def _spread(down: Floats, nodes: Floats, across: Floats) -> Floats:
    """down @ nodes @ across, in strips so small that BLAS wakes no threads: those would spin
    between frames, on the cores that the encoder needs.
    """
    (height, grid), width = down.shape, across.shape[1]
    rows = max(STRIP_PIXELS // width, 1)
    end, lines = height - height % rows, nodes @ across
    reads = np.empty((2, height, width), np.float32)
    strips = reads[:, :end].reshape(2, -1, rows, width)
    np.matmul(down[:end].reshape(-1, rows, grid), lines[:, None], out=strips)
    np.matmul(down[end:], lines, out=reads[:, end:])
    return reads
