"""One writer's change to a table: all of it is committed, or none."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mutoscope.sequences.layout.manifest import NAME, read_manifest
from mutoscope.sequences.writing.build import Progress


@contextmanager
def changing(table: Path, progress: Progress) -> Iterator[None]:
    """Holds the table's lock. Whatever its manifest does not name is removed before and after.

    That is how a failed or killed change is undone, and how a compacted segment goes.
    """
    table.parent.mkdir(parents=True, exist_ok=True)
    while True:
        table.mkdir(exist_ok=True)
        lock = os.open(table, os.O_RDONLY)
        progress("wait for another writer", None)
        fcntl.flock(lock, fcntl.LOCK_EX)
        if table.exists() and os.path.samestat(os.fstat(lock), table.stat()):
            break
        os.close(lock)  # a first load failed meanwhile, and took its folder away
    try:
        _sweep(table)
        try:
            yield
        finally:
            _sweep(table)
            with suppress(OSError):
                table.rmdir()
    finally:
        os.close(lock)


def scratch_folder(table: Path) -> Path:
    """On the table's own disk, which has room for its data, as /tmp may not."""
    return Path(tempfile.mkdtemp(prefix="scratch-", dir=table))


def _sweep(table: Path) -> None:
    manifest = read_manifest(table)
    kept = {segment.name for segment in manifest.segments} if manifest else set()
    for path in [*table.glob("segment-" + "[0-9a-f]" * 16), *table.glob("scratch-" + "?" * 8)]:
        if path.name not in kept:
            shutil.rmtree(path)
    (table / f"{NAME}.draft").unlink(missing_ok=True)
