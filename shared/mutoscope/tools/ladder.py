"""What each speed-up buys a model, on the machine at hand."""

import gc
import io
import sys
import time
from collections.abc import Callable, Iterator
from statistics import median, quantiles
from typing import Any

import av
import msgspec
import numpy as np
from msgspec import Struct

from mutoscope.media.picture import check_header
from mutoscope.models.builtin.model import BuiltinModel
from mutoscope.models.diffusers.model import DiffusersModel
from mutoscope.models.job import run_job
from mutoscope.models.reporter import Reporter
from mutoscope.models.spec import find_model
from mutoscope.protocol.internal import JobInput
from mutoscope.protocol.setup import Setup

PLAIN = {"precision": "float32", "project_once": False, "compile": False}
ONCE = ("+ context projected once", {"project_once": True})
BFLOAT16 = ("+ bfloat16", {"precision": "bfloat16"})
COMPILED = ("+ torch.compile", {"compile": True, "backend": "inductor"})
BUILTIN = (
    ONCE,
    ("+ bfloat16 where faster", {"precision": "auto"}),
    ("+ TorchScript, frozen", {"compile": True, "backend": "torchscript"}),
    ("or torch.compile", {"backend": "inductor"}),
    ("or torch.export", {"backend": "export"}),
)


class Rung(Struct, kw_only=True):
    """`difference` is from the first rung's video, in levels of 255. `error` is why it has none."""

    name: str
    start_s: float | None = None
    job_s: float | None = None
    quartiles_s: list[float] = []
    sample_s: float | None = None
    speed_up: float | None = None
    difference: float | None = None
    error: str | None = None

    def cells(self) -> list[object]:
        if self.error:
            return [self.name, self.error]
        quartiles = " to ".join(f"{seconds:.3f}" for seconds in self.quartiles_s)
        sampling = f"{self.sample_s:.3f} s" if self.sample_s else ""
        times = [f"{self.start_s:.1f} s", f"{self.job_s:.3f} s", quartiles, sampling]
        return [self.name, *times, f"{self.speed_up:.2f}", f"{self.difference:.2f}"]


def time_rungs(
    spec: str,
    setup: Setup,
    device: str | None,
    job: JobInput,
    rounds: int,
    show: Callable[[str], None],
) -> Iterator[Rung]:
    """One rung is loaded at a time, as a large model fits only once. Float32 may not fit at all."""
    model = find_model(spec, setup)
    steps: tuple[tuple[str, dict[str, Any]], ...] = (BFLOAT16, COMPILED)
    if isinstance(model, BuiltinModel | DiffusersModel):
        steps = BUILTIN if isinstance(model, BuiltinModel) else (BFLOAT16, ONCE, COMPILED)
    if not setup.compile:
        steps = tuple(step for step in steps if not step[1].keys() & {"compile", "backend"})
    first: tuple[float, Any] | None = None
    for name, changes in (("plain: float32, eager", PLAIN), *steps):
        show(name)
        setup = msgspec.structs.replace(setup, **changes)
        try:
            rung, frames = _measure(name, find_model(spec, setup), device, job, rounds)
        except (RuntimeError, MemoryError) as error:
            rung = Rung(name=name, error=str(error).partition("\n")[0][:200])
        else:
            first = first or (rung.job_s or 0, frames)
            rung.speed_up = first[0] / (rung.job_s or 1)
            rung.difference = float(np.abs(frames - first[1]).mean())
        yield rung
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.compiler.reset()
            torch.cuda.empty_cache()


def _measure(
    name: str, model: Any, device: str | None, job: JobInput, rounds: int
) -> tuple[Rung, Any]:
    start_s = time.perf_counter()
    if isinstance(model, DiffusersModel):
        model.only_job = (check_header(job.image), job.asked)
        model.setup = msgspec.structs.replace(
            model.setup, defaults=model.setup.defaults | job.params
        )
    model.load(device)
    model.warm_up()
    rung = Rung(name=name, start_s=time.perf_counter() - start_s)
    outputs = [run_job(model, job, Reporter()) for _ in range(rounds)]
    times_s = [output.timings["work_s"] for output in outputs]
    rung.job_s, rung.quartiles_s = median(times_s), quantiles(times_s, method="inclusive")[::2]
    if "sample_s" in outputs[0].timings:
        rung.sample_s = median(output.timings["sample_s"] for output in outputs)
    with av.open(io.BytesIO(outputs[0].video), "r") as container:
        frames = [frame.to_ndarray(format="gray")[::2, ::2] for frame in container.decode(video=0)]
    return rung, np.array(frames, np.int16)
