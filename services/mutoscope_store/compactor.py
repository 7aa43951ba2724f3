"""Folds a table's tail, and tells when its retention is due."""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

from mutoscope.errors import Damaged, MutoscopeError
from mutoscope.sequences.layout.manifest import Manifest, now_us
from mutoscope.sequences.writing import settling

SMALL_VALUES = 2_000_000  # rewriting so many takes less than starting a process does
TRIM_EVERY_S = 86_400.0


async def fold(folder: Path, manifest: Manifest, tail_bytes: int) -> None:
    values = sum(facts.values for facts in manifest.segments) + tail_bytes // 8
    if values < SMALL_VALUES and not _has_large_staged(folder):
        await asyncio.to_thread(settling.settle_folder, folder)
    else:
        await _settle_apart(folder)


def needs_trim(manifest: Manifest) -> bool:
    if not (retention := manifest.retention).drops_events:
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
