"""Turns a conditional network into a denoiser, with or without guidance.

An absent condition is all zeros, in training and in sampling alike.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mutoscope.diffusion.schedule import per_sample
from mutoscope.diffusion.solver import Denoiser

Network = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""(noisy, logsnr, picture, text) -> the predicted clean sample."""


def conditioned(network: Network, picture: Tensor, text: Tensor) -> Denoiser:
    """One pass a step."""
    return lambda noisy, logsnr: network(noisy, logsnr.contiguous(), picture, text)


def guided(
    network: Network, picture: Tensor, text: Tensor, picture_scale: float, text_scale: float
) -> Denoiser:
    """Three passes a step, in one batch: no condition, the picture, the picture and the text."""
    pictures = torch.cat([torch.zeros_like(picture), picture, picture])
    texts = torch.cat([torch.zeros_like(text), torch.zeros_like(text), text])

    def denoise(noisy: Tensor, logsnr: Tensor) -> Tensor:
        passes = network(torch.cat([noisy] * 3), logsnr.repeat(3), pictures, texts)
        bare, with_picture, with_both = passes.chunk(3)
        return (
            bare + picture_scale * (with_picture - bare) + text_scale * (with_both - with_picture)
        )

    return denoise


def drop_conditions(picture: Tensor, text: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """For training: `share` of the batch loses its text, and as much again loses both."""
    draw = torch.rand(len(picture), device=picture.device)
    return picture * per_sample(draw >= share, picture), text * per_sample(draw >= 2 * share, text)
