"""The built-in model as a worker sees it. Torch is imported only once it is loaded."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from mutoscope.media.layers import Layer
from mutoscope.media.video import Frame
from mutoscope.media.warp import warp
from mutoscope.models.builtin.clauses import acts
from mutoscope.models.builtin.staging import Subject, stage
from mutoscope.models.interface import Clip, Model, Params, Task
from mutoscope.models.job import run_job
from mutoscope.models.reporter import Reporter
from mutoscope.protocol.internal import JobInput

SHIPPED = Path(__file__).parent / "shipped"
EXAMPLE_PHOTOS = Path(__file__).parent / "photos"

DEFAULT_PROMPT = "a slow, subtle zoom in"
CANNOT_PERFORM = (
    "The built-in model cannot perform this prompt, so it made a gentle zoom in. It does up to "
    "three of these: zoom in or out, pan, tilt, roll, parallax, dolly zoom, camera shake, breathe, "
    "sway, bounce, ripple, background drift, swirl."
)

Scale = Annotated[float, Meta(ge=0, le=4)]


class BuiltinParams(Params):
    """Giving any but `loop` samples the guided teacher in place of the distilled student."""

    loop: bool = False
    steps: Annotated[int, Meta(ge=2, le=100)] | None = None
    picture_scale: Scale | None = None
    text_scale: Scale | None = None


class BuiltinModel(Model):
    params = BuiltinParams

    splits = True

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def load(self, device: str | None) -> None:
        from mutoscope.models.builtin.pipeline import Pipeline

        self.pipeline = Pipeline(self.folder, device, self.setup)

    def warm_up(self) -> None:
        photo = (EXAMPLE_PHOTOS / "astronaut.jpg").read_bytes()
        for frames in (2, 48):  # the first job compiles, and the second is timed
            start_s = time.perf_counter()
            run_job(self, JobInput("", photo, "sway", 0, 512, frames, "mp4", {}), Reporter())
            self.expected_s = time.perf_counter() - start_s

    def animate(self, task: Task, reporter: Reporter) -> Clip:
        return Clip(self.render(self.move(task, reporter), task.width, task.height))

    def render(self, layers: list[Layer], width: int, height: int) -> Iterator[Frame]:
        if (device := self.pipeline.device).type == "cpu":
            return warp(layers, width, height)
        from mutoscope.media.device_warp import warp_on

        return warp_on(device, layers, width, height)

    def move(
        self, task: Task, reporter: Reporter, seen: tuple[Any, Subject] | None = None
    ) -> list[Layer]:
        """`seen` saves looking at a picture again."""
        pipeline = self.pipeline
        with reporter.stage("text"):
            if not (played := acts(task.prompt, pipeline.read)):
                reporter.warn(CANNOT_PERFORM)
                played = [[pipeline.read(DEFAULT_PROMPT)[0]]]
        with reporter.stage("picture"):
            layout, subject = seen or pipeline.see(task.picture)
        with reporter.stage("sample"):
            recipe = pipeline.recipe(task.params)
            fields = [
                [
                    pipeline.sample(layout, text, task.seed, recipe, reporter.progress)
                    for text in act
                ]
                for act in played
            ]
        with reporter.stage("layers"):
            size = (task.width, task.height)
            layers = stage(task.picture, subject, fields, size, task.frames, task.params.loop)
        if any(layer.flow.damping < 0.6 for layer in layers):
            reporter.warn("The motion was weakened, as it would have folded the picture.")
        return layers
