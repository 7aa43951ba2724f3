"""The built-in model as a worker sees it. Torch is imported only once it is loaded."""

import time
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from mutoscope.media.flow import Flow
from mutoscope.media.warp import warp
from mutoscope.models.interface import Clip, Model, Params, Task
from mutoscope.models.job import run_job
from mutoscope.models.reporter import Reporter
from mutoscope.protocol.internal import JobInput

SHIPPED = Path(__file__).parent / "shipped"
EXAMPLE_PHOTOS = Path(__file__).parent / "photos"

DEFAULT_PROMPT = "a slow, subtle zoom in"
CANNOT_PERFORM = (
    "The built-in model cannot perform this prompt, so it made a gentle zoom in. It does one of "
    "these a clip: zoom in or out, pan, tilt, roll, parallax, dolly zoom, camera shake, breathe, "
    "sway, bounce, ripple, background drift, swirl."
)

Scale = Annotated[float, Meta(ge=0, le=4)]


class BuiltinParams(Params):
    """Giving any of these samples the guided teacher in place of the distilled student."""

    steps: Annotated[int, Meta(ge=2, le=100)] | None = None
    picture_scale: Scale | None = None
    text_scale: Scale | None = None


class BuiltinModel(Model):
    params = BuiltinParams

    def __init__(self, folder: Path, compile: bool) -> None:
        self._folder = folder
        self._compile = compile

    def load(self, device: str | None) -> None:
        from mutoscope.models.builtin.pipeline import Pipeline

        self.pipeline = Pipeline(self._folder, device, compile=self._compile)

    def warm_up(self) -> None:
        photo = (EXAMPLE_PHOTOS / "astronaut.jpg").read_bytes()
        for frames in (2, 48):  # the first job compiles, and the second is timed
            start_s = time.perf_counter()
            run_job(self, JobInput("", photo, "sway", 0, 512, frames, "mp4", {}), Reporter())
            self.expected_s = time.perf_counter() - start_s

    def animate(self, task: Task, reporter: Reporter) -> Clip:
        return Clip(warp(task.picture, self.move(task, reporter), task.width, task.height))

    def move(self, task: Task, reporter: Reporter) -> Flow:
        pipeline = self.pipeline
        with reporter.stage("text"):
            text, performable = pipeline.read(task.prompt)
            if not performable:
                reporter.warn(CANNOT_PERFORM)
                text, _ = pipeline.read(DEFAULT_PROMPT)
        with reporter.stage("picture"):
            layout = pipeline.see(task.picture)
        with reporter.stage("sample"):
            recipe = pipeline.recipe(task.params)
            displacement = pipeline.sample(layout, text, task.seed, recipe, reporter.progress)
            flow = Flow(displacement, task.frames)
        if flow.damping < 0.6:
            reporter.warn("The motion was weakened, as it would have folded the picture.")
        return flow
