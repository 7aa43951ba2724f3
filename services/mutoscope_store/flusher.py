"""Runs a table's flushes and compactions beside the store."""

import asyncio
import json
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path

from mutoscope.errors import Damaged, MutoscopeError
from mutoscope.sequences.compaction.flush import FlushResult, flush_folder, serve
from mutoscope.sequences.manifest import IDLE_S, Manifest

SMALL_VALUES = 2_000_000  # rewriting so many takes less than starting a process does


class Flusher:
    """Flushes a large table in a process of its own, which waits a while for the next flush.

    Starting one takes longer than a flush of half a million events does.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: Process | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def flush(self, manifest: Manifest, log_bytes: int) -> None:
        values = sum(meta.values for meta in manifest.segments) + log_bytes // 8
        if values < SMALL_VALUES and not _has_large_staged(self._folder):
            await asyncio.to_thread(flush_folder, self._folder)
            return
        if self._idle:
            self._idle.cancel()
        try:
            result = await self._ask()
        except BaseException:
            self.close()
            raise
        self._idle = asyncio.get_running_loop().call_later(IDLE_S, self.close)
        if result.error is not None:
            raise (Damaged if result.is_damaged else MutoscopeError)(result.error)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()

    async def _ask(self) -> FlushResult:
        if not self._process or self._process.returncode is not None:
            command = [sys.executable, "-c", f"from {serve.__module__} import serve; serve()"]
            self._process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
        process = self._process
        assert process.stdin and process.stdout
        process.stdin.write(f"{json.dumps(str(self._folder))}\n".encode())
        if not (line := await process.stdout.readline()):
            raise MutoscopeError(f"A compaction ended with status {await process.wait()}.")
        return FlushResult(*json.loads(line))


def _has_large_staged(folder: Path) -> bool:
    return sum(path.stat().st_size for path in folder.glob("staged-*/**/*.sst")) > SMALL_VALUES
