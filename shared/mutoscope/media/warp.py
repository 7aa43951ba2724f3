"""Renders layers straight into the 8-bit planes that video encoders take."""

from collections.abc import Iterator

import cv2
import numpy as np
from av import VideoFrame
from PIL import Image

from mutoscope.media.fill import Pixels
from mutoscope.media.flow import Floats, Flow, pixel_centres
from mutoscope.media.layers import Layer
from mutoscope.media.video import RGB_TO_YUV, yuv_frame

STRIP_PIXELS = 8192
EDGE = cv2.BORDER_REPLICATE


def fit_source(picture: Image.Image, flow: Flow, width: int, height: int) -> Image.Image:
    """Warping does not filter, so a larger picture is first shrunk to about a pixel a pixel."""
    wanted = (round(width / flow.crop), round(height / flow.crop))
    larger = picture.width > wanted[0] and picture.height > wanted[1]
    return picture.resize(wanted, Image.Resampling.LANCZOS) if larger else picture


def warp(layers: list[Layer], width: int, height: int) -> Iterator[VideoFrame]:
    for (planes, _), *above in zip(*(_planes(each, width, height) for each in layers), strict=True):
        for front, opacity in above:
            planes = np.asarray(cv2.blendLinear(front, planes, opacity, 1 - opacity))
        yield yuv_frame(planes if above else planes.copy())  # a still layer repeats its planes


def _planes(layer: Layer, width: int, height: int) -> Iterator[tuple[Pixels, Floats]]:
    """For each frame, the layer's 4:2:0 planes and, if it has a matte, their opacity."""
    picture, flow, matte = layer
    luma, *chroma = cv2.split(cv2.transform(np.asarray(picture), RGB_TO_YUV))
    # Bilinear reads are visibly soft, and cubic ones slow. Bilinear reads of a picture that was
    # doubled once are neither. Chroma is read at half its resolution, and loses nothing.
    luma = cv2.resize(luma, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    half_size = np.array(picture.size, dtype=np.float32)[:, None, None] / 2
    in_pixels = (flow.positions + 1) * half_size - 0.5

    across, down = flow.axis(pixel_centres(width)).T.copy(), flow.axis(pixel_centres(height))
    # A chroma sample lies on an even column, halfway between two rows.
    chroma_across, chroma_down = across[:, ::2].copy(), flow.axis(pixel_centres(height // 2))
    planes = np.empty((height * 3 // 2, width), dtype=np.uint8)
    opacity = np.empty(planes.shape if matte is not None else 0, dtype=np.float32)
    for number, positions in enumerate(in_pixels):
        if number == 0 or not np.array_equal(positions, in_pixels[number - 1]):
            x, y = _spread(down, 2 * positions + 0.5, across)
            cv2.remap(luma, x, y, cv2.INTER_LINEAR, planes[:height], EDGE)
            x, y = _spread(chroma_down, positions, chroma_across)
            for plane, out in zip(chroma, planes[height:].reshape(2, -1, width // 2), strict=True):
                cv2.remap(plane, x, y, cv2.INTER_LINEAR, out, EDGE)
            if matte is not None:  # it is soft, so half its resolution will do
                half = cv2.remap(matte, x, y, cv2.INTER_LINEAR, None, EDGE)
                cv2.resize(half, (width, height), opacity[:height])
                opacity[height:].reshape(2, -1, width // 2)[:] = half
        yield planes, opacity


def _spread(down: Floats, nodes: Floats, across: Floats) -> Floats:
    """down @ nodes @ across, in strips so small that BLAS wakes no threads: those would spin
    between frames, on the cores that the encoder needs.
    """
    rows = max(STRIP_PIXELS // across.shape[1], 1)
    strips = np.resize(down, (-(-len(down) // rows), rows, down.shape[1])) @ nodes[:, None]
    return (strips @ across).reshape(2, -1, across.shape[1])[:, : len(down)]
