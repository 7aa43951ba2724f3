"""An immutable segment: events sorted by user's key, time and arrival, and cut into chunks.

    db/       RocksDB, with an SST file for each part (a range of users' keys)
                  key   = part:u16 group:u16 chunk:u32, big-endian; the chunk counts within the part
                  value = a block for each column of the group, with CHUNK events in each
                          (for a list: three, of lengths, of offsets and of the items)
    keys      i64 for each user, ascending
    spans     start:i64 end:i64 first_time:i64 last_time:i64, for each user
    marks     i64: the time of every MARK-th event
    starts    i64 for each chunk and each group: where its value begins in its SST file
    words-*   an Arrow file of (id, text) by ascending id, for the users and for each text column

An event's *position* counts through all parts, each of which begins on a new chunk. Chunks pay no
heed to where users begin, so short sequences cost no more to store than long ones.
"""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from rocksdict import BlockBasedOptions, ChecksumType, DBCompressionType, Options

from mutoscope.protocol.tokens import Token
from mutoscope.sequences.columns import (
    ARRIVAL,
    BESIDE_TIME,
    REVIVAL,
    SERIAL_STEP,
    Places,
)
from mutoscope.sequences.events import Events
from mutoscope.sequences.segment import blocks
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

CHUNK_BITS = 10
CHUNK = 1 << CHUNK_BITS
MARK = 64
DATABASE = "db"
DIRECTORY = ("keys", "spans", "marks", "starts")
USER_WORDS = "words-user"
LIST_BLOCKS = 3


def words_name(place: tuple[int, int]) -> str:
    return f"words-{place[0]}-{place[1]}"


def rocks_options() -> Options:
    blocks = BlockBasedOptions()
    blocks.set_block_size(512)  # so that a value is a block, and a read fetches nothing else
    blocks.disable_cache()
    blocks.set_format_version(6)  # sst.py reads what these write
    blocks.set_checksum_type(ChecksumType.xxh3())
    blocks.set_index_block_restart_interval(1)
    options = Options(raw_mode=True)  # outside raw mode, rocksdict pickles
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(DBCompressionType.none())
    options.set_disable_auto_compactions(True)
    options.set_max_open_files(20)  # the least, as the database is opened only to ingest
    options.set_table_cache_num_shard_bits(0)
    options.set_max_file_opening_threads(1)
    options.set_stats_dump_period_sec(0)
    options.set_stats_persist_period_sec(0)
    return options


class SegmentMeta(Struct, kw_only=True):
    """Each part has a number of chunks, and an SST file if any. Pairs are a least and a most."""

    name: str
    events: int = 0
    values: int = 0
    arrivals: tuple[int, int] = (0, 0)
    loads: tuple[int, int] | None = None
    serials: tuple[int, int] | None = None  # of its live events
    times: tuple[int, int] | None = None  # not known in format 2
    revived: int = 0  # the last rollback that brought any of its events back
    until: int | None = None
    groups: list[int] = []
    is_padded: bool = False  # whether it left out the column that is stored beside the time
    gapless: list[str] = []  # the columns in which no value is missing
    inexact: list[str] = []  # those with a value that a float would round
    parts: list[int] = []
    files: list[str | None] = []
    checksums: dict[str, str] = {}
    size_bytes: int = 0

    def shows_any(self, token: Token) -> bool:
        return token.version < (self.until or token.version + 1) and any(
            pair and pair[0] <= limit
            for pair, limit in zip((self.loads, self.serials), token, strict=True)
        )

    def shows_all(self, token: Token) -> bool:
        pairs = zip((self.loads, self.serials), token, strict=True)
        is_within = all(not pair or pair[1] <= limit for pair, limit in pairs)
        return is_within and self.revived <= token.version and self.shows_any(token)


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


def meta_of(events: Events, places: Places, name: str = "") -> SegmentMeta:
    (arrivals,) = streams(events.columns[ARRIVAL])
    least, most = int(arrivals.min()), int(arrivals.max())
    serials, versions = np.divmod(arrivals[:1] if least == most else arrivals, SERIAL_STEP)
    return SegmentMeta(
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


def add_part(whole: SegmentMeta, part: SegmentMeta) -> None:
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
