"""Guidance and step distillation at once: one student pass stands for several guided steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from mutoscope.diffusion.solver import Denoiser, step_weights, trajectory

STUDENT_ORDER = 1
"""The solver order that the targets are solved for, and so the one to sample a student with."""


class Targets(NamedTuple):
    """What a student should predict at each of its steps. Each is [steps, batch, ...]."""

    noisy: Tensor
    logsnr: Tensor
    clean: Tensor


@torch.no_grad()
def student_targets(teacher: Denoiser, noise: Tensor, logsnrs: Tensor, stride: int) -> Targets:
    """Runs the teacher, and solves for the predictions that would cover `stride` steps in one."""
    if len(logsnrs) % stride:
        raise ValueError(f"{len(logsnrs)} teacher steps do not divide into strides of {stride}")
    states = [noise, *trajectory(teacher, noise, logsnrs)][::stride]
    levels = logsnrs[::stride]
    clean = []
    for i in range(len(levels) - 1):
        keep, take = step_weights(levels[i], levels[i + 1])
        clean.append((states[i + 1] - keep * states[i]) / take)
    clean.append(states[-1])
    return Targets(
        torch.stack(states[:-1]), levels[:, None].expand(-1, len(noise)), torch.stack(clean)
    )


def relative_l2(samples: Tensor, reference: Tensor) -> Tensor:
    """Each sample's distance from its reference, as a share of the reference's length."""
    return (samples - reference).flatten(1).norm(dim=1) / reference.flatten(1).norm(dim=1)
