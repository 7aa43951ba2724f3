"""Films with a model, and watches with a tracker that knows nothing of how it was trained."""

import cv2
import numpy as np

from mutoscope.models import Reporter
from mutoscope.models.job import run_job
from mutoscope.protocol.internal import JobInput
from samples import PHOTO, frames_of


def film(model, prompt, image=None, seed=0, size=256, frames=12, **params):
    job = JobInput("", image or PHOTO.read_bytes(), prompt, seed, size, frames, "mp4", params)
    return run_job(model, job, Reporter())


def scene_move(video, start=0, end=-1):
    """How the scene moved between two frames: in pixels, percent and degrees."""
    first, last = (cv2.cvtColor(f, cv2.COLOR_RGB2GRAY) for f in frames_of(video)[[start, end]])
    before = cv2.goodFeaturesToTrack(first, 200, 0.01, 6)
    after, _, _ = cv2.calcOpticalFlowPyrLK(first, last, before, None, maxLevel=4)
    (a, _, right), (b, _, down) = cv2.estimateAffinePartial2D(before - 128, after - 128)[0]
    return {
        "right": right,
        "down": down,
        "larger": 100 * (np.hypot(a, b) - 1),
        "clockwise": np.degrees(np.arctan2(b, a)),
    }
