"""Joins the ranks of torch.distributed, and shares a tensor's second dimension among them."""

import os
import sys
from collections.abc import Callable
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor, distributed


def join_ranks(device: torch.device, *, on_one_machine: bool, **options: Any) -> None:
    """`options` are those of `init_process_group`."""
    for name in ("GLOO", "NCCL") if on_one_machine else ():  # or they listen on a public address
        os.environ.setdefault(f"{name}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "cpu:gloo"
    distributed.init_process_group(backend, **options)


class Shares:
    """Consecutive frames for each rank. Their counts differ by one at the most."""

    def __init__(self, frames: int) -> None:
        ranks = distributed.get_world_size()
        edges = [frames * rank // ranks for rank in range(ranks + 1)]
        self.counts = [end - start for start, end in pairwise(edges)]
        self.first = edges[distributed.get_rank()]
        self._mine = self.counts[distributed.get_rank()]

    def take(self, whole: Tensor) -> Tensor:
        return whole[:, self.first : self.first + self._mine]

    def join(self, share: Tensor) -> Tensor:
        """Every rank gets all the frames. An exchange needs equal sizes, so shares are padded."""
        padded = share.new_zeros(len(share), max(self.counts), *share.shape[2:])
        padded[:, : self._mine] = share
        parts = [torch.empty_like(padded) for _ in self.counts]
        distributed.all_gather(parts, padded)
        return torch.cat([part[:, :n] for part, n in zip(parts, self.counts, strict=True)], dim=1)


def on_share(layer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For a layer that treats each frame by itself: every rank does its share of them."""

    def shared(whole: Tensor) -> Tensor:
        shares = Shares(whole.shape[1])
        return shares.join(layer(shares.take(whole)))

    return shared


def ulysses(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor], tokens: list[int], *qkv: Tensor
) -> Tensor:
    """Attention over every rank's `tokens`, each [tokens, heads, width] (Jacobs et al., 2023).

    The ranks trade their tokens of all the heads for all the tokens of their heads, and back.
    Neither need divide evenly.
    """
    rank, (_, count, width) = distributed.get_rank(), qkv[0].shape
    heads = Shares(count).counts
    by_head = torch.stack(qkv, dim=2).split(heads, dim=1)
    mine = torch.cat(_trade(by_head, [(n, heads[rank], 3, width) for n in tokens]))
    mixed = attend(*mine.unbind(2)) if heads[rank] else mine[:, :, 0]
    return torch.cat(_trade(mixed.split(tokens), [(tokens[rank], n, width) for n in heads]), dim=1)


def _trade(sent: tuple[Tensor, ...], shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """Sends each rank its part, and receives from each a part of the given shape."""
    sizes = list(map(prod, shapes))
    received = sent[0].new_empty(sum(sizes))
    flat = torch.cat([part.flatten() for part in sent])
    distributed.all_to_all_single(received, flat, sizes, [part.numel() for part in sent])
    return [part.view(shape) for part, shape in zip(received.split(sizes), shapes, strict=True)]
