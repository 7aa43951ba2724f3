"""Stable Video Diffusion's U-Net at full size, with random weights: ours against stock diffusers.

The VAE and the picture encoder are small, so the time is the U-Net's. Each system is loaded from
one folder in a process of its own, and they take turns.
"""

import argparse
import json
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
from PIL import Image
from tests import pipelines

from benchmarks.report import spread
from mutoscope.cli.output import print_table
from mutoscope.diffusion.acceleration import prepare_compiler, wait_for
from mutoscope.models import Reporter, Task
from mutoscope.models.params import read_params
from mutoscope.models.spec import find_model
from mutoscope.protocol.geometry import Size
from mutoscope.protocol.setup import Setup

STOCK = {
    "stock, float32 (its default)": (torch.float32, False),
    "stock, bfloat16": (torch.bfloat16, False),
    "stock, bfloat16, compiled": (torch.bfloat16, True),
}
OURS = {
    "ours: bfloat16": {"project_once": False, "compile": False},
    "+ context projected once": {"compile": False},
    "+ torch.compile": {},
}
COMPILING = ("stock, bfloat16, compiled", "+ torch.compile")


class Run(NamedTuple):
    took_s: float
    step_s: float
    frame: list


def save_pipeline(folder: Path, device: str) -> None:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        unet = diffusers.UNetSpatioTemporalConditionModel(num_attention_heads=(5, 10, 20, 20))
    torch.set_default_dtype(torch.float32)
    pipelines.svd(unet.cpu()).save_pretrained(folder)
    torch.cuda.empty_cache()


def prepare(name: str, options: argparse.Namespace) -> tuple[Any, Callable[[], list]]:
    """The system's pipeline, and a call that returns its frames."""
    shape, steps = Size(*options.shape), options.steps
    picture = Image.radial_gradient("L").convert("RGB").resize(shape[:2])
    if name in OURS:
        setup = Setup(
            precision="bfloat16",
            shapes=(shape,),
            defaults={"steps": steps, "guidance": 3.0},
            **OURS[name],
        )
        model = find_model(f"diffusers:{options.folder}", setup)
        model.load(options.device)
        model.warm_up()
        task = Task(picture, "", 0, *shape, read_params(model, {}, shape[:2]))
        return model.pipeline, lambda: model.animate(task, Reporter()).frames
    dtype, compile = STOCK[name]
    diffusers.utils.logging.disable_progress_bar()
    pipeline = diffusers.DiffusionPipeline.from_pretrained(options.folder, dtype=dtype)
    pipeline.to(options.device).set_progress_bar_config(disable=True)
    if compile and prepare_compiler():  # as diffusers' own guide to this pipeline does it
        pipeline.unet = torch.compile(pipeline.unet, mode="reduce-overhead", fullgraph=True)

    def call() -> list[Image.Image]:
        settings = {"width": shape.width, "height": shape.height, "num_frames": shape.frames}
        settings |= {"min_guidance_scale": 1.5, "decode_chunk_size": 8}  # as it is served
        settings["generator"] = torch.Generator().manual_seed(0)
        return pipeline(picture, num_inference_steps=steps, **settings).frames[0]

    call()
    return pipeline, call


def serve(options: argparse.Namespace) -> None:
    start_s = time.perf_counter()
    pipeline, call = prepare(options.system, options)
    print(f"{options.system}: ready in {time.perf_counter() - start_s:.0f} s.", file=sys.stderr)
    step, ends_s = pipeline.scheduler.step, []

    def timed_step(*inputs: Any) -> Any:
        wait_for(pipeline.device)
        ends_s.append(time.perf_counter())
        return step(*inputs)

    pipeline.scheduler.step = timed_step
    torch.cuda.empty_cache()  # the systems share one GPU
    print(flush=True)
    for _ in sys.stdin:
        ends_s.clear()
        start_s = time.perf_counter()
        frames = call()
        took_s = time.perf_counter() - start_s
        torch.cuda.empty_cache()
        step_s, frame = np.diff(ends_s).mean(), np.asarray(frames[-1])[::4, ::4].tolist()
        print(json.dumps([took_s, step_s, frame]), flush=True)


def is_ready(system: subprocess.Popen, until_s: float) -> bool:
    """One that is not ready in time is stopped."""
    if not select.select([system.stdout], [], [], max(until_s - time.monotonic(), 0))[0]:
        system.kill()
        return False
    return bool(system.stdout.readline())


def compare(options: argparse.Namespace) -> None:
    """A system that fails, or is not ready in time, is left out, and the others are timed."""
    names, pipes = [*STOCK, *OURS], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    until_s, runs = time.monotonic() + options.patience, {}
    with ExitStack() as exits:
        folder = Path(options.folder or exits.enter_context(tempfile.TemporaryDirectory()))
        if not (folder / "model_index.json").exists():
            save_pipeline(folder, options.device)
        command = [sys.executable, "-m", "benchmarks.svd", *sys.argv[1:], "--folder", str(folder)]
        systems = {}
        # Those that compile take minutes, in which the others warm up. All at once would not fit.
        for name in sorted(names, key=lambda name: name not in COMPILING):
            process = subprocess.Popen([*command, "--system", name], text=True, **pipes)
            systems[name] = exits.enter_context(process)
            if name not in COMPILING and is_ready(process, until_s):
                runs[name] = []
        runs |= {name: [] for name in COMPILING if is_ready(systems[name], until_s)}
        if options.wait:
            input()
        for _ in range(options.rounds):
            for name in list(runs):
                print(file=systems[name].stdin, flush=True)
                if line := systems[name].stdout.readline():
                    runs[name].append(Run(*json.loads(line)))
                else:
                    del runs[name]
    print(f"{options.device}, {options.shape}, {options.steps} steps, {options.rounds} rounds.")
    if runs:
        report({name: runs[name] for name in names if name in runs})
    if missing := [name for name in names if name not in runs]:
        sys.exit(f"Failed, or not ready in time: {'; '.join(missing)}.")


def report(runs: dict[str, list[Run]]) -> None:
    """Some versions of torch draw other noise in bfloat16, so there are two references."""
    rows, first = [], next(iter(runs.values()))
    references = {name: each[-1].frame for name, each in list(runs.items())[:2]}
    for name, each in runs.items():
        ratios = [stock.took_s / ours.took_s for stock, ours in zip(first, each, strict=True)]
        rows.append([
            name,
            spread([run.took_s for run in each], ".2f"),
            spread(ratios, ".2f"),
            spread([run.step_s for run in each], ".3f"),
            *(f"{np.abs(np.subtract(each[-1].frame, f)).mean():.2f}" for f in references.values()),
        ])  # fmt: skip
    errors = (f"error from {name}, of 255" for name in references)
    print_table(["system", "seconds", "times the first", "a step", *errors], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shape", type=int, nargs=3, default=[128, 128, 8], metavar="N")
    parser.add_argument("--steps", type=int, default=2, help="at least 2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="keeps the 3 GB of weights between runs")
    parser.add_argument("--patience", type=float, default=3600, help="seconds to get ready in")
    parser.add_argument("--wait", action="store_true", help="for a line of input, before timing")
    parser.add_argument("--system", help=argparse.SUPPRESS)
    options = parser.parse_args()
    (serve if options.system else compare)(options)


if __name__ == "__main__":
    main()
