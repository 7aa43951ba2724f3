"""The shape of what the model generates.

A *field* is [KEY_FRAMES, 2, GRID, GRID]: for each key frame and each node of a grid that spans
the picture from edge to edge, the (x, y) offset at which that node reads the photo. The picture
runs from -1 to 1 on both axes, x to the right and y down, and offsets are in units of `UNIT`.

A *layout* is [2, GRID, GRID], the picture as the denoiser sees it: the subject's mask, and the
logarithm of the aspect ratio at every node.
"""

import torch
from torch import Tensor

KEY_FRAMES = 12
GRID = 16
UNIT = 0.05  # gives typical fields a variance near 1
MAX_ASPECT = 4.0


def nodes() -> Tensor:
    """The (x, y) of each node, [2, GRID, GRID]."""
    line = torch.linspace(-1, 1, GRID)
    return torch.stack(torch.meshgrid(line, line, indexing="xy"))


def layout(mask: Tensor, aspect: Tensor) -> Tensor:
    """Masks [batch, GRID, GRID] and width-to-height ratios [batch] -> layouts."""
    log_aspect = aspect.clamp(1 / MAX_ASPECT, MAX_ASPECT).log()
    return torch.stack([mask, log_aspect[:, None, None].expand_as(mask)], dim=1)


def feather(mask: Tensor) -> Tensor:
    """Softens masks [batch, GRID, GRID] outwards: the subject stays rigid, and no edge tears."""
    distance = torch.arange(GRID, device=mask.device)
    blur = (-((distance[:, None] - distance) ** 2) / (2 * 1.2**2)).exp()
    blur = blur / blur.sum(1, keepdim=True)
    return 1 - (1 - (1.4 * blur @ mask @ blur.T).clamp(max=1)) ** 2
