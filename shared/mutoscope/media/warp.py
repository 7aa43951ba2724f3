"""Renders a flow over a picture, straight into the 8-bit planes that video encoders take."""

from collections.abc import Iterator

import cv2
import numpy as np
from av import VideoFrame
from PIL import Image

from mutoscope.media.flow import Floats, Flow, pixel_centres
from mutoscope.media.video import RGB_TO_YUV, yuv_frame

STRIP_PIXELS = 8192


def fit_source(picture: Image.Image, flow: Flow, width: int, height: int) -> Image.Image:
    """Warping does not filter, so a larger picture is first shrunk to about a pixel a pixel."""
    wanted = (round(width / flow.crop), round(height / flow.crop))
    larger = picture.width > wanted[0] and picture.height > wanted[1]
    return picture.resize(wanted, Image.Resampling.LANCZOS) if larger else picture


def warp(picture: Image.Image, flow: Flow, width: int, height: int) -> Iterator[VideoFrame]:
    source = fit_source(picture, flow, width, height)
    luma, *chroma = cv2.split(cv2.transform(np.asarray(source), RGB_TO_YUV))
    # Bilinear reads are visibly soft, and cubic ones slow. Bilinear reads of a picture that was
    # doubled once are neither. Chroma is read at half its resolution, and loses nothing.
    luma = cv2.resize(luma, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    half_size = np.array(source.size, dtype=np.float32)[:, None, None] / 2
    in_pixels = (flow.positions + 1) * half_size - 0.5

    across, down = flow.axis(pixel_centres(width)).T.copy(), flow.axis(pixel_centres(height))
    # A chroma sample lies on an even column, halfway between two rows.
    chroma_across, chroma_down = across[:, ::2].copy(), flow.axis(pixel_centres(height // 2))
    edge = cv2.BORDER_REPLICATE
    for positions in in_pixels:
        planes = np.empty((height * 3 // 2, width), dtype=np.uint8)
        x, y = _spread(down, 2 * positions + 0.5, across)
        cv2.remap(luma, x, y, cv2.INTER_LINEAR, planes[:height], edge)
        x, y = _spread(chroma_down, positions, chroma_across)
        for plane, out in zip(chroma, planes[height:].reshape(2, -1, width // 2), strict=True):
            cv2.remap(plane, x, y, cv2.INTER_LINEAR, out, edge)
        yield yuv_frame(planes)


def _spread(down: Floats, nodes: Floats, across: Floats) -> Floats:
    """down @ nodes @ across, in strips so small that BLAS wakes no threads: those would spin
    between frames, on the cores that the encoder needs.
    """
    rows = max(STRIP_PIXELS // across.shape[1], 1)
    strips = np.resize(down, (-(-len(down) // rows), rows, down.shape[1])) @ nodes[:, None]
    return (strips @ across).reshape(2, -1, across.shape[1])[:, : len(down)]
