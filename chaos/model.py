"""A `sleep:` model that can also crash its worker, take pictures, and make a real video."""

import os
import signal
from typing import Any, Literal

import numpy as np
from PIL import Image

from mutoscope.models import Clip, Reporter, Task
from mutoscope.models.sleep import SleepModel, SleepParams

SPEC = "chaos.model:Unruly"
JOB_S = 0.2


class UnrulyParams(SleepParams):
    crash: bool = False
    video: Literal["tiny", "moving", "noise"] = "tiny"
    notes: Any = None
    first: Image.Image | None = None
    last: Image.Image | None = None


class Unruly(SleepModel):
    params = UnrulyParams

    def __init__(self) -> None:
        super().__init__(JOB_S)

    def animate(self, task: Task, reporter: Reporter) -> Clip:
        if task.params.crash:
            os.kill(os.getpid(), signal.SIGKILL)
        if task.params.video == "tiny":
            return super().animate(task, reporter)
        pixels = np.asarray(task.picture.resize((task.width, task.height)))
        if task.params.video == "moving":
            return Clip(np.roll(pixels, shift, axis=1) for shift in range(task.frames))
        rng = np.random.default_rng(task.seed)
        return Clip(rng.integers(0, 256, pixels.shape, np.uint8) for _ in range(task.frames))
