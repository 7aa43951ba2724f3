"""Where an epoch stands. It lies in shared memory, so DataLoader's workers see it change."""

import torch
from torch.utils.data import get_worker_info

from mutoscope.errors import MutoscopeError

EPOCH, RESUME_AT, IN_WORKERS = range(3)
MAX_WORKERS = 256


class Progress:
    def __init__(self) -> None:
        self._shared = torch.zeros(3, dtype=torch.int64).share_memory_()
        self._has_resumed = torch.zeros(MAX_WORKERS, dtype=torch.bool).share_memory_()
        self._own_resume: int | None = None
        self.done = 0

    @property
    def epoch(self) -> int:
        return int(self._shared[EPOCH])

    def move_to(self, epoch: int, step: int) -> None:
        self._shared[EPOCH], self.done = epoch, step
        if get_worker_info():  # torchdata's StatefulDataLoader restores each worker by itself
            self._own_resume = step
        else:
            self._shared[RESUME_AT], self._shared[IN_WORKERS] = step, 0
            self._has_resumed.zero_()

    def begin(self) -> tuple[int, int]:
        """This process's first step and its stride. Only the first pass resumes."""
        worker = get_worker_info()
        number, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        start = 0 if self._has_resumed[number] else int(self._shared[RESUME_AT])
        self.done = start if self._own_resume is None else self._own_resume
        self._has_resumed[number], self._own_resume = True, None
        self._shared[IN_WORKERS] = worker is not None
        return self.done + number, stride

    def position(self) -> tuple[int, int]:
        if self._shared[IN_WORKERS] and not get_worker_info():
            raise MutoscopeError(
                "DataLoader's workers run ahead of training, so only you know the last batch that "
                "was used. Call state_dict(after=batch)."
            )
        return self.epoch, self.done
