"""Reads that cover a whole table, a page of users at a time."""

from collections import Counter

import numpy as np

from mutoscope.protocol.sequences import Census, Column
from mutoscope.sequences.layout.ids import (
    MISSING,
    NOTHING,
    Ints,
    among,
    distinct,
    streams,
    user_keys,
)
from mutoscope.sequences.layout.segment import USER_WORDS, words_name
from mutoscope.sequences.reading.scanning import sequence_lengths, whole
from mutoscope.sequences.reading.view import Sight


def words(sight: Sight, column: str | None, ids: Ints) -> list[str | None]:
    """None for an id that the column has never held."""
    place = sight.view.manifest.places.get(column) if column else None
    found = np.full(len(ids), None, object)
    for segment in sight.view.segments:
        for batch in segment.words(words_name(place) if place else USER_WORDS):
            known = batch["id"].to_numpy()
            slots = known.searchsorted(ids)
            hits = known.take(slots, mode="clip") == ids
            found[hits] = batch["text"].take(slots[hits]).to_numpy(zero_copy_only=False)
    if not place:
        found[among(user_keys(ids), sight.hidden)] = None
    return found.tolist()


def values_of(sight: Sight, column: Column) -> Ints:
    found, pages = [NOTHING], sight.view.pages
    for page in range(pages):
        found.append(distinct(streams(whole(sight, sight.keys(page, pages)).read(column))[-1]))
        if sum(map(len, found)) > 2 * len(found[0]):  # merging at each doubling stays n log n
            found = [distinct(np.concatenate(found))]
    ids = distinct(np.concatenate(found))
    return ids[ids != MISSING]


def census(sight: Sight, version: int) -> Census:
    tally: Counter[int] = Counter()
    manifest, pages = sight.view.manifest, sight.view.pages
    for page in range(pages):
        lengths, users = np.unique(
            sequence_lengths(sight, sight.keys(page, pages)), return_counts=True
        )
        tally.update(dict(zip(lengths.tolist(), users.tolist(), strict=True)))
    del tally[0]
    facts = [segment.facts for segment in sight.view.segments]
    return Census(
        lengths=tally,
        partitions=[
            each.partition
            for each in manifest.versions[:version]
            if each.partition is not None and version < (each.replaced_in or version + 1)
        ],
        segments=sum(bool(each.files) for each in facts),
        stored_events=sum(each.events for each in facts),
        stored_bytes=sum(each.size_bytes for each in facts),
        retention=manifest.retention,
    )
