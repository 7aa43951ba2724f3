"""Recognises a user's `event_id` that has come before, in this window of time or the last.

Windows go by the stream's own clock, so every replica drops the same events.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from mutoscope.sequences.layout.sealed import make_durable
from mutoscope.sequences.layout.tail import Frame
from mutoscope.sequences.reading.selection import find_each
from mutoscope.sequences.values import Ints, among, ints_of

WINDOW_S = 600
CACHED_RUN = 30_000  # a search in a longer one waits for memory, so several are overlapped
LONGEST_RUN = 8_000_000  # each run slows every batch, and merging more at once would hold them up


class Repeats:
    """Keeps 8 bytes for each id, in sorted runs that merge as they grow."""

    def __init__(self, live: Path, tail: int) -> None:
        """Begins with the ids of the tail's files before number `tail`."""
        self.window = 0
        self._runs: dict[int, list[Ints]] = {}
        for path in live.glob("seen-*"):
            with suppress(FileNotFoundError):  # a fold has found its window over
                if int(path.name.split("-")[2]) <= tail:
                    self.add(_window_of(path), ints_of(path.read_bytes()))

    def add(self, window: int, hashes: Ints) -> None:
        self.window = max(self.window, window)
        runs = self._runs.setdefault(window, [])
        while runs and len(runs[-1]) <= min(2 * len(hashes), LONGEST_RUN):
            hashes = np.concatenate([runs.pop(), hashes])
        if len(hashes):
            runs.append(np.sort(hashes))
        self._runs = {w: runs for w, runs in self._runs.items() if w >= self.window - 1}

    def hashes(self) -> list[Ints]:
        return [run for runs in self._runs.values() for run in runs]

    def add_new(self, window: int, hashes: Ints) -> NDArray[np.bool_]:
        """Returns which of them were new."""
        self.add(window, hashes[:0])
        is_new = np.ones(len(hashes), bool)
        for run in self.hashes():
            is_new &= ~_are_in(run, hashes)
        self.add(window, hashes[is_new])
        return is_new

    def admit(
        self, window: int, users: Ints, ids: list[str | None]
    ) -> tuple[NDArray[np.bool_], Ints]:
        """Which events are new, and the hashes that this adds."""
        texts = [each for each in ids if each is not None]
        named = np.arange(len(ids))
        if len(texts) < len(ids):
            named = named[[each is not None for each in ids]]
        seeds = users[named].view(np.uint64).tolist()
        found = list(map(xxh3_64_intdigest, map(str.encode, texts), seeds))
        hashes, firsts = np.unique(np.array(found, np.uint64).view(np.int64), return_index=True)
        is_new = self.add_new(window, hashes)
        admitted = np.ones(len(ids), bool)
        admitted[named] = False
        admitted[named[firsts[is_new]]] = True
        return admitted, hashes[is_new]


def _are_in(run: Ints, hashes: Ints) -> NDArray[np.bool_]:
    if len(run) < CACHED_RUN:  # and a store's first records need not wait for a kernel to load
        return among(hashes, run)
    slots = find_each(run, np.zeros_like(hashes), np.full_like(hashes, len(run)), hashes)
    return run.take(slots, mode="clip") == hashes


def save_seen(live: Path, frames: list[Frame], end: int) -> None:
    """Keeps the ids of frames that are about to be folded, and drops those of past windows."""
    latest = max((frame.window for frame in frames), default=0)
    for window in (latest - 1, latest):
        if hashes := b"".join(frame.seen for frame in frames if frame.window == window):
            (path := live / f"seen-{window}-{end}").write_bytes(hashes)
            make_durable(path, live)
    for path in live.glob("seen-*"):
        if _window_of(path) < latest - 1:
            path.unlink()


def carry_seen(sources: list[Path], live: Path) -> None:
    """A hash does not tell its shard, so a rebuilt one gets them all."""
    for path in (path for source in sources for path in source.glob("seen-*")):
        live.mkdir(exist_ok=True)
        with (live / f"seen-{_window_of(path)}-0").open("ab") as file:
            file.write(ints_of(path.read_bytes()).data)


def _window_of(path: Path) -> int:
    return int(path.name.split("-")[1])
