"""A diffusers pipeline as a worker sees it. Torch is imported only once it is loaded."""

import inspect
import logging
import time
from contextlib import ExitStack
from typing import Any

import msgspec
from PIL import Image, ImageOps

from mutoscope.errors import MutoscopeError
from mutoscope.media.video import Frame
from mutoscope.models.diffusers.families import family_of, nearest
from mutoscope.models.diffusers.index import pipeline_class
from mutoscope.models.interface import Clip, Model, Task
from mutoscope.models.reporter import Reporter
from mutoscope.protocol.setup import Size

log = logging.getLogger(__name__)

NO_PROMPT = "This model takes no prompt, so the prompt had no effect."
WARM_UP_STEPS = 3  # CUDA graphs are recorded on the second call, and replayed from the third
NOTICEABLE = 0.15


class DiffusersModel(Model):
    splits = True
    expected_s = 60.0
    wanted: Size | None = None  # with no shape declared, it declares its nearest to this one

    def __init__(self, source: str) -> None:
        self._source = source
        self._family = family_of(pipeline_class(source))
        self.params = self._family.params

    def load(self, device: str | None) -> None:
        from mutoscope.diffusion.acceleration import choose_device
        from mutoscope.models.diffusers import loading, speed

        setup, place = self.setup, choose_device(device)
        self._device = place
        dtype = speed.choose_dtype(setup.precision, place)
        self.pipeline = pipeline = loading.load_pipeline(self._source, self._family, dtype)
        self._rules = self._family.rules(pipeline)
        self._arguments = inspect.signature(pipeline.__call__).parameters
        if self.wanted and not setup.shapes:
            self.setup = setup = msgspec.structs.replace(
                setup, shapes=(self._rules.fit(self.wanted),)
            )
        for shape in setup.shapes:
            if (fitted := self._rules.fit(shape)) != shape:
                raise MutoscopeError(
                    f"This model cannot make {_spelt(shape)}. The nearest is {_spelt(fitted)}."
                )
        pipeline.to(place)
        for lora in setup.loras:
            loading.merge_lora(pipeline, lora)
        if setup.project_once:
            speed.project_once(pipeline)
        if setup.ranks > 1:
            speed.share_out(pipeline, setup.ranks)
        self._is_compiled = bool(setup.compile and setup.shapes and setup.ranks == 1)
        if self._is_compiled:
            speed.compile_components(pipeline, place, len(setup.shapes))
        elif setup.compile and setup.ranks == 1:
            log.info("Running uncompiled. To compile, declare each --shape WIDTHxHEIGHTxFRAMES.")

    def warm_up(self) -> None:
        from mutoscope.models.params import read_params

        params = read_params(self, {})
        steps = getattr(params, "steps", None) or self._arguments["num_inference_steps"].default
        params = msgspec.structs.replace(params, steps=min(steps, WARM_UP_STEPS))
        for shape in self.setup.shapes:
            task = Task(Image.new("RGB", shape[:2], "gray"), "warm up", 0, *shape, params)
            ends_s = self._call(task, shape, Reporter())[1]
            if len(ends_s) > 2:
                self.expected_s = steps * (ends_s[-1] - ends_s[-2])

    def animate(self, task: Task, reporter: Reporter) -> Clip:
        import torch

        wanted, shapes = Size(task.width, task.height, task.frames), self.setup.shapes
        shape = nearest(shapes, wanted) if shapes else self._rules.fit(wanted)
        if any(abs(got / asked - 1) > NOTICEABLE for got, asked in zip(shape, wanted, strict=True)):
            reporter.warn(f"This model made {_spelt(shape)}, as its nearest to {_spelt(wanted)}.")
        if task.prompt.strip() and "prompt" not in self._arguments:
            reporter.warn(NO_PROMPT)
        with reporter.stage("sample"), ExitStack() as stance:
            if self._is_compiled:  # no job waits for a compiler, whatever its parameters change
                stance.enter_context(torch.compiler.set_stance("eager_on_recompile"))
            frames, _ = self._call(task, shape, reporter)
        return Clip(frames, self._rules.fps)

    def _call(self, task: Task, shape: Size, reporter: Reporter) -> tuple[list[Frame], list[float]]:
        """The frames, and when each step ended."""
        import torch

        from mutoscope.diffusion.acceleration import wait_for

        ends_s: list[float] = []

        def on_step(pipeline: Any, step: int, _: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            wait_for(self._device)  # or every step would be queued, and past cancelling, at once
            ends_s.append(time.perf_counter())
            reporter.progress((step + 1) / pipeline.num_timesteps)
            return tensors

        given = {"image": task.picture, **msgspec.structs.asdict(task.params)}
        if "prompt" in self._arguments:
            given["prompt"] = task.prompt
        output = self.pipeline(
            **{
                self._family.argument(name): _fitted(value, shape)
                for name, value in given.items()
                if value is not None
            },
            width=shape.width,
            height=shape.height,
            num_frames=shape.frames,
            generator=torch.Generator().manual_seed(task.seed),  # the same noise on any device
            callback_on_step_end=on_step,
            output_type="pt",
        )
        # The pipeline would bring floats back from the device, and round them on one core.
        frames = (output.frames[0].float() * 255).round_().byte().movedim(1, -1).contiguous()
        return list(frames.cpu().numpy()), ends_s


def _fitted(value: object, shape: Size) -> object:
    """A pipeline would stretch a picture, so it is cropped first."""
    is_picture = isinstance(value, Image.Image)
    return ImageOps.fit(value, shape[:2], Image.Resampling.LANCZOS) if is_picture else value  # type: ignore[arg-type]


def _spelt(shape: Size) -> str:
    return "x".join(map(str, shape))
