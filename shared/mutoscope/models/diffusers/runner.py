"""Gets a loaded pipeline ready on its device, and runs its jobs: on our Wan path, or as stock."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import torch

from mutoscope.diffusion.acceleration import Compiler
from mutoscope.diffusion.block_cache import BlockCache
from mutoscope.diffusion.fp8 import convert_to_fp8
from mutoscope.diffusion.offloader import Offloader, free_bytes
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.media.video import Frame
from mutoscope.models.diffusers import speed_ups
from mutoscope.models.diffusers.block_cache import StockBlockCache
from mutoscope.models.diffusers.families import WAN, Family, Traits
from mutoscope.models.diffusers.loader import denoisers
from mutoscope.models.diffusers.schedulers import scheduler_for
from mutoscope.models.diffusers.stock import StockPipeline
from mutoscope.models.interface import Task
from mutoscope.models.reporter import Reporter
from mutoscope.models.wan import self_check
from mutoscope.models.wan.pipeline import WanPipeline
from mutoscope.protocol.geometry import Size
from mutoscope.protocol.setup import Setup

log = logging.getLogger(__name__)

WARM_UP_STEPS = 2
# Over what the warm-up needed: for holes in the allocator's heap, and for libraries' own memory.
MARGIN, MARGIN_BYTES = 1.25, 10**9

Example = Callable[[Size], Task]


class Runner:
    """`wan` is our own path, while that serves."""

    def __init__(
        self, pipeline: Any, family: Family, traits: Traits, setup: Setup, device: torch.device
    ) -> None:
        self._pipeline, self._family, self._traits = pipeline, family, traits
        self._setup, self._device = setup, device
        self._scheduler = pipeline.scheduler
        self._stock = StockPipeline(pipeline, family, traits, in_step=setup.ranks > 1)
        self._measured: tuple[Task, int] | None = None  # a job, and the memory that it worked in
        self._reserved_bytes = 0.0
        self.wan: WanPipeline | None = None
        self.cache = BlockCache(setup.reuse_blocks)
        is_ours = family is WAN and setup.project_once
        if is_ours:
            WanPipeline.prepare(pipeline)
        for part in denoisers(pipeline).values() if setup.fp8 else ():
            convert_to_fp8(part, device)
        self.offloader = self._place()
        # Our own path has one graph for all sizes. Stock blocks have one for each declared shape.
        dynamic = is_ours or not setup.shapes
        self._compiler = Compiler(dynamic=dynamic) if setup.compile else None
        if is_ours:
            self.wan = WanPipeline(
                pipeline, device, self._compiler, self.offloader, setup.ranks, self.cache
            )
        else:
            self._speed_up_stock()

    def warm_up(self, example: Example, only: Size | None) -> float | None:
        """Returns about how long a job takes, if it ran one of a real size."""
        geometry = self._traits.geometry
        small = geometry.snap(6 * geometry.multiple, 4 * geometry.multiple, 9)
        shapes = [only] if only and self._setup.shapes else list(self._setup.shapes)
        # A GPU's kernels are tuned for the first size that they see, and its memory is measured.
        if not shapes and self._device.type == "cuda":
            shapes = [only or geometry.native]
        tasks = [example(shape) for shape in shapes or [small]]
        if self._compiler and (guidance := self._setup.quick.get("guidance")) is not None:
            # Stock blocks see a batch of two with guidance, and of one without.
            quick = [_with(task, guidance=guidance) for task in tasks]
            tasks += quick if _is_guided(quick[0]) != _is_guided(tasks[0]) and not self.wan else []
        job_s = self._try_wan(tasks, example(small)) if self.wan else None
        job_s = job_s or self._rehearse(tasks)
        if self._compiler:
            self._compiler.finish()
        self._make_room(tasks[0])
        return job_s if shapes else None

    def animate(self, task: Task, reporter: Reporter) -> Iterable[Frame]:
        self._make_room(task)
        if getattr(self._pipeline.vae, "use_tiling", False):
            reporter.warn("The video was decoded in tiles to fit the GPU, and may show seams.")
        return (self.wan or self._stock).animate(task, self._scheduler_for(task), reporter)

    def _scheduler_for(self, task: Task) -> Any:
        return scheduler_for(task, self._pipeline, self._scheduler, self._traits)

    def _place(self) -> Offloader | None:
        pipeline = self._pipeline
        if self._device.type != "cuda":
            pipeline.to(self._device)
            return None
        encoders = [
            part for name, part in pipeline.components.items() if "encoder" in name and part
        ]
        networks = [*encoders, *denoisers(pipeline).values()]
        for part in pipeline.components.values():
            if isinstance(part, torch.nn.Module) and part not in networks:
                part.to(self._device)
        return Offloader(networks, self._device)

    def _speed_up_stock(self) -> None:
        if self._setup.project_once:
            speed_ups.project_once(self._pipeline)
        if self._compiler:
            kinds = self._family.blocks + (self._family.fixed_blocks if self._setup.shapes else ())
            speed_ups.compile_blocks(self._pipeline, kinds, self._compiler)
        if self._setup.ranks > 1:
            speed_ups.enable_context_parallel(self._pipeline, self._setup.ranks)
        if threshold := self._setup.reuse_blocks:
            self.cache = StockBlockCache(self._pipeline, threshold, self.offloader)
            self._stock.cache = self.cache

    def _try_wan(self, tasks: list[Task], small: Task) -> float | None:
        """Warms our path up, and keeps it only if it agrees with diffusers on these weights."""
        assert self.wan
        job_s = None
        try:
            job_s = self._rehearse(tasks)
            small = _with(
                small, steps=self_check.STEPS, guidance=self_check.GUIDANCE, guidance_2=None
            )
            fault = self_check.compare(
                self.wan, self._stock, small, self._scheduler_for(small), self._setup.fp8
            )
            if not fault and self.wan.vae_dtype != self.wan.dtype:
                self._measured = None
                self._rehearse(tasks)
        except MutoscopeError:
            raise
        except Exception as error:  # such as a configuration that no published model has
            fault = f"it raised {error!r}"[:300]
        if not fault:
            log.info("The self-check passed: Mutoscope's own Wan path serves this model.")
            self._pipeline.vae.to("cpu")  # we have our own copy
            return job_s
        if self._setup.reuse_blocks and self._setup.ranks > 1:
            raise MutoscopeError(
                f"The self-check failed ({fault}), and stock diffusers cannot have `reuse_blocks` "
                "on several ranks. Take it out of the model file, or use --ranks 1."
            )
        log.warning("The self-check failed, so stock diffusers serves this model: %s.", fault)
        self.wan, self._measured = None, None
        self._speed_up_stock()
        return None

    def _rehearse(self, tasks: list[Task]) -> float:
        """Runs two steps of each. Returns what all the steps of the first would take."""
        tasks = sorted(tasks, key=_pixels, reverse=True)
        try:
            jobs_s = [self._measure(task) for task in tasks]
        except torch.OutOfMemoryError as error:
            vae = self._pipeline.vae
            if self.wan or getattr(vae, "use_tiling", True):
                raise MutoscopeError(
                    f"The GPU cannot hold a job of {tasks[0].width}x{tasks[0].height}x"
                    f"{tasks[0].frames}, even with the weights offloaded. Declare a smaller "
                    "--shape."
                ) from error
            log.warning("Decoding in tiles, as whole frames do not fit the GPU.")
            vae.enable_tiling()
        else:
            return jobs_s[0]
        return self._rehearse(tasks)

    def _measure(self, task: Task) -> float:
        timesteps = getattr(task.params, "timesteps", None)
        steps = self._stock.steps_of(task)
        brief = _with(task, steps=min(steps, WARM_UP_STEPS))
        brief = _with(brief, timesteps=timesteps[:WARM_UP_STEPS]) if timesteps else brief
        if is_cuda := self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        clock, path = _StepClock(), self.wan or self._stock
        try:
            for _ in path.animate(brief, self._scheduler_for(brief), clock):
                pass
        except JobError as error:  # each job is told of it, which says more than a dead worker
            log.warning("In the warm-up: %s", error.message)
        if is_cuda and not self._measured:
            held_bytes = torch.cuda.memory_allocated(self._device)
            self._measured = task, torch.cuda.max_memory_allocated(self._device) - held_bytes
        return steps * clock.step_s

    def _make_room(self, task: Task) -> None:
        """A job that is larger than any before it pushes more of the weights to the host."""
        if not (self.offloader and self._measured):
            return
        known, working_bytes = self._measured
        area = task.width * task.height / (known.width * known.height)
        scale = max(1, area, _pixels(task) / _pixels(known))
        scale *= 2 if _is_guided(task) > _is_guided(known) and not self.wan else 1  # one batch
        if (needed_bytes := working_bytes * scale * MARGIN + MARGIN_BYTES) > self._reserved_bytes:
            self._reserved_bytes, offloader = needed_bytes, self.offloader
            offloader.fit(free_bytes(self._device) + offloader.resident_bytes - needed_bytes)


class _StepClock(Reporter):
    """Times the last step of sampling, as the first has the compiling in it."""

    step_s = 1e-3
    _since_s, _done = 0.0, 0.0

    def progress(self, fraction: float) -> None:
        now_s = time.perf_counter()
        if self._stage == "sample" and fraction > self._done:
            self.step_s, self._done = now_s - self._since_s, fraction
        self._since_s = now_s


def _with(task: Task, **params: Any) -> Task:
    return dataclasses.replace(task, params=msgspec.structs.replace(task.params, **params))


def _pixels(task: Task) -> int:
    return task.width * task.height * task.frames


def _is_guided(task: Task) -> bool:
    return task.params.guidance is None or task.params.guidance > 1
