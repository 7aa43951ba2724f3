"""Which rows make each batch: a function of the step, so that nothing need be remembered.

With `group_by`, what is called a row here is a group.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mutoscope.sequences.jit import kernel
from mutoscope.sequences.values import NOTHING, Ints, mixed

ROUNDS = 8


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
    shuffle: bool
    seed: int
    drop_last: bool = False
    ids: Ints | None = None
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

    def batch(self, epoch: int, step: int, rank: int, start: Progress = START) -> Ints:
        first = self.taken(step, start)
        count = self.taken(step + 1, start) - first
        edges = (first + count * each // self.world_size for each in (rank, rank + 1))
        return self.at(epoch, np.arange(*edges))

    def at(self, epoch: int, places: Ints) -> Ints:
        """The rows at these places of the epoch's order."""
        if not self.shuffle:
            return places
        keys = np.random.SeedSequence([self.seed, epoch]).generate_state(ROUNDS).astype(np.int64)
        if self.ids is None:
            half_bits = max((self.rows - 1).bit_length() + 1 >> 1, 3)
            return _permuted(places, self.rows, half_bits, keys)
        if (order := self._order)[0] != epoch:
            hashes = mixed(mixed(self.ids, keys[:1]), keys[1:2])
            order = self._order = epoch, hashes.argsort()
        return order[1][places]


@kernel
def _permuted(places: Ints, count: int, half_bits: int, keys: Ints) -> Ints:
    """A Feistel network shuffles all rows in no memory. A miss goes round again."""
    mask, out = (1 << half_bits) - 1, np.empty_like(places)
    for i, place in enumerate(places):
        while True:
            left, right = place >> half_bits, place & mask
            for key in keys:
                mixed = (right + key) * 0x2545F4914F6CDD1D
                mixed = (mixed ^ mixed >> 29) * 0x1B873593CC9E2D51
                left, right = right, left ^ (mixed >> 32 & mask)
            place = left << half_bits | right
            if place < count:
                break
        out[i] = place
    return out
