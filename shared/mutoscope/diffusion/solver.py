"""DPM-Solver++ (Lu et al., 2022) in its multistep form."""

from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mutoscope.diffusion.schedule import alpha_sigma

Denoiser = Callable[[Tensor, Tensor], Tensor]
"""(noisy [batch, ...], logsnr [batch]) -> the predicted clean sample."""


def step_weights(logsnr: Tensor, next_logsnr: Tensor) -> tuple[Tensor, Tensor]:
    """(keep, take), where a step from x leads to keep * x + take * predicted."""
    _, sigma = alpha_sigma(logsnr)
    next_alpha, next_sigma = alpha_sigma(next_logsnr)
    return next_sigma / sigma, -next_alpha * torch.expm1((logsnr - next_logsnr) / 2)


def trajectory(
    denoise: Denoiser, noise: Tensor, logsnrs: Tensor, order: int = 2
) -> Iterator[Tensor]:
    """Yields the state after each step. The last step lands on the clean sample."""
    x, previous = noise, None
    for i, logsnr in enumerate(logsnrs[:-1]):
        estimate = predicted = denoise(x, logsnr.expand(len(x)))
        if order == 2 and previous is not None:
            ratio = (logsnrs[i + 1] - logsnr) / (logsnr - logsnrs[i - 1])
            estimate = predicted + ratio / 2 * (predicted - previous)
        keep, take = step_weights(logsnr, logsnrs[i + 1])
        x, previous = keep * x + take * estimate, predicted
        yield x
    yield denoise(x, logsnrs[-1].expand(len(x)))


def sample(denoise: Denoiser, noise: Tensor, logsnrs: Tensor, order: int = 2) -> Tensor:
    return deque(trajectory(denoise, noise, logsnrs, order), maxlen=1)[0]
