"""Data parallelism among the processes that `torchrun` starts. Without it there is one rank."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from mutoscope.diffusion.acceleration import choose_device
from mutoscope.diffusion.parallel import join_ranks

PATIENCE = timedelta(hours=2)  # one rank may be fetching weights, or sampling a larger video


class Ranks(NamedTuple):
    own: int
    total: int

    @classmethod
    def of_torchrun(cls) -> "Ranks":
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    @contextmanager
    def joined(self, device_name: str | None) -> Iterator[torch.device]:
        """Yields this rank's device. Each of a machine's ranks takes the GPU of its own number."""
        device = choose_device(device_name)
        if self.total == 1:
            yield device
            return
        if device.type == "cuda":
            device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        is_local = os.environ.get("LOCAL_WORLD_SIZE") == str(self.total)
        join_ranks(device, on_one_machine=is_local, timeout=PATIENCE)
        yield device
        distributed.destroy_process_group()

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place, and in one exchange."""
        if self.total > 1:
            flat = torch.cat([each.flatten() for each in tensors]).div_(self.total)
            distributed.all_reduce(flat)
            for each, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                each.copy_(mean.view_as(each))

    def wait_for_all(self) -> None:
        self.average([torch.zeros(1)])


ALONE = Ranks(0, 1)
