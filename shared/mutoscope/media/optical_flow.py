"""Optical flow through a clip."""

from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from mutoscope.media.flow import Floats


def flows_back(frames: Sequence[NDArray[Any]], cells: int) -> Iterator[Floats]:
    """Where each later grey frame reads the first: [cells, cells, 2], in halves of the picture."""
    first, matcher = frames[0], cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    flow = np.zeros((*first.shape, 2), np.float32)
    for frame in frames[1:]:
        flow = np.asarray(matcher.calc(frame, first, flow.copy()))
        coarse = cv2.resize(flow, (cells, cells), interpolation=cv2.INTER_AREA)
        yield np.asarray(coarse * 2 / first.shape[::-1], np.float32)
