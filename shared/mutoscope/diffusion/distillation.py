"""Guidance and step distillation at once: one student pass stands for several guided steps."""

from itertools import islice

import torch
from torch import Tensor

from mutoscope.diffusion.solver import Denoiser, levels_of, step_weights, trajectory

STUDENT_ORDER = 1
"""The solver order that the targets are solved for, and so the one to sample a student with."""


@torch.no_grad()
def student_target(teacher: Denoiser, noisy: Tensor, logsnrs: Tensor, stride: int) -> Tensor:
    """The prediction that would cover the teacher's next `stride` steps in one.

    `logsnrs` is the rest of the teacher's schedule, from the level of `noisy` on.
    """
    *_, landed = islice(trajectory(teacher, noisy, logsnrs), stride)
    if len(logsnrs) <= stride:
        return landed
    keep, take = step_weights(*levels_of(logsnrs[[0, stride]]))
    return (landed - keep * noisy) / take


def relative_l2(samples: Tensor, reference: Tensor) -> Tensor:
    """Each sample's distance from its reference, as a share of the reference's length."""
    return (samples - reference).flatten(1).norm(dim=1) / reference.flatten(1).norm(dim=1)
