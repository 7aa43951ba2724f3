"""Reads that cover a whole table, a page of users at a time."""

from collections import Counter

import numpy as np

from mutoscope.protocol.sequences import Column, Schema, Stats
from mutoscope.sequences.layout.ids import MISSING, Ints, Lists
from mutoscope.sequences.layout.segment import USER_WORDS, words_name
from mutoscope.sequences.reading.chunks import distinct
from mutoscope.sequences.reading.view import NOTHING, View

INLINE_LAST = 2000
QUANTILES = {"min": 0, "p25": 0.25, "median": 0.5, "p75": 0.75, "p90": 0.9, "p99": 0.99, "max": 1}


def words(view: View, column: str | None, ids: Ints) -> list[str | None]:
    """None for an id that the column has never held."""
    place = view.manifest.places.get(column) if column else None
    found = np.full(len(ids), None, object)
    for segment in view.segments:
        for batch in segment.words(words_name(place) if place else USER_WORDS):
            known = batch["id"].to_numpy()
            slots = known.searchsorted(ids)
            hits = known.take(slots, mode="clip") == ids
            found[hits] = batch["text"].take(slots[hits]).to_numpy(zero_copy_only=False)
    return found.tolist()


def values_of(view: View, column: Column) -> Ints:
    found = [NOTHING]
    for page in range(view.pages):
        values = view.whole(view.keys(page, view.pages)).read(column)
        found.append(distinct(values.values if isinstance(values, Lists) else values))
        if sum(map(len, found)) > 2 * len(found[0]):  # merging at each doubling stays n log n
            found = [distinct(np.concatenate(found))]
    ids = distinct(np.concatenate(found))
    return ids[ids != MISSING]


def stats(view: View, schema: Schema) -> Stats:
    tally: Counter[int] = Counter()
    for page in range(view.pages):
        lengths, users = np.unique(view.lengths(view.keys(page, view.pages)), return_counts=True)
        tally.update(dict(zip(lengths.tolist(), users.tolist(), strict=True)))
    del tally[0]
    ascending = sorted(tally) or [0]
    ranks = np.cumsum([tally[length] for length in ascending])

    def copies(length: int) -> int:
        rising = min(length, INLINE_LAST)
        return rising * (rising - 1) // 2 + (length - rising) * INLINE_LAST

    manifest = view.manifest
    stored_bytes = sum(segment.facts.size_bytes for segment in view.segments)
    event_bytes = stored_bytes / max(sum(segment.facts.events for segment in view.segments), 1)
    events = sum(length * users for length, users in tally.items())
    inline = events + sum(copies(length) * users for length, users in tally.items())
    return Stats(
        table=schema.table,
        version=schema.version,
        users=tally.total(),
        events=events,
        columns={column.name: column.type for column in schema.columns},
        lengths={k: ascending[ranks.searchsorted(q * ranks[-1])] for k, q in QUANTILES.items()},
        partitions=[
            load.partition
            for number, load in enumerate(manifest.loads, 1)
            if load.partition is not None and manifest.is_visible(number, schema.version)
        ],
        segments=len(view.segments),
        stored_bytes=stored_bytes,
        inline_bytes=round(inline * event_bytes),
        saved_bytes=max(round(inline * event_bytes) - stored_bytes, 0),
    )
