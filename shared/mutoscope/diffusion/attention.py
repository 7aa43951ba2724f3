"""Attention for video features, shaped [batch, frames, places, width]."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """Multi-head attention over [batch, length, width]."""
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (queries, keys, values))
    return scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class TemporalAttention(nn.Module):
    """Each place attends to itself in every frame."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.exchange: Callable[[Tensor], Tensor] | None = None  # fetches other ranks' frames
        self.to_qkv = nn.Linear(width, 3 * width, bias=False)
        self.to_out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, _, places, _ = x.shape
        queries, keys, values = self.to_qkv(x.transpose(1, 2).flatten(0, 1)).chunk(3, dim=-1)
        if self.exchange:
            keys, values = self.exchange(torch.cat([keys, values], dim=-1)).chunk(2, dim=-1)
        mixed: Tensor = self.to_out(attend(queries, keys, values, self.heads))
        return mixed.unflatten(0, (batch, places)).transpose(1, 2)


class TemporalCrossAttention(nn.Module):
    """Every frame attends to one context, [batch, tokens, context_width]."""

    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project_once = True
        self.to_query = nn.Linear(width, width, bias=False)
        self.to_kv = nn.Linear(context_width, 2 * width, bias=False)
        self.to_out = nn.Linear(width, width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        frames = x.shape[1]
        if self.project_once:
            # Every frame sees the same context, so project it once and expand the result.
            projected = self.to_kv(context).unsqueeze(1).expand(-1, frames, -1, -1)
        else:
            projected = self.to_kv(context.unsqueeze(1).repeat(1, frames, 1, 1))
        keys, values = projected.flatten(0, 1).chunk(2, dim=-1)  # [batch * frames, tokens, width]
        mixed: Tensor = self.to_out(
            attend(self.to_query(x).flatten(0, 1), keys, values, self.heads)
        )
        return mixed.reshape(x.shape)
