"""A table's figures, from the census of each of its shards."""

from collections import Counter

import numpy as np

from mutoscope.protocol.sequences import Census, Schema, Stats
from mutoscope.sequences.sources.partitions import natural

INLINE_LAST = 2000
QUANTILES = {"min": 0, "p25": 0.25, "median": 0.5, "p75": 0.75, "p90": 0.9, "p99": 0.99, "max": 1}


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
        columns={column.name: column.type for column in schema.columns},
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
