"""A model that does as its parameters say."""

import os
import time
from pathlib import Path

import numpy as np

from mutoscope.models import Clip, Model, Params


class Script(Params):
    seconds: float = 0.0
    diary: str = ""  # a file that gets a line for each run
    gate: str = ""  # a file that the job waits for
    noise: bool = False  # frames that hardly compress
    raises: str = ""
    kills_worker: bool = False


class Scripted(Model):
    params = Script
    expected_s = 0.2

    def animate(self, task, reporter):
        script = task.params
        if script.diary:
            with Path(script.diary).open("a") as diary:
                print(os.getpid(), task.seed, file=diary)
        if script.kills_worker:
            os._exit(9)
        if script.raises:
            raise RuntimeError(script.raises)
        with reporter.stage("wait_around"):
            until_s = time.monotonic() + script.seconds
            while (left_s := until_s - time.monotonic()) > 0:
                reporter.progress(1 - left_s / script.seconds)
                time.sleep(0.01)
            while script.gate and not Path(script.gate).exists():
                reporter.progress(1)
                time.sleep(0.01)
        if script.noise:
            rng, shape = np.random.default_rng(task.seed), (task.height, task.width, 3)
            return Clip(rng.integers(0, 256, shape, np.uint8) for _ in range(task.frames))
        return Clip([task.picture.resize((32, 32))] * 2)
