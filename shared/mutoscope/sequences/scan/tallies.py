"""How many events brought each value of a column, and when. A vocabulary's order follows from that.

    tally  = hash:i64 moment:i64 count:i64
    moment = serial * SERIAL_STEP + version

A live event's moment is its arrival. A load's has the serial at which it was committed, so no event
ever becomes visible before one with an earlier moment. A value's hash is the id of its spelling as
text, which a change of type leaves alone.

Each event is tallied once, whether or not it has been replaced or forgotten since. So tallies only
grow, and are the same whenever a replica compacts. Those of events that have left the segments are
kept in Parquet files, two for each name that a column has had:

    TABLE/tallies-ID/counts-NAME  tallies, of each value's first MAX_MIN_COUNT events
    TABLE/tallies-ID/order-NAME   hash:i64, of the baseline's values in ascending order

NAME is the XXH3-64 of the folded name, in hex. The user column goes by the empty name.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from mutoscope.protocol.sequences import Column
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.columns import SERIAL_STEP, folded_name, hashes_of, keyed
from mutoscope.sequences.files import damaged
from mutoscope.sequences.manifest import Manifest
from mutoscope.sequences.scan import summaries
from mutoscope.sequences.scan.scanner import ARRIVALS, REVIVALS, scan_all, sequence_lengths
from mutoscope.sequences.scan.snapshot import SegmentSet, Snapshot, TableState
from mutoscope.sequences.segment.reader import Readable
from mutoscope.sequences.sources.sql import connect_duckdb, literal
from mutoscope.sequences.tombstones import read_tombstones, unnumbered_keys
from mutoscope.sequences.values import (
    LATEST,
    MISSING,
    NOTHING,
    Ints,
    Lists,
    among,
    digits_ids,
    streams,
    users_of_keys,
)

USERS = ""
TALLY = ("hash", "moment", "count")
NO_TALLIES = np.empty((len(TALLY), 0), np.int64)
BASELINE = 0  # the moment of the events in the baseline
DROPPED = -1  # that of events which were dropped before it, and which count with the next version
SPELLINGS = pa.schema(
    {"hash": pa.int64(), "integer": pa.int64(), "real": pa.float64(), "text": pa.large_string()}
)


def file_name(kind: str, name: str) -> str:
    return f"{kind}-{xxh3_64_hexdigest(name.encode())}"


def earliest(pages: Iterable[Ints], most: int) -> Ints:
    """The tallies of each value's first `most` events, by hash and moment, as [3, tallies]."""
    found = [NO_TALLIES]
    for page in pages:
        found.append(page)
        if sum(each.size for each in found) > 2 * found[0].size:  # so merging stays n log n
            found = [_earliest(np.concatenate(found, 1), most)]
    return _earliest(np.concatenate(found, 1), most) if len(found) > 1 else found[0]


def _earliest(tallies: Ints, most: int) -> Ints:
    tallies = tallies.take(np.lexsort(tallies[1::-1]), 1)
    return tallies.compress(counted_before(tallies) < most, 1)


def counted_before(tallies: Ints) -> Ints:
    """For tallies by hash and moment: how many events of its value came before each."""
    hashes, _, counts = tallies
    before = counts.cumsum() - counts
    return before - before[hashes.searchsorted(hashes)]


def horizon(state: TableState, token: Token) -> int:
    """The last moment that a token counts. It stops at a version that waits in the log."""
    serial = min(token.serial, state.pending - 1)
    return max(serial * SERIAL_STEP + token.version, int(_commits(state.manifest)[token.version]))


def tallies_of(state: TableState, name: str, until: int, most: int) -> Ints:
    """Of the events up to a moment: those in any version's segments, and those that have left."""
    manifest, baseline = state.manifest, state.baseline
    unnumbered = unnumbered_keys(read_tombstones(state.folder))
    next_version = np.append(_commits(manifest), LATEST)[baseline.version + 1]

    def pages() -> Iterator[Ints]:
        for segment in state.everything().segment_set.segments:
            keys = segment.keys[~among(segment.keys, unnumbered)]
            yield from tally(manifest, baseline, segment, keys, name, manifest.stored)
        for batch in _stored(state, "counts", name):
            yield np.stack([batch[column].to_numpy() for column in TALLY])

    def in_time(page: Ints) -> Ints:
        page[1, page[1] == DROPPED] = next_version
        return page[:, page[1] <= until]

    return earliest(map(in_time, pages()), most)


def tally(
    manifest: Manifest,
    baseline: Token,
    segment: Readable,
    keys: Ints,
    name: str,
    columns: Sequence[Column],
) -> Iterator[Ints]:
    """Of these users' events in a segment, as far as these stored columns hold their values."""
    snapshot = Snapshot(SegmentSet(manifest, [segment]))
    commits, eras = _commits(manifest), _eras(manifest, name)
    wanted = [c for c in columns if c.kind != "empty" and c.name in eras]
    if name != USERS and not wanted:
        return
    for some in filter(len, np.array_split(keys, snapshot.segment_set.pages)):
        scanner = scan_all(snapshot, some)
        (arrivals,) = streams(scanner.read(ARRIVALS))
        # A rollback's copies are tallied where their originals are.
        is_copy = np.zeros(len(arrivals), bool)
        if segment.meta.revived > baseline.version:
            is_copy = streams(scanner.read(REVIVALS))[0] > baseline.version
        encoded = pa.array(arrivals).dictionary_encode()
        slots, arrivals = encoded.indices.to_numpy(), encoded.dictionary.to_numpy()
        serials, versions = np.divmod(arrivals, SERIAL_STEP)
        moments = np.where(versions > 0, commits[versions], arrivals)
        is_old = np.where(versions > 0, versions <= baseline.version, serials <= baseline.serial)
        is_dropped = (segment.meta.until or LATEST) <= baseline.version
        moments[is_old] = DROPPED if is_dropped else BASELINE
        if name == USERS:
            hashes = np.repeat(_user_hashes(snapshot, some), np.diff(scanner.offsets))
            yield _counted(np.where(is_copy, MISSING, hashes), slots, moments, "text")
        # Of the stored columns of one name, an event counts in the one that it was written to.
        versions = np.maximum(commits.searchsorted(moments, "right") - 1, baseline.version)
        for column in wanted:
            is_ours = np.array([era == column.name for era in eras])[versions]
            values, own, is_counted = scanner.read(column), slots, is_ours[slots] & ~is_copy
            if isinstance(values, Lists):
                lengths, values = values.lengths.clip(min=0), values.values
                own, is_counted = own.repeat(lengths), is_counted.repeat(lengths)
            yield _counted(np.where(is_counted, values, MISSING), own, moments, column.kind)


def _counted(values: Ints, slots: Ints, moments: Ints, kind: str) -> Ints:
    """`slots` says which of the `moments` each value has."""
    pairs = pa.table({"value": values, "slot": slots}).filter(values != MISSING)
    groups = pairs.group_by(["value", "slot"], use_threads=False).aggregate([([], "count_all")])
    encoded = groups["value"].combine_chunks().dictionary_encode()
    hashes = hashes_of(encoded.dictionary.to_numpy(), kind)[encoded.indices.to_numpy()]
    return np.stack([hashes, moments[groups["slot"].to_numpy()], groups["count_all"].to_numpy()])


def _commits(manifest: Manifest) -> Ints:
    """Each version's moment, by its number."""
    serials = np.array([0, *(version.committed for version in manifest.versions)])
    return np.maximum.accumulate(serials) * SERIAL_STEP + np.arange(len(serials))


def _eras(manifest: Manifest, name: str) -> list[str | None]:
    """The key that this name has in each version, by its number."""
    eras: list[str | None] = [None]
    for version in manifest.versions:
        keys = (column.name for column in keyed(version.columns or [], version.keys))
        own = next((key for key in keys if folded_name(key) == name), None)
        eras.append(own if version.columns else eras[-1])
    return eras


def _user_hashes(snapshot: Snapshot, keys: Ints) -> Ints:
    """A user's id is the hash of their name, unless that is an integer."""
    ids = users_of_keys(keys)
    is_integer = np.array([name is None for name in summaries.words(snapshot, None, ids)], bool)
    ids[is_integer] = digits_ids(ids[is_integer])
    return ids


def baseline_order(state: TableState, name: str) -> Ints:
    """The hashes of the baseline's values, by ascending value. Empty if this shard cannot tell."""
    manifest = state.manifest
    if manifest.tallies and manifest.tallies.has_order:
        hashes = (batch["hash"].to_numpy() for batch in _stored(state, "order", name))
        return np.concatenate([NOTHING, *hashes])
    if not state.baseline.version or manifest.shard[1] > 1:
        return NOTHING
    with tempfile.TemporaryDirectory(prefix="mutoscope-") as scratch:
        unnumbered = unnumbered_keys(read_tombstones(state.folder))
        write_order([state], unnumbered, name, path := Path(scratch, "order"))
        return np.array(pq.read_table(path)["hash"])


def write_order(shards: list[TableState], unnumbered: Ints, name: str, path: Path) -> None:
    """Sorts the baseline's values, which every one of the `shards` must still have."""
    with pq.ParquetWriter(unsorted := path.with_name(f"{path.name}.unsorted"), SPELLINGS) as file:
        for state in shards:
            snapshot = state.snapshot(state.baseline)._replace(hidden=unnumbered)
            for page in _spellings(snapshot, state.baseline.version, name):
                blank = {field.name: pa.nulls(len(page["hash"])) for field in SPELLINGS}
                file.write_table(pa.table(blank | page).cast(SPELLINGS))
    source = f"read_parquet({literal(unsorted)})"
    with connect_duckdb(path.parent) as duck:
        # Users are in the order of their names, unless every one is an integer.
        is_numeric = f"(SELECT count(*) = count(integer) FROM {source})"
        order = f"CASE WHEN {is_numeric} THEN integer END, real, text"
        query = f"SELECT hash FROM (SELECT DISTINCT * FROM {source}) ORDER BY {order}"
        duck.sql(query).write_parquet(str(path.absolute()))
    unsorted.unlink()


def _spellings(snapshot: Snapshot, version: int, name: str) -> Iterator[dict[str, Any]]:
    manifest, pages = snapshot.segment_set.manifest, snapshot.segment_set.pages
    for page in range(pages) if name == USERS else ():
        keys = snapshot.keys(page, pages)
        ids = users_of_keys(keys := keys[sequence_lengths(snapshot, keys) > 0])
        names = summaries.words(snapshot, None, ids)
        yield {
            "hash": _user_hashes(snapshot, keys),
            "integer": pa.array(ids, mask=np.array([each is not None for each in names], bool)),
            "text": [each or str(id) for each, id in zip(names, ids.tolist(), strict=True)],
        }
    key = _eras(manifest, name)[version]
    for column in (c for c in manifest.stored if c.name == key and c.kind != "empty"):
        for ids in summaries.pages_of(snapshot, column):
            hashes = {"hash": hashes_of(ids := ids[ids != MISSING], column.kind)}
            if column.kind == "text":
                yield hashes | {"text": summaries.words(snapshot, [column.name], ids)}
            else:
                yield hashes | (
                    {"real": ids.view(float)} if column.kind == "float" else {"integer": ids}
                )


def _stored(state: TableState, kind: str, name: str) -> Iterator[pa.RecordBatch]:
    meta, file = state.manifest.tallies, file_name(kind, name)
    if meta and file in meta.checksums:
        try:
            content = pa.memory_map(str(path := state.folder / meta.name / file)).read_buffer()
        except FileNotFoundError as error:
            raise damaged(path, "it is missing") from error
        if xxh3_64_hexdigest(content) != meta.checksums[file]:
            raise damaged(path)
        yield from pq.ParquetFile(content).iter_batches(1_000_000)
