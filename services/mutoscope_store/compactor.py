"""Folds a table's tail, and tells when its retention is due."""

import asyncio
import json
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path

from mutoscope.errors import Damaged, MutoscopeError
from mutoscope.sequences.layout.manifest import Manifest, now_us
from mutoscope.sequences.writing import settling

SMALL_VALUES = 2_000_000  # rewriting so many takes less than starting a process does
IDLE_S, TRIM_EVERY_S = 30.0, 86_400.0


class Compactor:
    """Folds a large table in a process of its own, which waits a while for the next fold.

    Starting one takes longer than a fold of half a million events does.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: Process | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def fold(self, manifest: Manifest, tail_bytes: int) -> None:
        values = sum(facts.values for facts in manifest.segments) + tail_bytes // 8
        if values < SMALL_VALUES and not _has_large_staged(self._folder):
            await asyncio.to_thread(settling.settle_folder, self._folder)
            return
        if self._idle:
            self._idle.cancel()
        try:
            settled = await self._ask()
        except BaseException:
            self.close()
            raise
        self._idle = asyncio.get_running_loop().call_later(IDLE_S, self.close)
        if settled.error is not None:
            raise (Damaged if settled.is_damaged else MutoscopeError)(settled.error)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()

    async def _ask(self) -> settling.Settled:
        if not self._process or self._process.returncode is not None:
            command = [sys.executable, "-m", settling.__name__]
            self._process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
        process = self._process
        assert process.stdin and process.stdout
        process.stdin.write(f"{json.dumps(str(self._folder))}\n".encode())
        if not (line := await process.stdout.readline()):
            raise MutoscopeError(f"A compaction ended with status {await process.wait()}.")
        return settling.Settled(*json.loads(line))


def needs_trim(manifest: Manifest) -> bool:
    if not (retention := manifest.retention).drops_events:
        return False
    last_us = next(each.made_us for each in reversed(manifest.versions) if each.retention)
    every_s = min(TRIM_EVERY_S, (retention.age_s or 10 * TRIM_EVERY_S) / 10)
    return now_us() - last_us > every_s * 1e6


def _has_large_staged(folder: Path) -> bool:
    return sum(path.stat().st_size for path in folder.glob("staged-*/**/*.sst")) > SMALL_VALUES
