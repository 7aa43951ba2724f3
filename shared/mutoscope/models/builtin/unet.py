"""The denoiser: a U-Net over fields, with temporal attention and cross-attention to the prompt."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pixel_shuffle, pixel_unshuffle, silu

from mutoscope.diffusion.attention import TemporalAttention, TemporalCrossAttention
from mutoscope.diffusion.schedule import alpha_sigma
from mutoscope.models.builtin.field import GRID, KEY_FRAMES, nodes

CONTEXT_WIDTH = 32
FINE, COARSE, WHOLE = 32, 48, 128  # widths at 8 x 8 places, at 4 x 4, and at one for each frame
PLANES = 6  # 1, x and y, over the whole picture and over the subject


class Conv(nn.Module):
    """3 x 3 over [batch, frames, side, side, width]. The weight is a matrix, as Muon needs."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, 9 * width) / (27 * width) ** 0.5)

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        y = conv2d(x.flatten(0, 1).permute(0, 3, 1, 2), kernel, padding=1)
        return y.permute(0, 2, 3, 1).reshape(x.shape)


class SpatialBlock(nn.Module):
    """A residual convolution, scaled and shifted by each frame's summary."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.conv = Conv(width)
        self.modulate = nn.Linear(WHOLE, 2 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, summary: Tensor) -> Tensor:
        scale, shift = self.modulate(summary).unsqueeze(2).chunk(2, dim=-1)
        change: Tensor = self.out(silu(self.conv(self.norm(x)) * (1 + scale) + shift))
        return x + change


class TemporalBlock(nn.Module):
    """Attention across frames, attention to the prompt, and a feed-forward layer."""

    def __init__(self, width: int, heads: int, expansion: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.across_frames = TemporalAttention(width, heads)
        self.to_prompt = TemporalCrossAttention(width, CONTEXT_WIDTH, heads)
        self.expand = nn.Linear(width, 2 * expansion * width)
        self.contract = nn.Linear(expansion * width, width)

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        x = x + self.across_frames(self.norms[0](x))
        x = x + self.to_prompt(self.norms[1](x), text)
        return x + self.feed_forward(x)

    def feed_forward(self, x: Tensor) -> Tensor:
        gate, value = self.expand(self.norms[2](x)).chunk(2, dim=-1)
        change: Tensor = self.contract(silu(gate) * value)
        return change


def gather(x: Tensor) -> Tensor:
    """Halves the side of [batch, frames, side, side, width], and makes it four times as wide."""
    return pixel_unshuffle(x.movedim(-1, 2), 2).movedim(2, -1)


def spread(x: Tensor) -> Tensor:
    """Undoes `gather`."""
    return pixel_shuffle(x.movedim(-1, 2), 2).movedim(2, -1)


class MotionUNet(nn.Module):
    """Predicts the clean field.

    Beside the convolutions runs a shortcut through six planes. On the way in, projecting on them
    finds a motion that is far too faint to see in any one patch. On the way out, they let a rigid
    move of the camera or the subject be exactly rigid, so that straight lines stay straight.
    """

    planes: Tensor
    frequencies: Tensor

    def __init__(self) -> None:
        super().__init__()
        planes = torch.cat([torch.ones(1, GRID, GRID), nodes() * 3**0.5])
        self.register_buffer("planes", planes, persistent=False)
        self.register_buffer("frequencies", torch.logspace(-1, 0.3, 8), persistent=False)
        self.frame_codes = nn.Parameter(torch.randn(KEY_FRAMES, 1, WHOLE) * 0.5)
        self.place_codes = nn.Parameter(torch.randn(GRID // 2, GRID // 2, FINE) * 0.5)
        self.from_setting = nn.Sequential(
            nn.Linear(16 + PLANES + 1, WHOLE), nn.SiLU(), nn.Linear(WHOLE, WHOLE)
        )
        self.from_planes = nn.Linear(2 * PLANES, WHOLE)
        self.from_patches = nn.Linear(4 * 4, FINE)
        self.fine_down = SpatialBlock(FINE)
        self.to_coarse = nn.Linear(4 * FINE, COARSE)
        self.coarse_down = SpatialBlock(COARSE)
        self.to_whole = nn.Linear(16 * COARSE, WHOLE)
        self.whole = nn.ModuleList(TemporalBlock(WHOLE, heads=4, expansion=2) for _ in range(3))
        self.whole_norm = nn.LayerNorm(WHOLE)
        self.from_whole = nn.Linear(WHOLE, 16 * COARSE)
        self.coarse_temporal = TemporalBlock(COARSE, heads=1, expansion=1)
        self.coarse_up = SpatialBlock(COARSE)
        self.from_coarse = nn.Linear(COARSE, 4 * FINE)
        self.fine_up = SpatialBlock(FINE)
        self.to_patches = nn.Linear(FINE, 4 * 2)
        self.to_planes = nn.Linear(WHOLE, 2 * PLANES)
        self.to_gates = nn.Linear(WHOLE, FINE)
        for head in (self.to_patches, self.to_planes):
            nn.init.zeros_(head.weight)
            nn.init.zeros_(head.bias)

    def forward(
        self, noisy: Tensor, logsnr: Tensor, layout: Tensor, text: Tensor, first: int = 0
    ) -> Tensor:
        """`first` is the number of the first of these frames."""
        batch, frames = noisy.shape[:2]
        mask = layout[:, :1]
        planes = torch.cat([self.planes.expand(batch, -1, -1, -1), self.planes * mask], dim=1)
        angles = logsnr[:, None] * self.frequencies
        shape = (planes[:, 3:, None] * self.planes[:2]).mean((-1, -2)).flatten(1)
        setting = torch.cat([angles.sin(), angles.cos(), 4 * shape, layout[:, 1:, 0, 0]], dim=1)
        summary = (
            self.from_setting(setting)[:, None, None] + self.frame_codes[first : first + frames]
        )

        layouts = layout[:, None].expand(-1, frames, -1, -1, -1)
        patches = gather(torch.cat([noisy, layouts], dim=2).movedim(2, -1))
        fine = self.fine_down(self.from_patches(patches) + self.place_codes, summary)
        coarse = self.coarse_down(self.to_coarse(gather(fine)), summary)

        alpha, sigma = alpha_sigma(logsnr[:, None, None, None])
        projected = noisy.flatten(3).flatten(1, 2) @ planes.flatten(2).mT / GRID
        projected = projected.reshape(batch, frames, 1, -1) / (sigma**2 + 32 * alpha**2).sqrt()
        whole = summary + self.from_planes(projected) + self.to_whole(coarse.flatten(2)[:, :, None])
        for block in self.whole:
            whole = block(whole, text)
        summary = self.whole_norm(whole)  # [batch, frames, 1, WHOLE]

        coarse = coarse + self.from_whole(summary).reshape(coarse.shape)
        coarse = self.coarse_temporal(coarse.flatten(2, 3), text).reshape(coarse.shape)
        coarse = self.coarse_up(coarse, summary)
        fine = self.fine_up(fine + spread(self.from_coarse(coarse)), summary)

        # Rounding the output to bfloat16 would bend straight lines, so it is always float32.
        with torch.autocast(noisy.device.type, enabled=False):
            summary = summary.float()
            gates = self.to_gates(summary).unsqueeze(2)
            local = spread(self.to_patches(fine.float() * gates)).movedim(-1, 2)
            rigid = self.to_planes(summary).reshape(batch, 2 * frames, PLANES) @ planes.flatten(2)
            field: Tensor = rigid.reshape(noisy.shape) + local
        return field
