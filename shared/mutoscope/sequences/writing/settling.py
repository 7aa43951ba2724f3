"""Folds a table's tail into segments, and carries out the orders in it.

A store runs `python -m mutoscope.sequences.writing.settling TABLE_FOLDER` for a large table.
"""

import os
import sys
from pathlib import Path

import msgspec

from mutoscope.errors import Damaged, MutoscopeError
from mutoscope.sequences.layout.manifest import Change, Manifest, read_manifest, write_manifest
from mutoscope.sequences.layout.notes import hidden_keys, read_notes
from mutoscope.sequences.layout.sealed import locked, make_durable
from mutoscope.sequences.layout.tail import LOCK, Frame, last_file, read_frames
from mutoscope.sequences.reading.memory import MemorySegment
from mutoscope.sequences.writing.build import Progress
from mutoscope.sequences.writing.change import changing, quietly
from mutoscope.sequences.writing.repeats import save_seen
from mutoscope.sequences.writing.rewriter import Rewriter

DAMAGED_STATUS = 65


def settle(table: Path, manifest: Manifest, progress: Progress = quietly) -> Rewriter:
    """The caller holds the table's lock. Events go on arriving meanwhile, in a new file."""
    live = table / manifest.live
    end = _close_last_file(live) if live.exists() else manifest.tail
    # Read after the file is closed, as a forget is noted before its record is in the tail.
    rewriter = Rewriter(table, manifest, hidden_keys(read_notes(table)), progress)
    if end == manifest.tail:
        return rewriter
    frames = [frame for frame, _, _ in read_frames(live, manifest, end)]
    make_durable(*(live / str(number) for number in range(manifest.tail, end)))
    save_seen(live, frames, end)
    waiting: list[Frame] = []
    for frame in frames:
        waiting.append(frame)
        if order := frame.order:
            _fold(rewriter, waiting)
            if order.change:
                change = msgspec.msgpack.decode(order.change, type=Change)
                rewriter.apply(change, table / change.staged)
            if order.compacts:
                rewriter.compact()
            manifest.ordered, waiting = frame.serial, []
        manifest.folded = frame.serial
    _fold(rewriter, waiting)
    manifest.tail = end
    rewriter.tidy()
    write_manifest(table, manifest)
    return rewriter


def settle_folder(table: Path) -> None:
    with changing(table):
        if manifest := read_manifest(table):
            settle(table, manifest)


def _close_last_file(live: Path) -> int:
    with locked(live / LOCK):
        number = last_file(live)
        if (last := live / str(number)).exists() and last.stat().st_size:
            (live / str(number := number + 1)).touch()
            make_durable(live)
    return number


def _fold(rewriter: Rewriter, frames: list[Frame]) -> None:
    manifest = rewriter.manifest
    if batches := [frame.events(manifest.columns) for frame in frames if frame.keys]:
        words = [pair for frame in frames for pair in frame.dictionaries(manifest)]
        if facts := rewriter.write([MemorySegment(batches, words, manifest.places)]):
            manifest.segments.append(facts)


if __name__ == "__main__":
    os.nice(10)  # scans come first
    try:
        settle_folder(Path(sys.argv[1]))
    except (MutoscopeError, OSError) as error:
        print(error)
        sys.exit(DAMAGED_STATUS if isinstance(error, Damaged) else 1)
