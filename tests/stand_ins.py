"""A model that does as its parameters say."""

import dataclasses
import os
import sys
import time
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from mutoscope.models import Clip, Geometry, Model, Params


class Script(Params):
    seconds: float = 0.0
    diary: str = ""  # a file that gets a line for each run
    gate: str = ""  # a file that the job waits for
    noise: bool = False  # frames that hardly compress
    raises: str = ""
    kills_worker: bool = False
    fault: Literal["", "hang", "exit", "memory", "gpu memory", "stop", "interrupt"] = ""
    slow_encoding: bool = False


class Gated(float):
    """A rate that the encoder cannot read until a file exists."""

    def __float__(self):
        while not self.gate.exists():
            time.sleep(0.01)
        return 24.0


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
        while script.fault == "hang":
            time.sleep(1)
        if script.fault == "exit":
            sys.exit(3)
        if script.fault == "stop":
            next(iter([]))
        if script.fault == "interrupt":
            raise KeyboardInterrupt
        if script.fault == "memory":
            np.empty(2**60, np.uint8)
        if script.fault == "gpu memory":
            import torch

            hoard = []
            while True:
                hoard.append(torch.empty(2**30, device="cuda"))
        if script.slow_encoding:
            (fps := Gated(24)).gate = Path(script.gate)
            return Clip([task.picture], fps)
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


class Collage(Scripted):
    class params(Script):
        first: Image.Image | None = None
        last: Image.Image | None = None


class Cinema(Model):
    """It draws every frame over the last, and can fail half-way."""

    geometry = Geometry(width=96, height=64, frames=9, fps=8, keeps="both", multiple=32, stride=4)

    class params(Params):
        fails: bool = False

    def animate(self, task, reporter):
        def frames():
            canvas = np.zeros((task.height, task.width, 3), np.uint8)
            for number in range(task.frames):
                canvas[:] = 20 * number
                yield None if task.params.fails and number == 5 else canvas

        reporter.warn(ValueError("no text \udc80"))
        return Clip(frames(), 8)


class Late(Scripted):
    """It is warm once the file that GATE names exists."""

    def load(self, device):
        while not Path(os.environ["GATE"]).exists():
            time.sleep(0.01)


class Versioned(Scripted):
    """Its weights are a word, in the file that WEIGHTS names, and it warns with that word."""

    def load(self, device):
        self._weights = Path(os.environ["WEIGHTS"]).read_text()

    def animate(self, task, reporter):
        reporter.warn(self._weights)
        return super().animate(task, reporter)


class Shared(Scripted):
    """Each rank adds its number, at each step until the gate opens."""

    splits = True

    def animate(self, task, reporter):
        import torch

        super().animate(dataclasses.replace(task, params=Script(diary=task.params.diary)), reporter)
        while True:
            total = torch.tensor(
                [torch.distributed.get_rank() + 1, Path(task.params.gate).exists()]
            )
            torch.distributed.all_reduce(total)
            reporter.progress(0.5)
            if total[1]:
                reporter.warn(str(int(total[0])))
                return Clip([task.picture] * 2)
            time.sleep(0.01)


class Stepping(Model):
    """It notes each step, and saves after it. Step N waits for the file N in `gates`."""

    version = os.environ.get("VERSION", "1")

    class params(Params):
        diary: str
        steps: int = 10
        step_s: float = 0.1
        gates: str = ""
        padding: int = 0

    def animate(self, task, reporter):
        script = task.params
        first = int(task.checkpoint.split()[1]) if task.checkpoint else 0
        with reporter.stage("steps"):
            for step in range(first, script.steps):
                with Path(script.diary).open("a") as diary:
                    print(os.getpid(), step, file=diary)
                time.sleep(script.step_s)
                while script.gates and not Path(script.gates, str(step)).exists():
                    reporter.progress(step / script.steps)
                    time.sleep(0.02)
                reporter.progress((step + 1) / script.steps)
                reporter.checkpoint(b"latents %d " % (step + 1) + b"x" * script.padding)
        return Clip([task.picture.resize((32, 32))] * 2)
