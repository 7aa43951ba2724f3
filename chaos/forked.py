"""What the `store` and `power` trials run. The fork server imports this, so each starts warm."""

import logging
import os
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import mutoscope.cli.run  # noqa: F401
import mutoscope_gateway  # noqa: F401
import mutoscope_store  # noqa: F401
from chaos import events
from mutoscope import sequences
from mutoscope.cli import app
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.columns import ARRIVAL, place
from mutoscope.sequences.events import Events
from mutoscope.sequences.log.memtable import MemorySegment
from mutoscope.sequences.manifest import Manifest, Version
from mutoscope.sequences.scan.scanner import scan_all
from mutoscope.sequences.scan.snapshot import SegmentSet, Snapshot


def serve(log: Path, *arguments: str) -> None:
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), sys.stderr.fileno())
    app(["run", *arguments], prog_name="mutoscope")


def serve_noting_syncs(journal: Path, log: Path, *arguments: str) -> None:
    """The journal gets a file's inode and size, as two int64, once that much of it is synced."""
    notes, sync = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT), os.fsync

    def noted(descriptor: int) -> None:
        found = os.fstat(descriptor)
        time.sleep(0.003)  # so that a cut often finds a write under way
        sync(descriptor)
        os.write(notes, np.array([found.st_ino, found.st_size], np.int64).tobytes())

    os.fsync = noted
    serve(log, *arguments)


def change(ready: Connection, store: str, deed: str, argument: int | str) -> None:
    """Ends with status 0 only if the change was acknowledged."""
    logging.disable()
    loaded = events.loadable(argument, LOAD) if deed == "load" else None
    ready.send_bytes(b"")
    if deed == "load":
        sequences.load_events(loaded, store, "t", allow_repeats=True)
    elif deed == "compact":
        sequences.compact(store, "t")
    elif deed == "forget":
        sequences.forget(store, "t", [argument])
    else:
        sequences.backup(store, "t", argument)
    os._exit(0)


def _load_kernels() -> None:
    """With no RocksDB, whose threads would not survive a fork."""
    columns, ones = [Column("time", "time")], np.ones(3, np.int64)
    manifest = Manifest(table="", identity="", versions=[Version(0, 0, columns=columns)])
    manifest.places = place(columns, {})
    segment = MemorySegment([Events(ones, {"time": ones, ARRIVAL: ones})], [], manifest.places)
    scan_all(Snapshot(SegmentSet(manifest, [segment])), ones).read(columns[0])


LOAD = 3000
_load_kernels()
