"""How far the background moves while the subject does, from the rendered pixels."""

import cv2
import numpy as np

from mutoscope.media.flow import pixel_centres
from mutoscope.media.layers import Layer
from mutoscope.media.warp import warp

WINDOW = 15


def background_px(layers: list[Layer], width: int, height: int) -> float:
    """The furthest that any corner is tracked, of those that the subject never comes over."""
    _, flow, matte = layers[-1]
    assert matte is not None
    across, down = (flow.axis(pixel_centres(n)) for n in (width, height))
    reads = (down @ flow.positions @ across.T + 1) / 2 * np.array(matte.shape[::-1])[:, None, None]
    covers = [cv2.remap(matte, x, y, cv2.INTER_LINEAR) for x, y in reads.astype(np.float32)]
    near = cv2.dilate(np.max(covers, axis=0), np.ones((WINDOW + 8,) * 2, np.uint8))
    first, *others = (
        frame.to_ndarray(format="gray").copy() for frame in warp(layers, width, height)
    )
    corners = cv2.goodFeaturesToTrack(first, 300, 0.01, 4, mask=(near == 0).astype(np.uint8))
    tracked = [
        cv2.calcOpticalFlowPyrLK(
            first, frame, corners, corners.copy(), winSize=(WINDOW,) * 2, maxLevel=0
        )[0]
        for frame in others
    ]
    return float(np.linalg.norm(np.subtract(tracked, corners), axis=-1).max())
