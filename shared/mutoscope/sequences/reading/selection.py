"""The kernels that decide which events each scan gets.

*Bounds* are [scans, segments, 5]. In a segment, a scan's events lie within positions LOW to HIGH,
none of those under SURE is too late, and their times lie from OLDEST to NEWEST. Positions count on
through the segments, oldest segment first.

*Runs* are [n, 3]: a scan, a position and a number of events, by scan and then oldest first.
"""

import numpy as np
from numba import carray
from numpy.typing import NDArray

from mutoscope.sequences.layout.blocks import (
    decode,
    either,
    kernel,
    pointer,
    prefetch_values,
    value_at,
)
from mutoscope.sequences.layout.manifest import SERIAL_STEP
from mutoscope.sequences.layout.segment import CHUNK, CHUNK_BITS, MARK
from mutoscope.sequences.values import MISSING, Ints

LOW, SURE, HIGH, OLDEST, NEWEST = range(5)


@kernel
def find(ascending: Ints, low: int, high: int, value: int) -> int:
    """The first index from `low` to `high` whose entry is at least `value`."""
    while low < high:
        middle = (low + high) >> 1
        if ascending[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def find_each(ascending: Ints, lows: Ints, highs: Ints, values: Ints) -> Ints:
    """`find` for many at once. They step together, so that their cache misses overlap."""
    found, longest = lows.copy(), 0
    for i in range(len(lows)):
        longest = max(longest, highs[i] - lows[i])
    step = 1
    while 2 * step <= longest:
        step *= 2
    while step and longest:
        for i in range(len(found)):
            further = min(found[i] + step, highs[i])
            entry = ascending[np.uint64(max(further, 1) - 1)]
            found[i] = either(entry < values[i], further, found[i])
        step >>= 1
    return found


@kernel
def _locate_in(
    keys: Ints, spans: Ints, marks: Ints, base: int, asked: Ints, segment: int, bounds: Ints
) -> None:
    """Fills one segment's bounds from its directory alone. `asked` is [3, scans]."""
    users = find_each(keys, np.zeros_like(asked[0]), np.full_like(asked[0], len(keys)), asked[0])
    first_marks, end_marks = np.zeros((2, len(users)), np.int64)
    for scan, user in enumerate(users):
        if user < len(keys):
            first_marks[scan], end_marks[scan] = (
                -(-spans[user, 0] // MARK),
                -(-spans[user, 1] // MARK),
            )
    marks_before = find_each(marks, first_marks, end_marks, asked[2])
    for scan, user in enumerate(users):
        key, after, before = asked[0, scan], asked[1, scan], asked[2, scan]
        if user == len(keys) or keys[user] != key or after >= before:
            continue
        start, end, oldest, newest = spans[user, 0], spans[user, 1], spans[user, 2], spans[user, 3]
        if oldest >= before or newest < after:
            continue
        low, sure, high = start, end, end
        first_mark, mark, end_mark = first_marks[scan], marks_before[scan], end_marks[scan]
        if newest >= before:
            sure, high = max(start, (mark - 1) * MARK), min(end, mark * MARK)
        if oldest < after:
            low = max(start, (find(marks, first_mark, end_mark, after) - 1) * MARK)
        bounds[scan, segment, LOW], bounds[scan, segment, SURE] = base + low, base + sure
        bounds[scan, segment, HIGH], bounds[scan, segment, OLDEST] = base + high, oldest
        bounds[scan, segment, NEWEST] = min(newest, before - 1)


@kernel
def locate(directory: Ints, asked: Ints) -> Ints:
    """The bounds, given each segment's keys, spans, users, marks, their number and first position.

    Arrays are given by address, so that one call serves any number of segments.
    """
    bounds = np.zeros((asked.shape[1], len(directory), 5), np.int64)
    for segment in range(len(directory)):
        keys, spans, users, marks, count, base = directory[segment]
        _locate_in(
            carray(pointer(keys), users, np.int64), carray(pointer(spans), (users, 4), np.int64),
            carray(pointer(marks), count, np.int64), base, asked, segment, bounds,
        )  # fmt: skip
    return bounds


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
