"""Variance-preserving noise levels, named by their log signal-to-noise ratio."""

import torch
from torch import Tensor


def linear_logsnrs(steps: int, noisiest: float, cleanest: float) -> Tensor:
    """The level at which each step starts, evenly spaced in log-SNR.

    `cleanest` itself is left out, so that a schedule of n steps is a subset of one of k * n.
    """
    return torch.linspace(noisiest, cleanest, steps + 1)[:-1]


def alpha_sigma(logsnr: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of signal and of noise at a level."""
    return logsnr.sigmoid().sqrt(), (-logsnr).sigmoid().sqrt()


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Shapes one value for each sample so that it broadcasts over `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def add_noise(clean: Tensor, noise: Tensor, logsnr: Tensor) -> Tensor:
    alpha, sigma = alpha_sigma(per_sample(logsnr, clean))
    return alpha * clean + sigma * noise
