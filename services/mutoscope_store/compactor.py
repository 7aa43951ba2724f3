"""Decides when a table's tail is folded, and when its retention is applied."""

import asyncio
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from nats.errors import Error as NatsError

from mutoscope.errors import Damaged, MutoscopeError
from mutoscope.live.streams import Extent
from mutoscope.protocol.stream import Order, Standing
from mutoscope.sequences.layout.manifest import Manifest, now_us
from mutoscope.sequences.reading.state import State
from mutoscope.sequences.writing import settling
from mutoscope_store.surroundings import Surroundings

FOLD_AFTER_S, RETRY_S = 600.0, 2.0
VALUES_AN_EVENT = 8  # a wider event counts as several
SWAMPED_FOLDS = 10
SMALL_VALUES = 2_000_000  # rewriting so many takes less than starting a process does
TRIM_EVERY_S, SOONEST_TRIM_S = 86_400.0, 60.0


class Compactor:
    def __init__(self, folder: Path, around: Surroundings, on_done: Callable[[], None]) -> None:
        self._folder, self._around, self._on_done = folder, around, on_done
        self._is_busy = False
        self._failure: tuple[Exception, float] | None = None
        self._empty_s = self._trimmed_s = time.monotonic()

    def is_swamped(self, state: State) -> bool:
        """Then the store stops reading, the stream fills, and senders are refused."""
        return self._tail_size(state) >= SWAMPED_FOLDS * self._around.settings.fold_events

    def finished(self, folded: int, old: Standing) -> int:
        """A fold counts once it has removed the old files too."""
        return min(folded, old.folded) if self._is_busy else folded

    def forgive(self) -> None:
        self._failure = None

    def consider(self, state: State, standing: Standing, extent: Extent | None) -> None:
        now_s, manifest = time.monotonic(), state.manifest
        if state.serial == manifest.folded:
            self._empty_s, self._failure = now_s, None
        is_due = (
            standing.ordered > manifest.folded
            or self._tail_size(state) >= self._around.settings.fold_events
            or now_s - self._empty_s > FOLD_AFTER_S
        )
        if self._failure:
            is_due = now_s - self._failure[1] > RETRY_S
        if is_due and not self._is_busy:
            self._is_busy = True
            self._around.link.spawn(self._fold(state))
        if extent and now_s - self._trimmed_s > SOONEST_TRIM_S and _needs_trim(manifest):
            self._trimmed_s = now_s
            self._around.link.spawn(self._trim(manifest, extent, state.serial))

    def check(self) -> None:
        """Raises what the last fold did, until one succeeds."""
        if self._failure:
            raise self._failure[0].with_traceback(None)

    def _tail_size(self, state: State) -> int:
        return sum(max(s.facts.events, s.facts.values // VALUES_AN_EVENT) for s in state.tail)

    async def _fold(self, state: State) -> None:
        values = sum(facts.values for facts in state.manifest.segments)
        values += sum(segment.facts.values for segment in state.tail)
        try:
            if values < SMALL_VALUES and not _has_large_staged(self._folder):
                await asyncio.to_thread(settling.settle_folder, self._folder)
            else:
                await _settle_apart(self._folder)
            self._failure, self._empty_s = None, time.monotonic()
        except Exception as error:
            self._failure = error, time.monotonic()
        finally:
            self._is_busy = False
            self._on_done()

    async def _trim(self, manifest: Manifest, extent: Extent, serial: int) -> None:
        """If a writer has made a version meanwhile, this one has no effect, and comes again."""
        around = self._around
        with suppress(NatsError, TimeoutError):
            async with asyncio.timeout(RETRY_S), around.directory.turn(manifest.table):
                change = msgspec.msgpack.encode(manifest.trim(manifest.retention, serial))
                await around.streams.publish(extent, Order(change))


def _needs_trim(manifest: Manifest) -> bool:
    if manifest.shard[0] or not (retention := manifest.retention).drops_events:
        return False
    last_us = next(each.made_us for each in reversed(manifest.versions) if each.retention)
    every_s = min(TRIM_EVERY_S, (retention.age_s or 10 * TRIM_EVERY_S) / 10)
    return now_us() - last_us > every_s * 1e6


def _has_large_staged(folder: Path) -> bool:
    return sum(path.stat().st_size for path in folder.glob("staged-*/**/*.sst")) > SMALL_VALUES


async def _settle_apart(folder: Path) -> None:
    command = [sys.executable, "-m", settling.__name__, str(folder)]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        said, _ = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if status := process.returncode:
        kind = Damaged if status == settling.DAMAGED_STATUS else MutoscopeError
        raise kind(said.decode().strip() or f"A compaction ended with status {status}.")
