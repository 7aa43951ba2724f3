"""One writer's change to a table's folder: all of it is committed, or none."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mutoscope.errors import Damaged
from mutoscope.sequences.layout.manifest import (
    NAME,
    OWN_NAME,
    new_name,
    read_manifest,
    write_manifest,
)
from mutoscope.sequences.layout.notes import add_note, read_notes
from mutoscope.sequences.layout.sealed import make_durable
from mutoscope.sequences.writing.build import Progress

OURS = re.compile(rf"{OWN_NAME.pattern}|scratch-\w{{8}}")


def quietly(stage: str, fraction: float | None) -> None:
    """A Progress that shows nothing."""


@contextmanager
def changing(table: Path, progress: Progress = quietly) -> Iterator[None]:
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


def link_folder(source: Path, target: Path) -> None:
    """The source stays whole, so a writer that is killed before its commit can begin again."""
    shutil.copytree(source, target, copy_function=os.link)
    make_durable(target, *(path for path in target.rglob("*") if path.is_dir()))


def adopt(table: Path, source: Path) -> None:
    """Makes the table what another folder on its disk holds. Whoever was forgotten stays so."""
    manifest = read_manifest(source)
    assert manifest
    for facts in manifest.segments:
        old, facts.name = facts.name, new_name("segment")
        link_folder(source / old, table / facts.name)
    old, manifest.live = manifest.live, new_name("live")
    if (source / old).exists():
        link_folder(source / old, table / manifest.live)
    if (notes := read_notes(source)).forgotten or notes.backups:
        add_note(table, notes)
    write_manifest(table, manifest)


def _sweep(table: Path) -> None:
    try:
        manifest = read_manifest(table)
    except Damaged:
        return  # only a restore goes on from here
    kept = {manifest.live, *(facts.name for facts in manifest.segments)} if manifest else set()
    doomed = [
        path for path in table.iterdir() if OURS.fullmatch(path.name) and path.name not in kept
    ]
    if manifest:
        staged = table.glob("staged-[0-9]*-*")
        doomed += [path for path in staged if int(path.name.split("-")[1]) < manifest.ordered]
        for path in (table / manifest.live).glob("[0-9]*"):
            if int(path.name) < manifest.tail:
                path.unlink()
    for path in doomed:
        shutil.rmtree(path)
    (table / f"{NAME}.draft").unlink(missing_ok=True)
