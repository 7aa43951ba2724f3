"""Which rows make each batch: a function of the step, so that nothing need be remembered."""

from dataclasses import dataclass

import numpy as np

from mutoscope.sequences.layout.blocks import kernel
from mutoscope.sequences.values import Ints

ROUNDS = 8


@dataclass(frozen=True)
class Order:
    rows: int
    batch_size: int
    world_size: int
    shuffle: bool
    seed: int

    @property
    def steps(self) -> int:
        """The number of batches in an epoch, which is the same for every rank."""
        return -(-self.rows // (self.batch_size * self.world_size))

    def batch(self, epoch: int, step: int, rank: int) -> Ints:
        # Ranks share the last step's rows evenly, or the last two steps' if some would get none.
        a_step = self.batch_size * self.world_size
        full = self.steps - 1
        if full and self.rows - full * a_step < self.world_size:
            full -= 1
        if step < full:
            start = step * a_step + rank * self.batch_size
            end = start + self.batch_size
        else:
            left, shares = self.rows - full * a_step, (self.steps - full) * self.world_size
            share = (step - full) * self.world_size + rank
            start, end = (full * a_step + left * n // shares for n in (share, share + 1))
        places = np.arange(start, end)
        if not self.shuffle:
            return places
        keys = np.random.SeedSequence([self.seed, epoch]).generate_state(ROUNDS).astype(np.int64)
        return _permuted(places, self.rows, max((self.rows - 1).bit_length() + 1 >> 1, 3), keys)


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
