"""Renders layers with torch, on a GPU: only the finished 8-bit planes come back from it."""

from collections.abc import Iterator

import numpy as np
import torch
from av import VideoFrame
from torch import Tensor
from torch.nn.functional import grid_sample

from mutoscope.media.flow import pixel_centres
from mutoscope.media.layers import Layer
from mutoscope.media.video import RGB_TO_YUV, yuv_frame

BATCH_PIXELS = 2**22


def warp_on(
    device: torch.device, layers: list[Layer], width: int, height: int
) -> Iterator[VideoFrame]:
    to_yuv = torch.tensor(RGB_TO_YUV, dtype=torch.float32, device=device)
    for rgb in rendered(device, layers, width, height, max(BATCH_PIXELS // (width * height), 1)):
        yuv = torch.einsum("oc,nchw->nohw", to_yuv[:, :3], rgb) + to_yuv[:, 3, None, None]
        # A chroma sample lies on an even column, halfway between two rows.
        chroma = (yuv[:, 1:, ::2, ::2] + yuv[:, 1:, 1::2, ::2]) / 2
        planes = torch.cat([yuv[:, 0].flatten(1), chroma.flatten(1)], dim=1).round_().byte()
        yield from map(yuv_frame, planes.view(len(rgb), -1, width).cpu().numpy())


def rendered(
    device: torch.device, layers: list[Layer], width: int, height: int, batch: int
) -> Iterator[Tensor]:
    """Batches of RGB frames, [frames, 3, height, width], from 0 to 255."""
    for frames, *above in zip(
        *(_read(device, each, width, height, batch) for each in layers), strict=True
    ):
        for front in above:
            frames = frames.lerp(front[:, :3], front[:, 3:].clamp(0, 1))
        yield frames.clamp_(0, 255)


def _read(
    device: torch.device, layer: Layer, width: int, height: int, batch: int
) -> Iterator[Tensor]:
    picture, flow, matte = layer
    channels = [np.array(picture), *([] if matte is None else [matte[..., None]])]
    source = torch.cat([torch.from_numpy(each).to(device).float() for each in channels], dim=2)
    source = source.permute(2, 0, 1).contiguous()
    across, down = (
        torch.from_numpy(flow.axis(pixel_centres(n))).to(device) for n in (width, height)
    )
    for positions in torch.from_numpy(flow.positions).to(device).split(batch):
        grid = (down @ positions @ across.T).movedim(1, -1)
        yield grid_sample(source.expand(len(grid), -1, -1, -1), grid, "bicubic", "border", False)
