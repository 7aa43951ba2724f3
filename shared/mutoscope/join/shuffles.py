"""An epoch's order: of all rows at random, or in blocks that follow the table's layout on disk.

For blocks, the rows are sorted as the events are, by user's key and time. The epoch is a number of
*sweeps*, each of which takes one row at random from every so many, and so a few of each user's. A
sweep is cut into *blocks*, which are shuffled. Then the rows of each *window* of blocks are.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mutoscope.sequences.jit import kernel
from mutoscope.sequences.values import Ints, mixed, user_keys

ROUNDS = 8
VISIT_ROWS, BLOCK_ROWS, WINDOW_ROWS = 16, 512, 2**15  # a visit is an average user's part of a sweep


class Blocks(NamedTuple):
    """These follow from the rows alone, so that all ranks agree whatever their tables hold."""

    sweeps: int
    a_sweep: int
    block_rows: int
    window_rows: int

    @classmethod
    def of(cls, rows: int, users: int) -> "Blocks":
        sweeps = max(round(rows / (max(users, 1) * VISIT_ROWS)), 1)
        return cls(sweeps, max(-(-rows // (sweeps * BLOCK_ROWS)), 1), BLOCK_ROWS, WINDOW_ROWS)


@lru_cache(maxsize=16)
def epoch_keys(seed: int, epoch: int) -> Ints:
    return np.random.SeedSequence([seed, epoch]).generate_state(ROUNDS).astype(np.int64)


def by_ids(ids: Ints, users: Ints, blocks: Blocks | None, keys: Ints) -> Ints:
    """An order in which a row's place follows from its id, and so lasts when others vanish."""
    hashes = mixed(mixed(ids, keys[:1]), keys[1:2])
    if blocks is None:
        return hashes.argsort()
    sweeps = (hashes & 0xFFFFFFFF) % blocks.sweeps
    ranges = (user_keys(users) >> 32) * blocks.a_sweep >> 32
    count = -(-blocks.a_sweep * blocks.block_rows // blocks.window_rows)
    windows = (mixed(mixed(ranges, keys[2:3]), sweeps) >> 32) % count
    return np.lexsort((hashes, sweeps * count + windows))


@kernel
def _scrambled(number: int, key: int) -> int:
    bits = (number + key) * 0x2545F4914F6CDD1D
    return (bits ^ bits >> 29) * 0x1B873593CC9E2D51 >> 32


@kernel
def _permuted(place: int, count: int, keys: Ints, salt: int) -> int:
    """A Feistel network shuffles any number of places in no memory. A miss goes round again."""
    half_bits = 3
    while count > 1 << 2 * half_bits:
        half_bits += 1
    mask = (1 << half_bits) - 1
    row = place
    while True:
        left, right = row >> half_bits, row & mask
        for key in keys:
            left, right = right, left ^ _scrambled(right, key + (salt << 32)) & mask
        row = left << half_bits | right
        if row < count:
            return row


@kernel
def at_random(places: Ints, count: int, keys: Ints) -> Ints:
    rows = np.empty_like(places)
    for i, place in enumerate(places):
        rows[i] = _permuted(place, count, keys, 0)
    return rows


@kernel
def in_blocks(
    places: Ints,
    count: int,
    keys: Ints,
    sweeps: int,
    a_sweep: int,
    block_rows: int,
    window_rows: int,
) -> Ints:
    """Sweeps are padded to whole blocks, and a place that falls on the padding goes round again."""
    rows, sweep_rows = places.copy(), a_sweep * block_rows
    for i in range(len(rows)):
        while True:
            first = rows[i] - rows[i] % window_rows
            size = min(window_rows, sweeps * sweep_rows - first)
            place = first + _permuted(rows[i] - first, size, keys, first // window_rows)
            sweep, (block, within) = place // sweep_rows, divmod(place % sweep_rows, block_rows)
            nth = _permuted(block, a_sweep, keys, ~sweep) * block_rows + within
            rows[i] = nth * sweeps + (sweep + _scrambled(nth, keys[0])) % sweeps
            if rows[i] < count:
                break
    return rows
