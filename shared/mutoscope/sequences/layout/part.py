"""Sorted events as a part of a segment: RocksDB's values, and the directory that leads to them."""

from collections.abc import Iterator

import numpy as np

from mutoscope.sequences.layout import blocks
from mutoscope.sequences.layout.columns import ARRIVAL, BESIDE_TIME, REVIVAL, Places
from mutoscope.sequences.layout.events import Events
from mutoscope.sequences.layout.manifest import SERIAL_STEP, SegmentFacts
from mutoscope.sequences.layout.segment import CHUNK, MARK
from mutoscope.sequences.values import (
    MISSING,
    NOTHING,
    Ints,
    Lists,
    Values,
    offsets_of,
    ranges,
    streams,
)


def chunk_values(events: Events, places: Places) -> Iterator[tuple[int, int, bytes]]:
    """Each group, chunk and value, in the order of their keys."""
    count = len(events.keys)
    bounds = np.append(np.arange(0, count, CHUNK), count)
    groups: dict[int, list[tuple[blocks.Bytes, Ints]]] = {}
    columns = events.columns | {key: np.full(count, MISSING) for key in _padding(events, places)}
    for name in sorted(columns, key=places.__getitem__):
        groups.setdefault(places[name][0], []).extend(_encode(columns[name], bounds))
    for group, encoded in groups.items():
        views = [(packed.data, ends.tolist()) for packed, ends in encoded]
        for chunk in range(len(bounds) - 1):
            yield group, chunk, b"".join([data[at[chunk] : at[chunk + 1]] for data, at in views])


def directory_of(events: Events) -> tuple[Ints, Ints, Ints]:
    """Keys, spans and marks."""
    count, times = len(events.keys), events.times
    starts = np.append(0, np.flatnonzero(events.keys[1:] != events.keys[:-1]) + 1)
    ends = np.append(starts[1:], count)
    spans = np.stack([starts, ends, times[starts], times[ends - 1]], axis=1)
    marks = np.resize(times[::MARK], -(-count // CHUNK) * CHUNK // MARK)
    return events.keys[starts], spans, marks


def facts_of(events: Events, places: Places, name: str = "") -> SegmentFacts:
    (arrivals,) = streams(events.columns[ARRIVAL])
    least, most = int(arrivals.min()), int(arrivals.max())
    serials, versions = np.divmod(arrivals[:1] if least == most else arrivals, SERIAL_STEP)
    return SegmentFacts(
        name=name,
        events=len(arrivals),
        values=events.values,
        arrivals=(least, most),
        loads=_extent(versions[versions > 0]),
        serials=_extent(serials[versions == 0]),
        times=_extent(events.times),
        revived=int(streams(events.columns.get(REVIVAL, NOTHING))[0].max(initial=0)),
        groups=sorted({places[name][0] for name in events.columns}),
        is_padded=bool(_padding(events, places)),
        gapless=[
            name
            for name, values in events.columns.items()
            if all(each.min(initial=0) != MISSING for each in streams(values))
        ],
        inexact=[
            name for name, values in events.columns.items() if _is_inexact(streams(values)[-1])
        ],
        parts=[-(-len(arrivals) // CHUNK)],
    )


def add_part(whole: SegmentFacts, part: SegmentFacts) -> None:
    def both(ours: tuple[int, int] | None, theirs: tuple[int, int] | None) -> Ints:
        return np.array([*(ours or ()), *(theirs or ())], np.int64)

    if whole.events:
        whole.arrivals = _extent(both(whole.arrivals, part.arrivals)) or part.arrivals
        whole.gapless = [name for name in whole.gapless if name in part.gapless]
    else:
        whole.arrivals, whole.gapless, whole.groups = part.arrivals, part.gapless, part.groups
    whole.inexact = sorted({*whole.inexact, *part.inexact})
    whole.loads = _extent(both(whole.loads, part.loads))
    whole.serials = _extent(both(whole.serials, part.serials))
    whole.times = _extent(both(whole.times, part.times))
    whole.revived, whole.is_padded = max(whole.revived, part.revived), part.is_padded
    whole.events += part.events
    whole.values += part.values
    whole.parts += part.parts


def _padding(events: Events, places: Places) -> list[str]:
    """The time's group keeps its shape, though the column that shares it be dropped."""
    return [key for key, at in places.items() if at == BESIDE_TIME and key not in events.columns]


def _is_inexact(values: Ints) -> bool:
    # The absolute value of MISSING is itself.
    return bool(values.max(initial=0) > 2**53 or np.abs(values).max(initial=0) > 2**53)


def _extent(values: Ints) -> tuple[int, int] | None:
    return (int(values.min()), int(values.max())) if len(values) else None


def _encode(values: Values, bounds: Ints) -> list[tuple[blocks.Bytes, Ints]]:
    if not isinstance(values, Lists):
        return [blocks.encode(values, bounds)]
    offsets, counts = values.offsets, np.diff(bounds) + 1
    within = offsets[ranges(bounds[:-1], counts)] - np.repeat(offsets[bounds[:-1]], counts)
    return [
        blocks.encode(values.lengths, bounds),
        blocks.encode(within, offsets_of(counts)),
        blocks.encode(values.values, offsets[bounds]),
    ]
