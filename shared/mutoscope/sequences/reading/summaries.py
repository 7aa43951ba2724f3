"""Reads that cover a whole table, a page of users at a time."""

from collections import Counter
from collections.abc import Iterator
from itertools import product

import numpy as np

from mutoscope.protocol.sequences import Census, Column
from mutoscope.sequences.layout.columns import HIDDEN, ORIGIN
from mutoscope.sequences.layout.origins import read_origin
from mutoscope.sequences.layout.segment import USER_WORDS, words_name
from mutoscope.sequences.reading.scanning import sequence_lengths, whole
from mutoscope.sequences.reading.view import Sight
from mutoscope.sequences.values import (
    MISSING,
    NOTHING,
    Ints,
    among,
    distinct,
    streams,
    user_keys,
)


def words(sight: Sight, keys: list[str] | None, ids: Ints) -> list[str | None]:
    """From these columns' dictionaries, or the users'. None for an id that they have never held."""
    places = sight.view.manifest.places
    names = [USER_WORDS] if keys is None else [words_name(places[k]) for k in keys if k in places]
    found = np.full(len(ids), None, object)
    for segment, name in product(sight.view.segments, names):
        for batch in segment.words(name):
            known = batch["id"].to_numpy()
            slots = known.searchsorted(ids)
            hits = known.take(slots, mode="clip") == ids
            found[hits] = batch["text"].take(slots[hits]).to_numpy(zero_copy_only=False)
    if keys is None:
        found[among(user_keys(ids), sight.hidden)] = None
    return found.tolist()


def pages_of(sight: Sight, column: Column) -> Iterator[Ints]:
    """Each page's distinct values."""
    for page in range(pages := sight.view.pages):
        yield distinct(streams(whole(sight, sight.keys(page, pages)).read(column))[-1])


def values_of(sight: Sight, column: Column) -> Ints:
    found = [NOTHING]
    for values in pages_of(sight, column):
        found.append(values)
        if sum(map(len, found)) > 2 * len(found[0]):  # merging at each doubling stays n log n
            found = [distinct(np.concatenate(found))]
    ids = distinct(np.concatenate(found))
    return ids[ids != MISSING]


def origins(sight: Sight) -> Ints:
    """The numbers of the files that it has events of. The dictionaries tell, if it sees all."""
    if (place := sight.view.manifest.places.get(ORIGIN)) is None:
        return NOTHING
    if sight.limits is not None:
        return values_of(sight, HIDDEN[ORIGIN])
    batches = (batch for each in sight.view.segments for batch in each.words(words_name(place)))
    return distinct(np.concatenate([NOTHING, *(batch["id"].to_numpy() for batch in batches)]))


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
    files = map(read_origin, filter(None, words(sight, [ORIGIN], origins(sight))))
    loads = manifest.named_loads(version)
    return Census(
        lengths=tally,
        partitions=[name for name, n in loads.items() if not manifest.versions[n - 1].origins],
        segments=sum(bool(each.files) for each in facts),
        stored_events=sum(each.events for each in facts),
        stored_bytes=sum(each.size_bytes for each in facts),
        retention=manifest.retention,
        folders=sorted({file.partition for file in files} - {""}),
    )
