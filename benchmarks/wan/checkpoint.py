"""The size of a step's checkpoint at the native shape, and the CPU time that it takes to write.

The latents are on the host. From a GPU they would first be copied there, which is not timed.
"""

import time
from collections import deque
from statistics import mean

import torch
from PIL import Image
from safetensors.torch import save

from benchmarks.wan.models import ARCHITECTURES
from mutoscope.cli.output import print_table
from mutoscope.models import Task
from mutoscope.models.diffusers.checkpoint import Checkpoints
from mutoscope.protocol.geometry import Size

SOLVERS = {"UniPC": 3, "Euler": 1}  # the latents in a state
STEPS = 40


def measure(channels: int, grid: tuple[int, int, int], latents: int) -> list[str]:
    """Means over a job, so that its first steps, which fault the buffers in, count too."""
    tensors = {str(n): torch.randn(channels, *grid) for n in range(latents)}
    checkpoints = Checkpoints(Task(Image.new("RGB", (2, 2)), "", 0, 2, 2, 2, None), "")
    writers = [checkpoints.write, lambda _, tensors: save(tensors)]
    # A worker holds the latest state, and the last that it shipped.
    held, times_s = [deque(maxlen=2) for _ in writers], [[], []]
    for step in range(1, STEPS + 1):
        for number, write in enumerate(writers):
            start_s = time.process_time()
            held[number].append(write(step, tensors))
            times_s[number].append(time.process_time() - start_s)
    return [f"{len(held[0][0]) / 1e6:.1f}", *(f"{mean(each) * 1e3:.1f}" for each in times_s)]


def main() -> None:
    torch.set_num_threads(1)
    shapes = [(name, each.native) for name, each in ARCHITECTURES.items()]
    rows = []
    for name, shape in [*shapes, ("A14B", Size(1280, 720, 81))]:
        vae = ARCHITECTURES[name].vae
        scale = vae.get("scale_factor_spatial", 8)
        grid = ((shape.frames + 3) // 4, shape.height // scale, shape.width // scale)
        for solver, latents in SOLVERS.items():
            rows.append([f"{name}, {shape}", solver, *measure(vae.get("z_dim", 16), grid, latents)])
    print_table(["model", "solver", "MB", "ms", "ms with safetensors' save"], rows)


if __name__ == "__main__":
    main()
