"""Which stored events a change drops. It judges only those that came before it, so every shard and
replica drops the same ones, however many have arrived since."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mutoscope.protocol.sequences import Retention
from mutoscope.sequences.columns import ARRIVAL, ORIGIN, REVIVAL, SERIAL_STEP
from mutoscope.sequences.events import Events
from mutoscope.sequences.manifest import Change, Manifest, Version
from mutoscope.sequences.segment.format import SegmentMeta
from mutoscope.sequences.sources.cells import Flags
from mutoscope.sequences.values import EARLIEST, LATEST, MISSING, Ints, among, streams


@dataclass(frozen=True)
class Replaced:
    """What a load takes the place of, or a drop removes. `loads` and `origins` are ascending."""

    loads: Ints
    origins: Ints
    span: tuple[int, int] | None
    serial: int

    @classmethod
    def by(cls, change: Change, manifest: Manifest) -> Self:
        version, named = change.version, manifest.named_loads(manifest.version)
        loads = {named[n] for n in (version.partition, *version.dropped_loads) if n in named}
        ascending = (np.array(sorted(each), np.int64) for each in (loads, change.origins))
        return cls(next(ascending), next(ascending), version.span, version.serial)

    def covers(self, events: Events) -> Flags:
        covered = among(_hidden(events, ARRIVAL) % SERIAL_STEP, self.loads)
        covered |= among(_hidden(events, ORIGIN), self.origins)
        if self.span:
            covered |= within(events.times, self.span) & _came_by(self.serial, events)
        return covered

    def may_touch(self, meta: SegmentMeta, origins: Ints) -> bool:
        """`origins` are the segment's own, which are needed only if it drops any."""
        first, last = meta.loads or (0, 0)
        earliest, latest = meta.times or (EARLIEST, LATEST)
        return bool(
            ((first <= self.loads) & (self.loads <= last)).any()
            or among(origins, self.origins).any()
            or (self.span and earliest < self.span[1] and latest >= self.span[0])
        )

    def takes_all(self, meta: SegmentMeta, origins: Ints) -> bool:
        """Then the segment need not be written again."""
        if meta.serials or not meta.loads:
            return False
        return bool(
            (meta.loads[0] == meta.loads[1] and meta.loads[0] in self.loads)
            or (ORIGIN in meta.gapless and len(origins) and among(origins, self.origins).all())
            or (self.span and meta.times and within(np.array(meta.times), self.span).all())
        )


def within(times: Ints, span: tuple[int, int]) -> Flags:
    return (span[0] <= times) & (times < span[1])


def outlived(trim: Version, events: Events) -> Flags:
    retention, came = trim.retention or Retention(), _came_by(trim.serial, events)
    is_outlived = np.zeros(len(came), bool)
    if retention.age_s is not None:
        is_outlived |= events.times < trim.made_us - round(retention.age_s * 1e6)
    if retention.length is not None:
        counted = came.cumsum()
        users_last = events.keys.searchsorted(events.keys, "right") - 1
        is_outlived |= counted[users_last] - counted >= retention.length
    return is_outlived & came


def superseded(events: Events) -> Flags:
    """All but the newest row of each key, in sorted events."""
    return np.append(events.keys[1:] == events.keys[:-1], False)[: len(events.keys)]


def added_after(version: int, events: Events) -> Flags:
    """Those that a later version loaded or brought back."""
    return np.maximum(_hidden(events, ARRIVAL) % SERIAL_STEP, _hidden(events, REVIVAL)) > version


def _came_by(serial: int, events: Events) -> Flags:
    return _hidden(events, ARRIVAL) < (serial + 1) * SERIAL_STEP


def _hidden(events: Events, key: str) -> Ints:
    values = events.columns.get(key)
    return np.full(len(events.keys), MISSING) if values is None else streams(values)[0]
