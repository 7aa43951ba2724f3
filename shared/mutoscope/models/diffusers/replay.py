"""Resumes a stock pipeline, whose loop can only begin at its first step.

The steps that are done run again with zeros in place of the denoiser, which takes next to no
time, and leaves the scheduler and the random generator where they were. Then the saved latents
take the place of the worthless ones.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import diffusers
import torch
from torch import Tensor

from mutoscope.models.diffusers.checkpoint import Checkpoints
from mutoscope.models.diffusers.loader import denoisers
from mutoscope.models.interface import Task

# These remember nothing of earlier steps. The last hands its memory to the pipeline to keep.
SCHEDULERS = (
    diffusers.FlowMatchEulerDiscreteScheduler,
    diffusers.EulerDiscreteScheduler,
    diffusers.CogVideoXDDIMScheduler,
    diffusers.CogVideoXDPMScheduler,
)


class Replay:
    """`done` is the number of steps that the task's checkpoint holds."""

    def __init__(self, pipeline: Any, scheduler: Any, task: Task) -> None:
        self._pipeline, self._scheduler = pipeline, scheduler
        self._checkpoints = Checkpoints(task, f"replay 1 {type(scheduler).__name__}")
        self.done, self._saved = self._checkpoints.read() or (0, {})
        self._step = 0
        self._memory: dict[str, Tensor] = {}

    @staticmethod
    def suits(scheduler: Any) -> bool:
        return type(scheduler) in SCHEDULERS and not scheduler.config.get("stochastic_sampling")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Call the pipeline within this, and `after` at the end of each step."""
        with ExitStack() as patches:
            for part in denoisers(self._pipeline).values() if self.done else ():
                patches.enter_context(patch.object(part, "forward", self._skipping(part.forward)))
            if isinstance(scheduler := self._scheduler, diffusers.CogVideoXDPMScheduler):
                step = self._remembering(scheduler.step)
                patches.enter_context(patch.object(scheduler, "step", step))
            yield

    def after(self, steps: int, latents: Tensor) -> Tensor:
        """The latents to go on with."""
        self._step = steps
        return self._restored("latents", latents) if steps == self.done else latents

    def state(self, latents: Tensor) -> bytes:
        return self._checkpoints.write(self._step, {"latents": latents} | self._memory)

    def _skipping(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def skipping(*given: Any, **named: Any) -> Any:
            if self._step >= self.done:
                return forward(*given, **named)
            x = given[0] if given else named["hidden_states"]
            return (x.new_zeros(len(x), *self._saved["latents"].shape[1:]),)

        return skipping

    def _remembering(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(step)  # the pipeline reads its signature
        def remembering(*given: Any, **named: Any) -> tuple[Tensor, Tensor]:
            latents, predicted = step(*given, **named)
            if self._step + 1 == self.done:
                predicted = self._restored("predicted", predicted)
            self._memory = {"predicted": predicted}
            return latents, predicted

        return remembering

    def _restored(self, name: str, like: Tensor) -> Tensor:
        """With the strides that it had, as they decide the kernels, and so the rounding."""
        saved = self._saved[name]
        return torch.empty_like(like, dtype=saved.dtype).copy_(saved)
