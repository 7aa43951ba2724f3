"""Folds a table's tail into segments, and carries out the orders in it.

A store runs `python -m mutoscope.sequences.writing.settling` for a large table.
"""

import json
import os
import sys
from collections.abc import Iterator
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import msgspec

from mutoscope.errors import Damaged, MutoscopeError
from mutoscope.protocol.stream import Order
from mutoscope.sequences.layout.manifest import Change, Manifest, read_manifest, write_manifest
from mutoscope.sequences.layout.notes import hidden_keys, read_notes
from mutoscope.sequences.layout.sealed import locked, make_durable, write_sealed
from mutoscope.sequences.layout.tail import LAST_ORDER, LOCK, Frame, last_file, read_frames
from mutoscope.sequences.reading.memory import MemorySegment, contents_of
from mutoscope.sequences.reading.segment import Readable
from mutoscope.sequences.writing.build import Progress
from mutoscope.sequences.writing.change import changing, quietly
from mutoscope.sequences.writing.repeats import save_seen
from mutoscope.sequences.writing.rewriter import Rewriter


class Settled(NamedTuple):
    error: str | None = None
    is_damaged: bool = False


def settle(table: Path, manifest: Manifest, progress: Progress = quietly) -> Rewriter:
    """The caller holds the table's lock. Events go on arriving meanwhile, in a new file."""
    live = table / manifest.live
    end = _close_last_file(live) if live.exists() else manifest.tail
    # Read after the file is closed, as a forget is noted before its record is in the tail.
    rewriter = Rewriter(table, manifest, hidden_keys(read_notes(table)), progress)
    if end == manifest.tail:
        return rewriter
    make_durable(*(live / str(number) for number in range(manifest.tail, end)))
    waiting: list[Readable] = []
    for path, in_file in groupby(read_frames(live, manifest, end), key=itemgetter(1)):
        frames = [frame for frame, _, _ in in_file]
        save_seen(live, frames, int(path.name) + 1)
        for run in _between_orders(frames):
            batches, words = contents_of(run, manifest)
            if batches:  # a file at a time is in memory, however many have piled up
                waiting.append(MemorySegment(batches, words, manifest.places, bool(waiting)))
            if order := run[-1].order:
                _fold(rewriter, waiting)
                _carry_out(order, rewriter)
                manifest.ordered, waiting = run[-1].serial, []
        manifest.folded, manifest.cursor = frames[-1].serial, frames[-1].cursor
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


def _between_orders(frames: list[Frame]) -> Iterator[list[Frame]]:
    ends = [number for number, frame in enumerate(frames, 1) if frame.order]
    return (frames[a:b] for a, b in pairwise([0, *ends, len(frames)]) if a < b)


def _fold(rewriter: Rewriter, segments: list[Readable]) -> None:
    if segments and (facts := rewriter.write(segments)):
        rewriter.manifest.segments.append(facts)


def _carry_out(order: Order, rewriter: Rewriter) -> None:
    if order.change:
        change, manifest = msgspec.msgpack.decode(order.change, type=Change), rewriter.manifest
        if change.number == manifest.version + 1:
            write_sealed(rewriter.table / manifest.live / LAST_ORDER, Order(order.change))
        rewriter.apply(change, rewriter.table / change.staged)
    if order.compacts:
        rewriter.compact()


def serve() -> None:
    """Settles each folder that comes as a line of JSON, and answers with a line: a Settled."""
    os.nice(10)  # scans come first
    for line in sys.stdin:
        try:
            settle_folder(Path(json.loads(line)))
            settled = Settled()
        except (MutoscopeError, OSError) as error:
            settled = Settled(str(error), isinstance(error, Damaged))
        print(json.dumps(settled), flush=True)


if __name__ == "__main__":
    serve()
