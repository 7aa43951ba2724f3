"""Answers every read from a store's folder. The embedded store and the service both use this."""

import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from mutoscope.errors import MutoscopeError
from mutoscope.protocol import sequences as asks
from mutoscope.sequences.arrays import Arrays, wrap
from mutoscope.sequences.layout import manifest as manifests
from mutoscope.sequences.layout.ids import Ints, Lists, user_keys, users_of_keys
from mutoscope.sequences.names import find_column
from mutoscope.sequences.reading import summaries
from mutoscope.sequences.reading.segment import Segment
from mutoscope.sequences.reading.view import EVERYTHING, Reading, View

OPEN_VERSIONS = 8


class Folder:
    """With `max_values`, it answers for the network: packed, and no more than that many values."""

    def __init__(self, path: Path, max_values: int | None = None) -> None:
        self.path = path
        self._max_values = max_values
        self._views: OrderedDict[tuple[str, int], tuple[View, asks.Schema]] = OrderedDict()
        self._segments: WeakValueDictionary[str, Segment] = WeakValueDictionary()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.path, self._max_values)  # a spawned worker opens its own handles

    def close(self) -> None:
        self._views.clear()

    def answer(self, request: asks.Read) -> Arrays:
        if isinstance(request, asks.Tables):
            return wrap(manifests.table_names(self.path))
        if isinstance(request, asks.Describe):
            manifest = self._manifest(request.table, request.version)
            self._drop_outdated(manifest)
            return wrap(manifest.schema(request.version or manifest.version))
        view, schema = self.view(request)
        match request:
            case asks.Scan():
                return self._scan(view, schema, request)
            case asks.Words():
                return wrap(summaries.words(view, request.column, _ints(request.ids)))
            case asks.Distinct():
                return {"values": summaries.values_of(view, find_column(schema, request.column))}
            case asks.Users():
                keys = view.keys(request.page % request.pages, request.pages)
                return {"users": users_of_keys(keys[view.lengths(keys) > 0])}
            case asks.Measure():
                return wrap(summaries.stats(view, schema))

    def view(self, pinned: asks.Pinned) -> tuple[View, asks.Schema]:
        key = (pinned.identity, pinned.version)
        with self._lock:
            if key not in self._views:
                self._views[key] = self._open(pinned)
                if len(self._views) > OPEN_VERSIONS:
                    self._views.popitem(last=False)
            self._views.move_to_end(key)
            return self._views[key]

    def _scan(self, view: View, schema: asks.Schema, scan: asks.Scan) -> Arrays:
        users, after, before = _ints(scan.users), _ints(scan.after), _ints(scan.before)
        if (
            len(
                {
                    len(each)
                    for each in (scan.users, scan.after, scan.before, scan.position or scan.users)
                }
            )
            > 1
        ):
            raise MutoscopeError("A scan needs as many times and positions as it has users.")
        reading = Reading(view, user_keys(users), after, before, self._max_values or EVERYTHING)
        if scan.position:
            reading.stop_at(_ints(scan.position))
        where = {find_column(schema, k): np.array(v, np.int64) for k, v in scan.where.items()}
        reading.choose(EVERYTHING if scan.last is None else min(scan.last, EVERYTHING), where)
        arrays: Arrays = {"offsets": reading.offsets}
        for i, name in enumerate(scan.columns):
            values = (reading.read_packed if self._max_values else reading.read)(
                find_column(schema, name)
            )
            if isinstance(values, Lists):
                arrays[f"{i}.lengths"], values = values
            arrays[str(i)] = values
        return arrays

    def _open(self, pinned: asks.Pinned) -> tuple[View, asks.Schema]:
        version = pinned.version
        while True:
            manifest = self._manifest(pinned.table, version)
            if manifest.identity != pinned.identity:
                raise MutoscopeError(f"The table {pinned.table} was deleted and made anew.")
            folder, wanted = self.path / pinned.table, manifest.segments_at(version)
            try:
                segments = [self._segments.get(s.name) or Segment(folder, s) for s in wanted]
            except (OSError, MutoscopeError) as error:
                if manifest != self._manifest(pinned.table, version):
                    continue  # a compaction has just removed the segment
                if isinstance(error, OSError):
                    raise manifests.damaged(folder, error) from error
                raise
            self._segments.update({segment.facts.name: segment for segment in segments})
            has_later = any(facts.loads[-1] > version for facts in wanted)
            arrivals = range(manifest.arrived(version)) if has_later else None
            return View(manifest, segments, arrivals), manifest.schema(version)

    def _drop_outdated(self, manifest: manifests.Manifest) -> None:
        """After a compaction the latest version has a better layout than the one that is open."""
        key = (manifest.identity, manifest.version)
        with self._lock:
            if key in self._views and self._views[key][0].manifest.segments != manifest.segments:
                del self._views[key]

    def _manifest(self, table: str, version: int | None) -> manifests.Manifest:
        manifest = manifests.read_manifest(manifests.table_folder(self.path, table))
        if manifest is None:
            known = ", ".join(manifests.table_names(self.path)) or "none"
            raise MutoscopeError(
                f"There is no table {table!r}. The store has: {known}. "
                "`mutoscope events load` makes one."
            )
        if version is not None and not 1 <= version <= manifest.version:
            raise MutoscopeError(f"{table} has versions 1 to {manifest.version}, and no {version}.")
        return manifest


def _ints(data: bytes) -> Ints:
    return np.frombuffer(data, np.int64, len(data) // 8).copy()
