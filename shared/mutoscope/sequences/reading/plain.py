"""The usual scan, in as few calls as it can take: no filter, and no column of lists.

For one user, or for short histories, the calls around the kernels cost more than the kernels.
"""

import numpy as np
from numba import carray

from mutoscope.sequences.layout.blocks import kernel, pointer
from mutoscope.sequences.layout.columns import TIME_GROUP
from mutoscope.sequences.reading import gathering, selection
from mutoscope.sequences.reading.selection import HIGH, LOW
from mutoscope.sequences.reading.view import Sight
from mutoscope.sequences.values import Ints, reusable

OWN_VALUES = 10_000  # so few are quicker to get from numpy than from the pool
SCANS_A_STEP = 64  # what choosing their events has read is then still cached for copying them


def scan_plainly(
    sight: Sight, asked: Ints, last: int, places: list[tuple[int, int]]
) -> tuple[Ints, Ints] | None:
    """The offsets, and a row of values for each column. None if the first plan falls short."""
    view, bounds = sight.view, sight.locate(asked)
    floors, chunks = selection.plan(bounds, last, False)
    known = {TIME_GROUP: view.chunks.addresses(TIME_GROUP, chunks)}
    for group, _ in places:
        if group not in known:
            known[group] = view.chunks.addresses(group, chunks)
    times, ties = known[TIME_GROUP], view.ties(chunks)
    size = len(places) * (room := _most_events(bounds, last))
    out = np.empty(size, np.int64) if size < OWN_VALUES else reusable(size)
    columns = np.array([(known[group].ctypes.data, block) for group, block in places], np.int64)
    out, columns = out.reshape(len(places), room), columns.reshape(-1, 2)
    offsets = _scan(bounds, floors, asked, last, times, *ties, columns, out)
    return (offsets, out[:, : offsets[-1]]) if len(offsets) else None


@kernel
def _most_events(bounds: Ints, last: int) -> int:
    total = 0
    for scan in range(len(bounds)):
        events = 0
        for segment in range(bounds.shape[1]):
            events += bounds[scan, segment, HIGH] - bounds[scan, segment, LOW]
        total += min(events, last)
    return total


@kernel
def _scan(
    bounds: Ints, floors: Ints, asked: Ints, last: int, times: Ints, arrivals: Ints, origins: Ints,
    columns: Ints, out: Ints,
) -> Ints:  # fmt: skip
    """`columns` has, for each, the address of its chunks' addresses, and its block in them."""
    offsets = np.zeros(len(bounds) + 1, np.int64)
    for first in range(0, len(bounds), SCANS_A_STEP):
        end = min(first + SCANS_A_STEP, len(bounds))
        some = asked[:, first:end].copy()
        runs, short = selection.select(
            bounds[first:end], floors[first:end], some, last, times, arrivals, origins
        )
        if short.any():
            return offsets[:0]
        for run in range(len(runs)):
            offsets[first + runs[run, 0] + 1] += runs[run, 2]
        for scan in range(first, end):
            offsets[scan + 1] += offsets[scan]
        pieces = gathering.pieces_of(runs)
        values = np.empty(len(pieces), np.int64)
        for row in range(len(columns)):
            known = carray(pointer(columns[row, 0]), len(times), np.int64)
            for piece in range(len(pieces)):
                values[piece] = known[pieces[piece, 0]]
            gathering.gather(pieces, values, columns[row, 1], out[row, offsets[first] :])
    return offsets
