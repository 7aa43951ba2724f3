"""Shares the frames of [batch, frames, ...] among the ranks of torch.distributed."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, distributed


class Shares:
    """Consecutive frames for each rank. Their counts differ by one at the most."""

    def __init__(self, frames: int) -> None:
        ranks = distributed.get_world_size()
        edges = [frames * rank // ranks for rank in range(ranks + 1)]
        self._counts = [end - start for start, end in pairwise(edges)]
        self.first = edges[distributed.get_rank()]
        self._mine = self._counts[distributed.get_rank()]

    def take(self, whole: Tensor) -> Tensor:
        return whole[:, self.first : self.first + self._mine]

    def join(self, share: Tensor) -> Tensor:
        """Every rank gets all the frames. An exchange needs equal sizes, so shares are padded."""
        padded = share.new_zeros(len(share), max(self._counts), *share.shape[2:])
        padded[:, : self._mine] = share
        parts = [torch.empty_like(padded) for _ in self._counts]
        distributed.all_gather(parts, padded)
        return torch.cat([part[:, :n] for part, n in zip(parts, self._counts, strict=True)], dim=1)


def on_share(layer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For a layer that treats each frame by itself: every rank does its share of them."""

    def shared(whole: Tensor) -> Tensor:
        shares = Shares(whole.shape[1])
        return shares.join(layer(shares.take(whole)))

    return shared
