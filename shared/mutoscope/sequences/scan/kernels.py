"""The compiled steps of a scan: plan the chunks, select the events, and gather their values.

segment/reader.py finds each scan's *bounds*, from which these begin.
*Runs* are [n, 3]: a scan, a position and a number of events, by scan and then oldest first.
*Pieces* are [n, 3]: a chunk, an index in it and a number of events. `values` has the address of
each piece's chunk, or 0 where the segment is older than the column.
"""

import numpy as np
from numba import carray, int64
from numpy.typing import NDArray

from mutoscope.sequences.columns import SERIAL_STEP
from mutoscope.sequences.jit import either, kernel, pointer, prefetch
from mutoscope.sequences.segment import blocks
from mutoscope.sequences.segment.blocks import LINE_BYTES, Bytes, decode, prefetch_values, value_at
from mutoscope.sequences.segment.format import CHUNK, CHUNK_BITS
from mutoscope.sequences.segment.reader import (
    HIGH,
    LOW,
    NEWEST,
    SURE,
    find,
)
from mutoscope.sequences.values import MISSING, Ints

PIECES_AHEAD, OUT_AHEAD_BYTES = 2, 2048  # how early what is read, and written, is prefetched
SCANS_A_STEP = 64  # what choosing their events has read is then still cached for copying them


@kernel
def plan(bounds: Ints, last: int, thorough: bool) -> tuple[Ints, Ints]:
    """How far back to read in each segment, and the chunks that this takes, with repeats.

    Unless `thorough`, it bets that newer segments hold newer events, as daily loads do.
    """
    floors, total = np.empty(bounds.shape[:2], np.int64), 0
    for scan in range(len(bounds)):
        wanted = last
        for segment in range(bounds.shape[1] - 1, -1, -1):
            low, sure, high = bounds[scan, segment, :3]
            floor = floors[scan, segment] = max(low, sure - wanted) if wanted else high
            if floor < high:
                total += (high - 1 >> CHUNK_BITS) - (floor >> CHUNK_BITS) + 1
                wanted -= 0 if thorough else max(sure - floor, 0)
    chunks, at = np.empty(total, np.int64), 0
    for scan in range(len(bounds)):
        for segment in range(bounds.shape[1]):
            floor, high = floors[scan, segment], bounds[scan, segment, HIGH]
            if floor < high:
                for chunk in range(floor >> CHUNK_BITS, (high - 1 >> CHUNK_BITS) + 1):
                    chunks[at] = chunk
                    at += 1
    return floors, chunks


@kernel
def _at(blocks: Ints, position: int) -> int:
    return value_at(blocks[position >> CHUNK_BITS], position & CHUNK - 1)


@kernel
def _first_from(blocks: Ints, low: int, high: int, time: int) -> int:
    """The first position from `low` to `high` at or after `time`. Quickest if it is near `high`."""
    step = 1
    while high - step >= low and _at(blocks, high - step) >= time:
        high, step = high - step, 2 * step
    low = max(low, high - step + 1)
    while low < high:
        middle = (low + high) >> 1
        if _at(blocks, middle) < time:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _first_among(blocks: Ints, low: int, high: int, time: int) -> int:
    """As `_first_from`, for a few positions of which each is as likely."""
    count = high - low
    while count > 1:
        half = count >> 1
        low, count = either(_at(blocks, low + half - 1) < time, low + half, low), count - half
    return low + (count > 0 and _at(blocks, low) < time)


@kernel
def _came_no_sooner(position: int, other: int, arrivals: Ints, origins: Ints) -> bool:
    """Within one load, the order of the files decides."""
    if _at(arrivals, position) != _at(arrivals, other):
        return _at(arrivals, position) > _at(arrivals, other)
    return not len(origins) or _origin_at(origins, position) >= _origin_at(origins, other)


@kernel
def _origin_at(blocks: Ints, position: int) -> int:
    """Unlike a time, it may be missing."""
    found = np.full(1, MISSING)
    if blocks[position >> CHUNK_BITS]:
        decode(blocks[position >> CHUNK_BITS], position & CHUNK - 1, found)
    return found[0]


@kernel
def select(
    bounds: Ints, floors: Ints, asked: Ints, last: int, times: Ints, arrivals: Ints, origins: Ints
) -> tuple[Ints, NDArray[np.bool_]]:
    """Merges the segments backwards in time, a run at a step.

    `times` has the address of each chunk's time block. Ties go by segment, unless `arrivals`
    and `origins` have addresses too. Returns the runs, and which scans need more than was planned.
    """
    scans, segments = floors.shape
    runs, count, short = np.empty((2 * scans + 1, 3), np.int64), 0, np.zeros(scans, np.bool_)
    bottom, top, head, unread = np.empty((4, segments), np.int64)
    for scan in range(scans):
        for s in range(segments):
            floor, sure, high = floors[scan, s], bounds[scan, s, SURE], bounds[scan, s, HIGH]
            if floor < high:
                sure = min(max(floor, sure), high - 1)
                prefetch_values(times[floor >> CHUNK_BITS], floor & CHUNK - 1, 1)
                prefetch_values(times[sure >> CHUNK_BITS], sure & CHUNK - 1, high - sure)
    for scan in range(scans - 1, -1, -1):
        for s in range(segments):
            floor, high = floors[scan, s], bounds[scan, s, HIGH]
            bottom[s], top[s] = floor, high
            # The latest time that an event below the floor might have.
            unread[s] = bounds[scan, s, NEWEST] if floor > bounds[scan, s, LOW] else MISSING
            if floor < high:
                sure = max(floor, bounds[scan, s, SURE])
                top[s] = _first_among(times, sure, high, asked[2, scan])
                earliest = _at(times, floor)
                unread[s] = min(unread[s], earliest)
                if earliest < asked[1, scan]:
                    bottom[s] = _first_from(times, floor, top[s], asked[1, scan])
                    unread[s] = MISSING
            head[s] = _at(times, top[s] - 1) if top[s] > bottom[s] else unread[s]

        wanted, first_run = last, count
        while wanted and segments:
            best, rival = 0, -1
            for s in range(1, segments):
                wins = head[s] >= head[best]
                if head[s] == head[best] != MISSING and len(arrivals):
                    if top[s] == bottom[s] or top[best] == bottom[best]:
                        wins = top[s] == bottom[s]  # an unread event may be the later one
                    else:
                        wins = _came_no_sooner(top[s] - 1, top[best] - 1, arrivals, origins)
                if wins:
                    best, rival = s, best
                elif rival < 0 or head[s] >= head[rival]:
                    rival = s
            if head[best] == MISSING:
                break
            if top[best] == bottom[best]:
                short[scan], count = True, first_run
                break
            start = max(bottom[best], top[best] - wanted)
            if rival >= 0 and head[rival] != MISSING:
                since = head[rival] + (0 if best > rival and not len(arrivals) else 1)
                start = min(_first_from(times, start, top[best], since), top[best] - 1)
            if count == len(runs):
                runs = np.concatenate((runs, np.empty_like(runs)))
            runs[count, 0], runs[count, 1], runs[count, 2] = scan, start, top[best] - start
            count, wanted, top[best] = count + 1, wanted - (top[best] - start), start
            head[best] = _at(times, start - 1) if start > bottom[best] else unread[best]
    return runs[:count][::-1].copy(), short


@kernel
def hide_later(runs: Ints, arrivals: Ints, limits: Ints, wanted: NDArray[np.bool_]) -> None:
    """Clears `wanted` for each event of the runs that is past its scan's version or serial."""
    at = 0
    for run in range(len(runs)):
        version, serial = limits[runs[run, 0]]
        for _ in range(runs[run, 2]):
            own_serial, own_version = divmod(arrivals[at], SERIAL_STEP)
            wanted[at] &= own_version <= version if own_version else own_serial <= serial
            at += 1


@kernel
def sift(runs: Ints, wanted: NDArray[np.bool_], last: int) -> Ints:
    """Keeps each scan's `last` wanted events. `wanted` has an entry for each event of the runs."""
    kept, count = np.empty((wanted.sum(), 3), np.int64), 0
    at, current, room = len(wanted), -1, 0
    for run in range(len(runs) - 1, -1, -1):
        scan, start, length = runs[run]
        if scan != current:
            current, room = scan, last
        extends = False
        for position in range(start + length - 1, start - 1, -1):
            at -= 1
            takes = wanted[at] and room > 0
            if takes:
                if not extends:
                    kept[count, 0], kept[count, 2] = scan, 0
                    count += 1
                kept[count - 1, 1] = position
                kept[count - 1, 2] += 1
                room -= 1
            extends = takes
    return kept[:count][::-1].copy()


@kernel
def cut_after(runs: Ints, counts: Ints, bases: Ints, cuts: Ints) -> None:
    """Raises `cuts`, [scans, segments], to where each scan's first `counts` events end."""
    current = room = -1
    for run in range(len(runs)):
        scan, start, length = runs[run]
        if scan != current:
            current, room = scan, counts[scan]
        if room > 0:
            cuts[scan, find(bases, 0, len(bases), start + 1) - 1] = start + min(length, room)
            room -= length


@kernel
def pieces_of(runs: Ints) -> Ints:
    total = 0
    for _, start, length in runs:
        total += (start + length - 1 >> CHUNK_BITS) - (start >> CHUNK_BITS) + 1
    pieces, at = np.empty((total, 3), np.int64), 0
    for _, start, length in runs:
        while length:
            index = start & CHUNK - 1
            count = min(length, CHUNK - index)
            pieces[at, 0], pieces[at, 1], pieces[at, 2] = start >> CHUNK_BITS, index, count
            at, start, length = at + 1, start + count, length - count
    return pieces


@kernel
def gather(pieces: Ints, values: Ints, block: int, out: Ints) -> None:
    """It takes no view of an array: counting the reference would wait for each write under way."""
    target, found = int64(out.ctypes.data), values.copy()
    for piece in range(len(pieces)):  # in a loop of their own, the headers' cache misses overlap
        if values[piece]:
            found[piece] = blocks.nth_block(values[piece], block)
            prefetch(found[piece])
    for ahead in range(len(pieces) + PIECES_AHEAD):
        piece = ahead - PIECES_AHEAD
        if ahead < len(pieces) and found[ahead]:
            blocks.prefetch_values(found[ahead], pieces[ahead, 1], pieces[ahead, 2])
        if piece >= 0:
            part = carray(pointer(target), pieces[piece, 2], np.int64)
            for address in range(target, target + min(8 * len(part), OUT_AHEAD_BYTES), LINE_BYTES):
                prefetch(address + OUT_AHEAD_BYTES)
            if found[piece]:
                blocks.decode(found[piece], pieces[piece, 1], part)
            else:
                part[:] = MISSING
            target += 8 * len(part)


@kernel
def gather_items(pieces: Ints, values: Ints, out: Ints) -> None:
    """The items of a list column."""
    at = 0
    for piece in range(len(pieces)):
        _, index, count = pieces[piece]
        if values[piece]:
            offsets = blocks.nth_block(values[piece], 1)
            first, end = blocks.value_at(offsets, index), blocks.value_at(offsets, index + count)
            blocks.decode(blocks.nth_block(offsets, 1), first, out[at : at + end - first])
            at += end - first


@kernel
def any_above(pieces: Ints, values: Ints, runs: Ints, limits: Ints) -> NDArray[np.bool_]:
    """For each scan, whether any value of its runs, in a group's one block, is above its limit."""
    found, some = np.zeros(len(limits), np.bool_), np.empty(CHUNK, np.int64)
    run, left = -1, 0
    for piece in range(len(pieces)):
        _, index, count = pieces[piece]
        if not left:
            run += 1
            left = runs[run, 2]
        left, scan = left - count, runs[run, 0]
        if not found[scan] and values[piece] and blocks.ceiling(values[piece]) > limits[scan]:
            blocks.decode(values[piece], index, some[:count])
            most = MISSING
            for i in range(count):
                most = max(most, some[i])
            found[scan] = most > limits[scan]
    return found


@kernel
def packed_bytes(pieces: Ints, values: Ints, block: int) -> int:
    total = 0
    for piece in range(len(pieces)):
        _, _, width, _, colours, _ = blocks.header(blocks.nth_block(values[piece], block))
        total += blocks.size_bytes(width, colours, pieces[piece, 2])
    return total


@kernel
def gather_packed(pieces: Ints, values: Ints, block: int, out: Bytes) -> None:
    target = int64(out.ctypes.data)
    for piece in range(len(pieces)):
        _, index, count = pieces[piece]
        target += blocks.excerpt(blocks.nth_block(values[piece], block), index, count, target)


@kernel
def most_events(bounds: Ints, last: int) -> int:
    total = 0
    for scan in range(len(bounds)):
        events = 0
        for segment in range(bounds.shape[1]):
            events += bounds[scan, segment, HIGH] - bounds[scan, segment, LOW]
        total += min(events, last)
    return total


@kernel
def select_and_gather(
    bounds: Ints, floors: Ints, asked: Ints, last: int, times: Ints, arrivals: Ints, origins: Ints,
    columns: Ints, out: Ints,
) -> Ints:  # fmt: skip
    """`columns` has, for each, the address of its chunks' addresses, and its block in them."""
    offsets = np.zeros(len(bounds) + 1, np.int64)
    for first in range(0, len(bounds), SCANS_A_STEP):
        end = min(first + SCANS_A_STEP, len(bounds))
        some = asked[:, first:end].copy()
        runs, short = select(
            bounds[first:end], floors[first:end], some, last, times, arrivals, origins
        )
        if short.any():
            return offsets[:0]
        for run in range(len(runs)):
            offsets[first + runs[run, 0] + 1] += runs[run, 2]
        for scan in range(first, end):
            offsets[scan + 1] += offsets[scan]
        pieces = pieces_of(runs)
        values = np.empty(len(pieces), np.int64)
        for row in range(len(columns)):
            known = carray(pointer(columns[row, 0]), len(times), np.int64)
            for piece in range(len(pieces)):
                values[piece] = known[pieces[piece, 0]]
            gather(pieces, values, columns[row, 1], out[row, offsets[first] :])
    return offsets
