"""One rung of the ladder, in a process of its own so that its peak memory is its own.

`python -m benchmarks.rung NUMBER DEVICE` reads a job's number on each line, and answers in JSON.
"""

import dataclasses
import io
import json
import resource
import sys
from collections.abc import Iterator

import av
import numpy as np
import torch

from benchmarks.encoders import use_random_encoders_if_offline
from mutoscope.diffusion.distillation import relative_l2
from mutoscope.media import video
from mutoscope.media.gpu_warp import rendered
from mutoscope.media.layers import Layer
from mutoscope.models import Clip, Reporter, Task
from mutoscope.models.builtin.model import EXAMPLE_PHOTOS, SHIPPED, BuiltinModel
from mutoscope.models.builtin.pipeline import Pipeline
from mutoscope.models.job import run_job
from mutoscope.protocol.internal import JobInput
from mutoscope.protocol.setup import Setup

RUNGS = (
    "plain",
    "+ context projected once",
    "+ DPM-Solver++, 15 x 3",
    "+ distilled, 8 x 1",
    "+ bfloat16 where faster",
    "+ TorchScript, frozen",
    "or torch.compile",
    "or torch.export",
    "+ rendering in 8-bit YUV",
    "+ tuned H.264",
)
ONCE, FEWER_STEPS, DISTILLED, BFLOAT16, SCRIPTED, COMPILED, EXPORTED, REMAP, TUNED = range(
    1, len(RUNGS)
)
ALL_BFLOAT16 = "or bfloat16 in every stage"  # one more rung, on a GPU
JOBS = (
    ("astronaut", "zoom in"),
    ("cat", "pan left"),
    ("coffee", "swirl"),
    ("rocket", "sway"),
)
SIZE, FRAMES = 512, 48


def job_input(number: int, params: dict[str, int]) -> JobInput:
    photo, prompt = JOBS[number % len(JOBS)]
    image = (EXAMPLE_PHOTOS / f"{photo}.jpg").read_bytes()
    return JobInput("", image, prompt, number % len(JOBS), SIZE, FRAMES, "mp4", params)


def grid_sampled(
    layers: list[Layer], width: int, height: int, device: torch.device
) -> Iterator[np.ndarray]:
    """The plain renderer. It takes frames in batches, as that is what it spreads over threads."""
    for frames in rendered(device, layers, width, height, batch=4):
        yield from frames.round_().byte().movedim(1, -1).contiguous().cpu().numpy()


class Rung(BuiltinModel):
    def __init__(self, number: int, device: str) -> None:
        self.number = number
        backend = {SCRIPTED: "torchscript", COMPILED: "inductor", EXPORTED: "export"}
        precision = "bfloat16" if number > TUNED else "auto" if number >= BFLOAT16 else "float32"
        setup = Setup(
            precision=precision,
            project_once=number >= ONCE,
            compile=number >= SCRIPTED,
            backend=backend.get(number, "auto"),
        )
        self.pipeline = Pipeline(SHIPPED, device, setup)
        if number < TUNED:
            video.ENCODINGS["mp4"] = dataclasses.replace(video.ENCODINGS["mp4"], options={})
        self.asked = {} if number >= DISTILLED else {"steps": 15 if number >= FEWER_STEPS else 32}

    def animate(self, task: Task, reporter: Reporter) -> Clip:
        self.scene = (self.move(task, reporter), task.width, task.height)
        if self.number >= REMAP:
            return Clip(self.render(*self.scene))
        return Clip(grid_sampled(*self.scene, self.pipeline.device))

    def psnr_db(self, clip: bytes) -> float:
        """Of the decoded video, against the same motion rendered in floats and never encoded."""
        with av.open(io.BytesIO(clip)) as container:
            shown = (
                f.reformat(format="rgb24", interpolation=video.EXACT) for f in container.decode()
            )
            errors = [
                np.square(frame.to_ndarray().astype(np.float32) - ideal).mean()
                for frame, ideal in zip(
                    shown, grid_sampled(*self.scene, self.pipeline.device), strict=True
                )
            ]
        return float(10 * np.log10(255**2 / np.mean(errors)))

    def motion(self) -> list[float]:
        flow = self.scene[0][-1].flow
        line = np.linspace(-1, 1, flow.grid)
        return (flow.positions - np.stack(np.meshgrid(line, line))).ravel().tolist()


def distance(motion: list[float], reference: list[float]) -> float:
    return float(relative_l2(torch.tensor([motion]), torch.tensor([reference])))


def main(number: int, device: str) -> None:
    note = use_random_encoders_if_offline()
    rung = Rung(number, device)
    rung.warm_up()
    dtypes = {stage: str(dtype) for stage, dtype in rung.pipeline.dtypes.items()}
    print(json.dumps({"note": note, "dtypes": dtypes}), flush=True)
    for line in sys.stdin:
        kind, job = line.split()
        output = run_job(rung, job_input(int(job), rung.asked), Reporter())
        if kind == "time":
            unit = 1 if sys.platform == "darwin" else 1024
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
            peak = torch.cuda.max_memory_allocated() if device.startswith("cuda") else peak
            answer = {**output.timings, "peak_bytes": peak}
        else:
            quality = {"psnr_db": rung.psnr_db(output.video), "size_bytes": len(output.video)}
            answer = {**quality, "motion": rung.motion()}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
