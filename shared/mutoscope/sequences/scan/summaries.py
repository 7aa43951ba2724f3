"""Reads that cover a whole table: its dictionaries, distinct values and statistics."""

import threading
from collections import Counter
from collections.abc import Iterator
from itertools import product
from weakref import WeakKeyDictionary

import numpy as np

from mutoscope.protocol.sequences import Census, Column, Schema, Stats, shown
from mutoscope.sequences.columns import HIDDEN, ORIGIN
from mutoscope.sequences.origins import read_origin
from mutoscope.sequences.scan.scanner import scan_all, sequence_lengths
from mutoscope.sequences.scan.snapshot import Snapshot
from mutoscope.sequences.segment.format import USER_WORDS, words_name
from mutoscope.sequences.segment.reader import Readable
from mutoscope.sequences.sources.partitions import natural
from mutoscope.sequences.values import (
    LEAST_HASH,
    MISSING,
    NOTHING,
    Ints,
    among,
    digits_ids,
    distinct,
    streams,
    user_keys,
    users_of_keys,
)

USERS_A_STEP = 100_000
_indexes = WeakKeyDictionary[Readable, tuple[Ints, Ints]]()
_indexing = threading.Lock()
INLINE_LAST = 2000
QUANTILES = {"min": 0, "p25": 0.25, "median": 0.5, "p75": 0.75, "p90": 0.9, "p99": 0.99, "max": 1}


def words(snapshot: Snapshot, keys: list[str] | None, ids: Ints) -> list[str | None]:
    """From these columns' dictionaries, or the users'. None for an id that they have never held."""
    places = snapshot.segment_set.manifest.places
    names = [USER_WORDS] if keys is None else [words_name(places[k]) for k in keys if k in places]
    found = np.full(len(ids), None, object)
    for segment, name in product(snapshot.segment_set.segments, names):
        for batch in segment.words(name):
            known = batch["id"].to_numpy()
            slots = known.searchsorted(ids)
            hits = known.take(slots, mode="clip") == ids
            found[hits] = batch["text"].take(slots[hits]).to_numpy(zero_copy_only=False)
    if keys is None:
        found[among(user_keys(ids), snapshot.hidden)] = None
    return found.tolist()


def pages_of(snapshot: Snapshot, column: Column) -> Iterator[Ints]:
    """Each page's distinct values."""
    for page in range(pages := snapshot.segment_set.pages):
        yield distinct(streams(scan_all(snapshot, snapshot.keys(page, pages)).read(column))[-1])


def values_of(snapshot: Snapshot, column: Column) -> Ints:
    found = [NOTHING]
    for values in pages_of(snapshot, column):
        found.append(values)
        if sum(map(len, found)) > 2 * len(found[0]):  # merging at each doubling stays n log n
            found = [distinct(np.concatenate(found))]
    ids = distinct(np.concatenate(found))
    return ids[ids != MISSING]


def origins(snapshot: Snapshot) -> Ints:
    """The numbers of the files that it has events of. The dictionaries tell, if it sees all."""
    if (place := snapshot.segment_set.manifest.places.get(ORIGIN)) is None:
        return NOTHING
    if snapshot.limits is not None:
        return values_of(snapshot, HIDDEN[ORIGIN])
    batches = (
        batch for each in snapshot.segment_set.segments for batch in each.words(words_name(place))
    )
    return distinct(np.concatenate([NOTHING, *(batch["id"].to_numpy() for batch in batches)]))


def census(snapshot: Snapshot, version: int) -> Census:
    tally: Counter[int] = Counter()
    manifest, pages = snapshot.segment_set.manifest, snapshot.segment_set.pages
    for page in range(pages):
        lengths, users = np.unique(
            sequence_lengths(snapshot, snapshot.keys(page, pages)), return_counts=True
        )
        tally.update(dict(zip(lengths.tolist(), users.tolist(), strict=True)))
    del tally[0]
    meta = [segment.meta for segment in snapshot.segment_set.segments]
    files = map(read_origin, filter(None, words(snapshot, [ORIGIN], origins(snapshot))))
    loads = manifest.named_loads(version)
    return Census(
        lengths=tally,
        partitions=[name for name, n in loads.items() if not manifest.versions[n - 1].origins],
        segments=sum(bool(each.files) for each in meta),
        stored_events=sum(each.events for each in meta),
        stored_bytes=sum(each.size_bytes for each in meta),
        retention=manifest.retention,
        folders=sorted({file.partition for file in files} - {""}),
    )


def with_digits(snapshot: Snapshot, ids: Ints, names: list[str | None]) -> list[str | None]:
    """Fills the gaps in `names`, which are those of the users with these ids.

    An item such as 1234567890 is that integer in a table keyed by item, and a hash in another
    table's text column. A hash cannot be undone, so a segment's integers are hashed on demand.
    """
    is_open = np.array([name is None for name in names], bool) & (np.abs(ids) >= LEAST_HASH)
    for segment in snapshot.segment_set.segments:
        is_open &= ~among(user_keys(ids), segment.keys)
    found, wanted = np.array(names, object), np.flatnonzero(is_open)
    for segment in snapshot.segment_set.segments if len(wanted) else ():
        hashes, users = _index(segment)
        hits = wanted[among(ids[wanted], hashes)]
        integers = users[hashes.searchsorted(ids[hits])]
        is_shown = ~among(user_keys(integers), snapshot.hidden)
        found[hits[is_shown]] = integers[is_shown].astype(str).tolist()
    return found.tolist()


def _index(segment: Readable) -> tuple[Ints, Ints]:
    """The ascending hashes of its integer users' digits, and those users."""
    with _indexing:
        if segment not in _indexes:
            named = [NOTHING, *(batch["id"].to_numpy() for batch in segment.words(USER_WORDS))]
            users = users_of_keys(segment.keys)
            users = users[~among(users, np.sort(np.concatenate(named)))]
            steps = np.array_split(users, len(users) // USERS_A_STEP + 1)
            hashes = np.concatenate([digits_ids(some) for some in steps])
            order = hashes.argsort()
            _indexes[segment] = hashes[order], users[order]
        return _indexes[segment]


def stats_of(shards: list[Census], schema: Schema) -> Stats:
    tally = sum((Counter(each.lengths) for each in shards), Counter[int]())
    ascending = sorted(tally) or [0]
    ranks = np.cumsum([tally[length] for length in ascending])
    stored_bytes = sum(each.stored_bytes for each in shards)
    event_bytes = stored_bytes / max(sum(each.stored_events for each in shards), 1)
    events = sum(length * users for length, users in tally.items())
    inline = events + sum(_copies(length) * users for length, users in tally.items())
    folders = {name for each in shards for name in each.folders}
    return Stats(
        table=schema.table,
        version=schema.version,
        users=tally.total(),
        events=events,
        columns=shown(schema.columns),
        lengths={k: ascending[ranks.searchsorted(q * ranks[-1])] for k, q in QUANTILES.items()},
        partitions=list(dict.fromkeys(shards[0].partitions + sorted(folders, key=natural))),
        segments=sum(each.segments for each in shards),
        stored_bytes=stored_bytes,
        inline_bytes=round(inline * event_bytes),
        saved_bytes=max(round(inline * event_bytes) - stored_bytes, 0),
        oldest_version=schema.oldest,
        retention=shards[0].retention,
    )


def _copies(length: int) -> int:
    rising = min(length, INLINE_LAST)
    return rising * (rising - 1) // 2 + (length - rising) * INLINE_LAST
