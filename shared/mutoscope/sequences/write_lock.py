"""The lock that a table's one writer holds, and the clean-up of files that no manifest names."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mutoscope.errors import Damaged
from mutoscope.sequences.files import OWN_NAME
from mutoscope.sequences.manifest import MANIFEST, read_manifest
from mutoscope.sequences.progress import Progress, quietly

OURS = re.compile(rf"{OWN_NAME.pattern}|scratch-\w{{8}}")


@contextmanager
def write_lock(table: Path, progress: Progress = quietly) -> Iterator[None]:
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


def _sweep(table: Path) -> None:
    try:
        manifest = read_manifest(table)
    except Damaged:
        return  # only a restore goes on from here
    kept = {manifest.live, *(meta.name for meta in manifest.folders)} if manifest else set()
    doomed = [
        path for path in table.iterdir() if OURS.fullmatch(path.name) and path.name not in kept
    ]
    if manifest:
        staged = table.glob("staged-[0-9]*-*")
        doomed += [path for path in staged if int(path.name.split("-")[1]) < manifest.last_command]
        for path in (table / manifest.live).glob("[0-9]*"):
            if int(path.name) < manifest.log_number:
                path.unlink()
    for path in doomed:
        shutil.rmtree(path)
    (table / f"{MANIFEST}.draft").unlink(missing_ok=True)
