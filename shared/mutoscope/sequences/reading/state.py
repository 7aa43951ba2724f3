"""A table's folder as it stands at one moment, and the watch that keeps that up to date."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mutoscope.errors import Behind, MutoscopeError
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.layout import manifest as manifests
from mutoscope.sequences.layout import notes
from mutoscope.sequences.layout.manifest import Manifest, SegmentFacts
from mutoscope.sequences.layout.sealed import Stamp, stamp_of
from mutoscope.sequences.reading.columns import Columns
from mutoscope.sequences.reading.memory import MemorySegment
from mutoscope.sequences.reading.segment import Readable, Segment, open_segment
from mutoscope.sequences.reading.tail import Tail
from mutoscope.sequences.reading.view import Sight, View
from mutoscope.sequences.values import Ints

PINNED_VIEWS, PINNED_IDLE_S = 16, 60.0
AUDIT_SHARE = 0.01  # of the time, at most, goes on looking at segments' files


@dataclass
class State:
    """Segments are opened when a read needs them, so a damaged one spoils no other version."""

    folder: Path
    manifest: Manifest
    hidden: Ints
    serial: int
    tail: list[MemorySegment]
    damage: MutoscopeError | None
    opened: dict[str, Segment]
    _sights: dict[int | None, Sight] = field(default_factory=dict)
    _columns: dict[int, Columns] = field(default_factory=dict)

    def columns(self, version: int) -> Columns:
        if version not in self._columns:
            self._columns[version] = Columns(self.manifest, version)
        return self._columns[version]

    def reach(self, serial: int | None) -> int:
        """The serial, or for None the latest, if the tail goes so far."""
        if serial is not None and serial <= self.serial:
            return serial
        if self.damage:
            raise self.damage
        if serial is not None:
            raise Behind(
                f"{self.manifest.table} has its stream's records up to {self.serial}, and this "
                f"read needs those up to {serial}."
            )
        return self.serial

    def facts(self, token: Token) -> list[SegmentFacts]:
        both = [*self.manifest.segments, *(segment.facts for segment in self.tail)]
        return [facts for facts in both if facts.shows_any(token)]

    def sight(self, token: Token) -> Sight:
        is_latest = token.serial == self.serial
        if not is_latest or (sight := self._sights.get(token.version)) is None:
            wanted = self.facts(token)
            limits = None if all(facts.shows_all(token) for facts in wanted) else np.array(token)
            sight = Sight(self._view(wanted), self.hidden, limits)
        return self._sights.setdefault(token.version, sight) if is_latest else sight

    def everything(self) -> Sight:
        """What any version sees, for scans that each bring their own limits."""
        if (sight := self._sights.get(None)) is None:
            both = [*self.manifest.segments, *(segment.facts for segment in self.tail)]
            sight = self._sights[None] = Sight(self._view(both), self.hidden)
        return sight

    def _view(self, wanted: list[SegmentFacts]) -> View:
        in_memory = {segment.facts.name: segment for segment in self.tail}
        return View(self.manifest, [in_memory.get(f.name) or self._open(f) for f in wanted])

    def _open(self, facts: SegmentFacts) -> Readable:
        if facts.name not in self.opened:
            self.opened[facts.name] = open_segment(self.folder, facts)
        return self.opened[facts.name]


class Watch:
    """Threads share one. A look at four files' times tells whether the table has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = [str(folder / manifests.NAME), str(folder / notes.NAME)]
        self._latest: tuple[list[str], list[Stamp], State] | None = None
        self._tail: Tail | None = None
        self._pinned: OrderedDict[tuple[str, Token], tuple[Sight, float]] = OrderedDict()
        self._reading, self._pinning = threading.Lock(), threading.Lock()
        self._audit_s = 0.0

    def state(self, hurried: bool = False) -> State | None:
        """None if there is no table. A hurried caller does not wait while the tail is read."""
        if time.monotonic() >= self._audit_s:
            self._audit()
        if latest := self._latest:
            files, stamps, state = latest
            now = list(map(stamp_of, files))
            if now == stamps or (hurried and self._reading.locked() and now[:2] == stamps[:2]):
                return state
        with self._reading:
            while True:
                # If the manifest changed meanwhile, a fold may have removed some of the tail.
                self._latest = latest = self._read()
                if latest is None or stamp_of(self._files[0]) == latest[1][0]:
                    return latest[2] if latest else None

    def pinned(self, state: State, token: Token) -> Sight:
        """A training run keeps its view, as later ones mix its events with newer."""
        key, now_s = (state.manifest.identity, token), time.monotonic()
        with self._pinning:
            sight, _ = self._pinned.pop(key, (None, 0))
            if sight is None or token == (state.manifest.version, state.serial):
                sight = state.sight(token)
            self._pinned[key] = sight, now_s
            if len(self._pinned) > PINNED_VIEWS:
                self._pinned.popitem(last=False)
        return sight._replace(hidden=state.hidden)

    def tidy(self) -> None:
        """Lets go of idle views, whose segments may be deleted files that still take up space."""
        with self._pinning:
            for key, (_, used_s) in list(self._pinned.items()):
                if time.monotonic() - used_s > PINNED_IDLE_S:
                    del self._pinned[key]

    def _audit(self) -> None:
        """A segment that was written to is opened afresh, and so checked again."""
        start_s, latest = time.monotonic(), self._latest
        if latest and any(segment.was_touched() for segment in list(latest[2].opened.values())):
            with self._reading, self._pinning:
                self._latest = None
                self._pinned.clear()
        self._audit_s = start_s + min((time.monotonic() - start_s) / AUDIT_SHARE, 1.0)

    def _read(self) -> tuple[list[str], list[Stamp], State] | None:
        stamps = list(map(stamp_of, self._files))
        if self._latest and self._tail and stamps == self._latest[1][:2]:
            old, tail = self._latest[2], self._tail
            manifest, hidden, opened = old.manifest, old.hidden, old.opened
        elif found := manifests.read_manifest(self._folder):
            manifest, hidden = found, notes.hidden_keys(notes.read_notes(self._folder))
            was_open = list(self._latest[2].opened.values()) if self._latest else []
            opened = {s.facts.name: s for s in was_open if s.facts in manifest.segments}
            is_kept = self._tail and self._tail.carry_over(manifest)
            tail = self._tail = (
                self._tail if self._tail and is_kept else Tail(self._folder, manifest)
            )
            self.tidy()
        else:
            return None
        watched = None
        while watched != (watched := tail.watched):
            tail_stamps = list(map(stamp_of, watched))
            tail.read_on()
        state = State(
            self._folder, manifest, hidden, tail.serial, tail.segments, tail.damage, opened
        )
        return [*self._files, *watched], stamps + tail_stamps, state
