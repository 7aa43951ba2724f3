"""The usual scan, in as few calls as it can take: no filter, and no column of lists.

For one user, or for short histories, the calls around the kernels cost more than the kernels.
"""

import numpy as np

from mutoscope.sequences.layout.blocks import kernel
from mutoscope.sequences.layout.ids import NOTHING, Ints, reusable
from mutoscope.sequences.layout.manifest import ARRIVAL_GROUP, TIME_GROUP
from mutoscope.sequences.reading import gathering, selection
from mutoscope.sequences.reading.view import Sight

OWN_VALUES = 10_000  # so few are quicker to get from numpy than from the pool


def scan_plainly(
    sight: Sight, asked: Ints, last: int, places: list[tuple[int, int]]
) -> tuple[Ints, Ints] | None:
    """The offsets, and a row of values for each column. None if the first plan falls short."""
    view, bounds = sight.view, sight.locate(asked)
    floors, chunks = selection.plan(bounds, last, False)
    known = {TIME_GROUP: view.chunks.addresses(TIME_GROUP, chunks)}
    for group in (*(group for group, _ in places), *[ARRIVAL_GROUP] * view.is_tangled):
        if group not in known:
            known[group] = view.chunks.addresses(group, chunks)
    times, ties = known[TIME_GROUP], known.get(ARRIVAL_GROUP, NOTHING)
    pieces, offsets = _choose(bounds, floors, asked, last, times, ties)
    if not len(offsets):
        return None
    size = len(places) * (count := int(offsets[-1]))
    out = (np.empty(size, np.int64) if size < OWN_VALUES else reusable(size)).reshape(
        len(places), count
    )
    for row, (group, block) in enumerate(places):
        _gather(pieces, known[group], block, out, row)
    return offsets, out


@kernel
def _choose(
    bounds: Ints, floors: Ints, asked: Ints, last: int, times: Ints, ties: Ints
) -> tuple[Ints, Ints]:
    runs, short = selection.select(bounds, floors, asked, last, times, ties)
    offsets = np.zeros(len(bounds) + 1, np.int64)
    for run in range(len(runs)):
        offsets[runs[run, 0] + 1] += runs[run, 2]
    for scan in range(len(bounds)):
        if short[scan]:
            return runs, offsets[:0]
        offsets[scan + 1] += offsets[scan]
    return gathering.pieces_of(runs), offsets


@kernel
def _gather(pieces: Ints, known: Ints, block: int, out: Ints, row: int) -> None:
    values = np.empty(len(pieces), np.int64)
    for piece in range(len(pieces)):
        values[piece] = known[pieces[piece, 0]]
    gathering.gather(pieces, values, block, out[row])
