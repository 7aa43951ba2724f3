"""A picture as a background and a subject, each with a motion of its own."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mutoscope.media.flow import Floats, Flow
from mutoscope.media.inpaint import inpaint

OUTLINE_PIXELS = 160  # along the longer side
DOUBT_PIXELS = 12  # how far a guess may be off, at that size
LEAST_SHARE, MOST_SHARE = 0.01, 0.9


class Layer(NamedTuple):
    """`matte` is each pixel's opacity. The bottom layer has none."""

    picture: Image.Image
    flow: Flow
    matte: Floats | None = None


def outline(picture: Image.Image, guess: Floats) -> NDArray[np.uint8] | None:
    """Snaps a coarse guess, positive on the subject, to the picture's own colours and edges.

    None if that leaves nearly nothing, or nearly everything.
    """
    scale = OUTLINE_PIXELS / max(picture.size)
    width, height = (max(round(side * scale), 1) for side in picture.size)
    inside = (cv2.resize(guess, (width, height)) > 0).astype(np.uint8)
    if min(width, height) < DOUBT_PIXELS or not LEAST_SHARE < inside.mean() < MOST_SHARE:
        return None
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * DOUBT_PIXELS + 1,) * 2)
    labels = np.where(inside, cv2.GC_PR_FGD, cv2.GC_PR_BGD).astype(np.uint8)
    labels[cv2.erode(inside, disc) > 0] = cv2.GC_FGD
    labels[cv2.dilate(inside, disc) == 0] = cv2.GC_BGD
    small = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2))
    cv2.setRNGSeed(0)  # GrabCut's colour models start at random
    models = np.zeros((2, 1, 65))
    cv2.grabCut(small, labels, (0, 0, 0, 0), models[0], models[1], 1, cv2.GC_INIT_WITH_MASK)
    found = np.asarray(labels & 1, np.uint8)
    if not LEAST_SHARE < found.mean() < MOST_SHARE:
        return None
    # GrabCut drops a part that has a colour of its own, such as a rocket's nose.
    near = cv2.dilate(inside | found, np.ones((9, 9), np.uint8)).astype(np.uint8)
    _, parts = cv2.connectedComponents(found | (near & _stands_out(small, near)))
    return np.isin(parts, np.unique(parts[found > 0])).astype(np.uint8)


def _stands_out(picture: NDArray[np.uint8], hidden: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Where a pixel is unlike the background near it, for all that background's own variety."""
    colours, known = picture.astype(np.float32), (1.0 - hidden[..., None]).astype(np.float32)
    squares = np.square(colours).sum(2, keepdims=True)
    sums = cv2.blur(np.concatenate([known, squares * known, colours * known], 2), (31, 31))
    means = sums[..., 1:] / (sums[..., :1] + 1e-6)
    variance = means[..., 0] - np.square(means[..., 1:]).sum(2)
    distance = np.square(colours - means[..., 1:]).sum(2)
    return (sums[..., 0] > 0.02) & (distance > 9 * variance + 20**2)


def separate(
    picture: Image.Image, subject: NDArray[np.uint8], back: Flow, front: Flow
) -> list[Layer]:
    """The hole is wider than the matte, so that no rim of the subject stays behind."""
    soft = cv2.resize(cv2.GaussianBlur(subject.astype(np.float32), (0, 0), 1), picture.size)
    matte = np.asarray(((soft - 0.28) * 4).clip(0, 1), np.float32)
    behind = inpaint(np.asarray(picture), soft > 0.12)
    return [Layer(Image.fromarray(behind), back), Layer(picture, front, matte)]
