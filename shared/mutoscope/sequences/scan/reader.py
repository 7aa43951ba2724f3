"""Answers every read from a store's folder. The embedded store and the service both use this."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mutoscope.errors import Behind, Expired, MutoscopeError, naming_shortages
from mutoscope.protocol import sequences as asks
from mutoscope.protocol import tokens
from mutoscope.protocol.sequences import Column
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.columns import ORIGIN, TIME_GROUP, folded_name
from mutoscope.sequences.events import chained
from mutoscope.sequences.history import FORGOTTEN, SEEN, Arrays, wrap
from mutoscope.sequences.manifest import (
    Groups,
    Manifest,
    NoTable,
    VersionColumns,
    check_shard,
    table_folder,
    table_names,
)
from mutoscope.sequences.scan import kernels, summaries, tallies
from mutoscope.sequences.scan.kernels import most_events, select_and_gather
from mutoscope.sequences.scan.scanner import EVERYTHING, Scanner, sequence_lengths
from mutoscope.sequences.scan.snapshot import Snapshot, TableCache, TableState
from mutoscope.sequences.scan.summaries import with_digits
from mutoscope.sequences.segment.blocks import Bytes
from mutoscope.sequences.tombstones import listed
from mutoscope.sequences.values import (
    Ints,
    Lists,
    Values,
    among,
    ints_of,
    offsets_of,
    ranges,
    reusable,
    take,
    user_keys,
    users_of_keys,
)

OWN_VALUES = 10_000  # so few are quicker to get from numpy than from the pool


class FolderReader:
    """With `max_values`, it answers for the network: packed, and no more than that many values."""

    def __init__(
        self, path: Path, max_values: int | None = None, shard: tuple[int, int] = (0, 1)
    ) -> None:
        self.path = path
        self._max_values, self._shard = max_values, shard
        self._caches: dict[str, TableCache] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker opens its own handles.
        return FolderReader, (self.path, self._max_values, self._shard)

    def close(self) -> None:
        self._caches.clear()

    def tidy(self) -> None:
        for cache in list(self._caches.values()):
            cache.tidy()

    def state(self, table: str, hurried: bool = False) -> TableState:
        """That of a dropped table too, which a store must keep as it keeps a table."""
        cache = self._caches.get(table) or TableCache(table_folder(self.path, table))
        if (state := cache.state(hurried)) is None:
            raise NoTable(self.path, table)
        check_shard(state.manifest, self._shard)
        self._caches.setdefault(table, cache)
        return state

    def answer(self, request: asks.Read) -> Arrays:
        try:
            return self._answer_from_latest(request)
        except Exception:
            with naming_shortages():  # only now, as entering it would cost a serving read dearly
                raise

    def _answer_from_latest(self, request: asks.Read) -> Arrays:
        if isinstance(request, asks.Tables):
            return wrap(listed(table_names(self.path)))
        state = self.state(request.table, isinstance(request, asks.Scan) and request.serial is None)
        while True:
            try:
                return self._answer(state, request)
            except MutoscopeError:
                # A compaction may just have removed a segment.
                if state.manifest is (state := self.state(request.table)).manifest:
                    raise

    def read_ahead(self, scan: asks.Scan) -> int:
        """Has the disk begin on a scan that will come soon, and returns the bytes that it needs."""
        try:
            state = self.state(scan.table)
            snapshot = self._snapshot(state, scan, _token_of(state, scan))
            found, *_ = state.columns(scan.version).to_read([*scan.columns, *scan.where], None)
            return _scanner(snapshot, scan, _asked(scan), slice(None)).read_ahead(
                _last(scan), found
            )
        except MutoscopeError:
            return 0  # the scan will say what is wrong, in its turn

    def _snapshot(self, state: TableState, request: asks.Pinned, token: Token) -> Snapshot:
        if isinstance(request, asks.Scan) and request.tokens is not None:
            return _snapshot_of_each(state, request.tokens)
        if request.serial is None:
            return state.snapshot(token)
        return self._caches[request.table].pinned(state, token)

    def _answer(self, state: TableState, request: asks.Describe | asks.Pinned) -> Arrays:
        if state.manifest.dropped:
            raise NoTable(self.path, request.table)
        if isinstance(request, asks.Describe):
            return wrap(_describe(state, request.version))
        token = _token_of(state, request)
        columns = state.columns(request.version)
        if isinstance(request, asks.Words):
            return wrap(_words(state, request))
        if isinstance(request, asks.Tally):
            return _tally(state, request, token)
        snapshot = self._snapshot(state, request, token)
        match request:
            case asks.Scan():
                return self._scan(snapshot, columns, request, token.serial)
            case asks.Distinct(column=name) if name == ORIGIN:
                return {"values": summaries.origins(snapshot)}
            case asks.Distinct():
                return {"values": summaries.values_of(snapshot, columns.find(request.column))}
            case asks.Users():
                keys = snapshot.keys(request.page % request.pages, request.pages)
                return {"users": users_of_keys(keys[sequence_lengths(snapshot, keys) > 0])}
        return wrap([summaries.census(snapshot, request.version)])

    def _scan(
        self, snapshot: Snapshot, columns: VersionColumns, scan: asks.Scan, serial: int
    ) -> Arrays:
        sizes = {len(scan.after), len(scan.before), len(scan.position or scan.users)}
        if scan.tokens is not None:
            sizes.add(len(scan.tokens) // 2)
        if sizes != {len(scan.users)} or len(scan.users) % 8:
            raise MutoscopeError("A scan needs as many times, positions and tokens as users.")
        if self._max_values:
            scan.check_size()
        asked = _asked(scan)
        groups = columns.to_read(
            [*scan.columns, *scan.where], snapshot.limits if scan.tokens else None
        )
        found, *others = groups
        wanted = found[: len(scan.columns)]
        gaps = [
            bool(others) or column.name not in snapshot.segment_set.gapless for column in wanted
        ]
        arrays: Arrays = {SEEN: np.array([serial, *gaps])}
        if len(snapshot.hidden) and (is_hidden := among(asked[0], snapshot.hidden)).any():
            arrays[FORGOTTEN] = users_of_keys(asked[0][is_hidden])
        if others:
            return arrays | self._scan_in_groups(snapshot, groups, scan, asked)
        is_plain = snapshot.limits is None and not (scan.where or scan.position)
        if is_plain and (scan.is_small or not self._max_values):
            places = snapshot.segment_set.plain_places(wanted)
            if places is not None and (plain := scan_plainly(snapshot, asked, _last(scan), places)):
                arrays["offsets"], values = plain
                for i in range(len(values)):  # numpy ends an iteration with an exception
                    arrays[str(i)] = values[i]
                return arrays
        scanner = self._chosen(snapshot, found, scan, asked, slice(None))
        read = scanner.read_packed if self._max_values else scanner.read
        return arrays | _as_arrays(scanner.offsets, map(read, wanted))

    def _scan_in_groups(
        self, snapshot: Snapshot, groups: Groups, scan: asks.Scan, asked: Ints
    ) -> Arrays:
        """For tokens that saw different columns of one name."""
        assert snapshot.limits is not None
        starts, lengths, total = np.empty_like(asked[0]), np.empty_like(asked[0]), 0
        parts: list[list[Values]] = []
        for found, rows in groups.items():
            own = snapshot._replace(limits=snapshot.limits[rows])
            scanner = self._chosen(own, found, scan, asked.take(rows, 1), rows)
            parts.append([scanner.read(column) for column in found[: len(scan.columns)]])
            starts[rows], lengths[rows] = total + scanner.offsets[:-1], np.diff(scanner.offsets)
            total += scanner.offsets[-1]
        order = ranges(starts, lengths)
        values = (take(chained(each), order) for each in zip(*parts, strict=True))
        return _as_arrays(offsets_of(lengths), values)

    def _chosen(
        self,
        snapshot: Snapshot,
        found: Sequence[Column],
        scan: asks.Scan,
        asked: Ints,
        rows: Ints | slice,
    ) -> Scanner:
        """`found` are the scan's columns, and then those of its filters."""
        scanner = _scanner(snapshot, scan, asked, rows, self._max_values or EVERYTHING)
        filters = zip(found[len(scan.columns) :], scan.where.values(), strict=True)
        scanner.choose(_last(scan), dict(filters), len(scan.columns))
        return scanner


def _token_of(state: TableState, request: asks.Pinned) -> Token:
    if state.manifest.identity != request.identity:
        kind = Behind if state.manifest.identity < request.identity else Expired
        raise kind(f"The table {request.table} was restored, or deleted and made anew.")
    _check_version(state.manifest, request.version, Behind)
    return Token(request.version, state.reach(request.serial))


def _asked(scan: asks.Scan) -> Ints:
    asked = ints_of(scan.users + scan.after + scan.before).reshape(3, -1)
    asked[0] = user_keys(asked[0])
    return asked


def _scanner(
    snapshot: Snapshot, scan: asks.Scan, asked: Ints, rows: Ints | slice, room: int = EVERYTHING
) -> Scanner:
    scanner = Scanner(snapshot, asked, room)
    if scan.position:
        scanner.stop_at(ints_of(scan.position)[rows])
    return scanner


def _last(scan: asks.Scan) -> int:
    return EVERYTHING if scan.last is None else min(scan.last, EVERYTHING)


def _as_arrays(offsets: Ints, columns: Iterable[Values | Bytes]) -> Arrays:
    arrays: Arrays = {"offsets": offsets}
    for i, values in enumerate(columns):
        if isinstance(values, Lists):
            arrays[f"{i}.lengths"], values = values
        arrays[str(i)] = values
    return arrays


def _describe(state: TableState, version: int | None) -> asks.Schema:
    """An old version ends where the next began."""
    manifest = state.manifest
    version = manifest.version if version is None else version
    _check_version(manifest, version, MutoscopeError)
    ends = manifest.versions[version].serial if version < manifest.version else None
    token = Token(version, state.reach(ends))
    schema, seen = manifest.schema(token), state.meta(token)
    keys = (state.columns(version).find(column.name).name for column in schema.columns)
    columns = [
        msgspec.structs.replace(column, has_missing=any(key not in each.gapless for each in seen))
        for column, key in zip(schema.columns, keys, strict=True)
    ]
    return msgspec.structs.replace(schema, columns=columns)


def _words(state: TableState, asked: asks.Words) -> list[str | None]:
    """Other versions' segments are opened only if this one's do not know."""
    ids, own = ints_of(asked.ids), state.snapshot(Token(asked.version, state.serial))
    keys = state.columns(asked.version).namesakes(asked.column) if asked.column else None
    found = summaries.words(own, keys, ids)
    if asked.of_any_version and None in found:
        found = summaries.words(own := state.everything(), keys, ids)
    return found if asked.column else with_digits(own, ids, found)


def _tally(state: TableState, asked: asks.Tally, token: Token) -> Arrays:
    """`values` are those that any kept version has, less the forgotten users'."""
    everything, name = state.everything(), tallies.USERS
    if asked.column is None:
        values = users_of_keys(everything.keys(0, 1))
    else:
        column = state.columns(token.version).find(asked.column)
        values, name = summaries.values_of(everything, column), folded_name(column.name)
    until = tallies.horizon(state, token)
    return {
        "values": values,
        "horizon": np.array([until]),
        "order": tallies.baseline_order(state, name),
        **dict(zip(tallies.TALLY, tallies.tallies_of(state, name, until, asked.most), strict=True)),
    }


def _check_version(manifest: Manifest, version: int, later: type[MutoscopeError]) -> None:
    if not manifest.oldest <= version <= manifest.version:
        is_dropped = 0 < version < manifest.oldest
        raise (Expired if is_dropped else later)(
            f"{manifest.table} has versions {manifest.oldest} to {manifest.version}, and no "
            f"{version}{': its retention has dropped that one' if is_dropped else ''}."
        )


def _snapshot_of_each(state: TableState, packed: bytes) -> Snapshot:
    manifest, limits = state.manifest, ints_of(packed[: len(packed) // 16 * 16]).reshape(-1, 2)
    if len(limits):
        if (first := Token(*limits[limits[:, 0].argmin()].tolist())).version < manifest.oldest:
            text = tokens.write_token(manifest.identity, Token(*(max(n, 0) for n in first)))
            raise tokens.expired(manifest.table, text, first.version, manifest.oldest)
        _check_version(manifest, limits[:, 0].max(), Behind)
        state.reach(limits[:, 1].max())
    return state.everything()._replace(limits=limits)


def scan_plainly(
    snapshot: Snapshot, asked: Ints, last: int, places: list[tuple[int, int]]
) -> tuple[Ints, Ints] | None:
    """The usual scan, with no filter and no column of lists, in as few calls as it can take.

    For one user, or for short histories, the calls around the kernels cost more than the kernels.
    Returns the offsets and a row of values for each column, or None if the first plan falls short.
    """
    segment_set, bounds = snapshot.segment_set, snapshot.locate(asked)
    floors, chunks = kernels.plan(bounds, last, False)
    times, ties = segment_set.chunks.addresses(TIME_GROUP, chunks), segment_set.ties(chunks)
    for group in {group for group, _ in places if group != TIME_GROUP}:
        segment_set.chunks.addresses(group, chunks)
    size = len(places) * (room := most_events(bounds, last))
    out = np.empty(size, np.int64) if size < OWN_VALUES else reusable(size)
    out, columns = out.reshape(len(places), room), segment_set.chunks.columns(tuple(places))
    offsets = select_and_gather(bounds, floors, asked, last, times, *ties, columns, out)
    return (offsets, out[:, : offsets[-1]]) if len(offsets) else None
