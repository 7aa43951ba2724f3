"""Paints over a hole in a picture, carrying the straight lines around it on into it."""

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray

from mutoscope.media.flow import Floats

Pixels = NDArray[np.uint8]

COARSE = 96  # pixels along the longer side, for all that varies slowly
REACH = 0.12  # of that side: no motion uncovers the hole any deeper
STEPS = 10


def inpaint(picture: Pixels, hole: NDArray[np.bool_]) -> Pixels:
    """Where the surroundings have a clear direction, a pixel takes the colour of the nearest known
    one along it. Elsewhere it takes their blur.
    """
    height, width = hole.shape
    known = (~hole).astype(np.float32)
    grey = cv2.GaussianBlur(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), (0, 0), 1).astype(np.float32)
    clear = cv2.erode(known, np.ones((7, 7), np.uint8))  # the hole's own edge is no line
    dx, dy = (cv2.Scharr(grey, cv2.CV_32F, *order) * clear for order in ((1, 0), (0, 1)))
    structure = _spread(cv2.merge([dx * dx - dy * dy, 2 * dx * dy, dx * dx + dy * dy]), clear)
    blur = _spread(picture.astype(np.float32) * known[..., None], known)
    filled = cv2.copyTo(
        cv2.resize(blur.astype(np.uint8), (width, height)), hole.view(np.uint8), picture.copy()
    )

    depth = cv2.distanceTransform(hole.view(np.uint8), cv2.DIST_L2, 3)
    reach = REACH * max(width, height)
    rows, columns = np.nonzero(hole & (depth < reach))
    cosine, sine, energy = cv2.resize(structure, (width, height))[rows, columns].T
    angle = np.arctan2(sine, cosine) / 2 + np.pi / 2
    ways = np.array([1, -1], np.float32)[:, None]
    across, down = ways * np.cos(angle), ways * np.sin(angle)
    far, centres = np.zeros_like(across), np.array([rows, columns], np.float32) + 0.5
    for _ in range(STEPS):  # no known pixel is nearer than the depth, so a step of it is safe
        y = (centres[0] + far * down).clip(0, height - 1).astype(np.int32)
        x = (centres[1] + far * across).clip(0, width - 1).astype(np.int32)
        far += 1.5 * (left := depth.take(reached := y * width + x))
    far[left > 0] = np.inf
    nearest = picture.reshape(-1, 3).take(np.where(far[1] < far[0], *reached[::-1]), axis=0)
    clarity = (np.hypot(cosine, sine) / (energy + 1)).clip(0, 0.8) / 0.8
    trust = (clarity**2 * (2 - far.min(0) / reach).clip(0, 1))[:, None]
    filled[rows, columns] = trust * nearest + (1 - trust) * filled[rows, columns]
    return np.asarray(filled)


def _spread(weighted: MatLike, weights: MatLike) -> Floats:
    """Coarse averages of the known values, in which the nearest count far more."""
    scale = COARSE / max(weights.shape)
    size = [max(round(side * scale), 1) for side in weights.shape[::-1]]
    small = cv2.resize(cv2.merge([weighted, weights]), size, interpolation=cv2.INTER_AREA)
    total = 1e-6 * small.mean((0, 1))
    for spread, share in ((1.5, 1), (4, 0.03), (12, 0.001)):
        total = total + share * cv2.GaussianBlur(small, (0, 0), spread)
    return np.asarray(total[..., :3] / (total[..., 3:] + 1e-12), np.float32)
