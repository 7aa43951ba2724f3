"""Which rows make each batch: a function of the step, so that nothing need be remembered.

With `group_by`, what is called a row here is a group.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from mutoscope.join import shuffles
from mutoscope.sequences.values import NOTHING, Ints, ranges

Shuffle = bool | Literal["blocks"]


class Progress(NamedTuple):
    """Before `step`, the ranks together have taken the first `taken` rows of the epoch's order.

    The rest can so be shared among any number of ranks.
    """

    step: int
    taken: int


START = Progress(0, 0)


@dataclass
class Sampler:
    """Rows that have `ids` are shuffled by those, and so keep their order when others vanish."""

    rows: int
    batch_size: int
    world_size: int
    shuffle: Shuffle
    seed: int
    drop_last: bool = False
    blocks: shuffles.Blocks | None = None
    ids: Ints | None = None
    users: Ints = field(default_factory=NOTHING.copy)  # of the rows that have ids
    _order: tuple[int | None, Ints] = field(default=(None, NOTHING), init=False)  # of one epoch

    @property
    def steps(self) -> int:
        """The number of batches in an epoch, which is the same for every rank."""
        return self.end(START)

    def end(self, start: Progress) -> int:
        """The step at which a pass from `start` stops."""
        full, over = divmod(self.rows - start.taken, self.batch_size * self.world_size)
        return start.step + full + (over > 0 and not self.drop_last)

    def taken(self, step: int, start: Progress = START) -> int:
        """The last two steps share their rows evenly if the last would leave a rank with none."""
        a_step = self.batch_size * self.world_size
        taken = start.taken + (min(step, self.end(start)) - start.step) * a_step
        if step > start.step and not self.drop_last and 0 < self.rows - taken < self.world_size:
            return (taken - a_step + self.rows) // 2
        return min(taken, self.rows)

    def batches(
        self, epoch: int, steps: range, rank: int, start: Progress = START
    ) -> tuple[Ints, list[int]]:
        """A rank's rows for these steps, and the edges between which each step's lie."""
        firsts, sizes = [], []
        for step in steps:
            count = self.taken(step + 1, start) - (first := self.taken(step, start))
            firsts.append(first + count * rank // self.world_size)
            sizes.append(first + count * (rank + 1) // self.world_size - firsts[-1])
        return self.at(epoch, ranges(np.array(firsts), np.array(sizes))), [0, *accumulate(sizes)]

    def at(self, epoch: int, places: Ints) -> Ints:
        """The rows at these places of the epoch's order."""
        if not self.shuffle:
            return places
        keys = shuffles.epoch_keys(self.seed, epoch)
        if self.ids is None and self.blocks:
            return shuffles.in_blocks(places, self.rows, keys, *self.blocks)
        if self.ids is None:
            return shuffles.at_random(places, self.rows, keys)
        if (order := self._order)[0] != epoch:
            order = self._order = epoch, shuffles.by_ids(self.ids, self.users, self.blocks, keys)
        return order[1][places]

    def window(self, step: int, start: Progress = START) -> int:
        """The steps of one window share many chunks. Without blocks, the epoch is one."""
        return self.taken(step, start) // self.blocks.window_rows if self.blocks else 0
