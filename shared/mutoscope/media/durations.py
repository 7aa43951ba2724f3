"""Times the frames of an animated picture, which gives each a whole number of ticks."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import TypeVar

T = TypeVar("T")

SHORTEST_S = Fraction(1, 50)  # browsers show a frame of 10 ms or less for 100 ms


def with_durations(
    frames: Iterable[T], rate: Fraction, ticks_per_s: int
) -> Iterator[tuple[T, int]]:
    """Frames with their lengths in ticks, which add up to the clip's.

    Frames that come too fast share a slot, in which the last is shown. The clip's first frame is
    always shown.
    """
    shortest = int(SHORTEST_S * ticks_per_s)
    slot = shortest if rate * SHORTEST_S > 1 else 1
    each = ticks_per_s / rate
    remaining = iter(frames)
    shown, start, count = next(remaining), 0, 1
    for frame in remaining:
        due = math.floor(count * each / slot) * slot
        if due > start:
            yield shown, due - start
        if due > 0:
            shown, start = frame, due
        count += 1
    yield shown, max(round(count * each) - start, shortest)
