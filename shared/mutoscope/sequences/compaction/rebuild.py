"""Writes one table's shards again, as any number of shards. Every version and token survives."""

from functools import partial
from pathlib import Path

import msgspec

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.stream import Tombstones
from mutoscope.sequences.compaction.compactor import Compactor
from mutoscope.sequences.compaction.flush import flush
from mutoscope.sequences.compaction.tallies import TalliesBuilder, expiring, forgotten_in
from mutoscope.sequences.events import Events
from mutoscope.sequences.files import new_name
from mutoscope.sequences.log.writer import carry_seen
from mutoscope.sequences.manifest import NO_BASELINE, Manifest, read_manifest
from mutoscope.sequences.progress import Progress
from mutoscope.sequences.segment.reader import Segment
from mutoscope.sequences.tombstones import (
    add_tombstones,
    hidden_keys,
    read_tombstones,
    union,
    unnumbered_keys,
)
from mutoscope.sequences.values import shards_of


def rebuild(
    sources: list[Path], targets: list[Path], tombstones: Tombstones, progress: Progress
) -> tuple[list[Manifest], int]:
    """No other writer may be at `sources`.

    Returns the new manifests, for the caller to write, and the serial that every source reached.
    """
    tombstones = union(tombstones, *map(read_tombstones, sources))
    # The first shard gets all the tallies, as a read adds up every shard's.
    tallies = TalliesBuilder(targets[0], unnumbered_keys(tombstones))
    if not any((meta := _manifest(folder).tallies) and meta.has_order for folder in sources):
        tallies.keep_order(sources)
    old = [flush(folder, _manifest(folder), progress).manifest for folder in sources]
    if sorted(m.shard for m in old) != [(n, len(old)) for n in range(len(old))]:
        found = ", ".join("{} of {}".format(*manifest.shard) for manifest in old)
        raise MutoscopeError(f"This needs each shard of {old[0].table} once, and got {found}.")
    if len({(m.identity, m.version) for m in old}) > 1:
        raise MutoscopeError(
            f"The shards of {old[0].table} are at different versions. Serve them until they agree."
        )
    serial, hidden = max(m.flushed for m in old), hidden_keys(tombstones)
    oldest, groups = max(m.oldest for m in old), dict[int | None, list[Segment]]()
    for folder, manifest in zip(sources, old, strict=True):
        kept = [Segment(folder, m) for m in manifest.segments if (m.until or oldest + 1) > oldest]
        for segment in kept:
            groups.setdefault(segment.meta.until, []).append(segment)
        tallies.carry(folder, manifest.tallies)
        tallies.add(expiring(folder, manifest, oldest))
        tallies.add(forgotten_in(msgspec.structs.replace(manifest, oldest=oldest), kept, hidden))

    def own(shard: int, events: Events) -> Events:
        return events.only(shards_of(events.keys, len(targets)) == shard)

    made = []
    for shard, folder in enumerate(targets):
        manifest = msgspec.structs.replace(
            old[0], shard=(shard, len(targets)), oldest=oldest, live=new_name("live"), log_number=0,
            flushed=serial, last_command=min(m.last_command for m in old),
            baseline=max(m.baseline or NO_BASELINE for m in old),
            tallies=None if shard else tallies.finish(),
        )  # fmt: skip
        compactor = Compactor(folder, manifest, hidden, progress)
        written = [compactor.write(group, partial(own, shard)) for group in groups.values()]
        manifest.segments = [meta for meta in written if meta]
        add_tombstones(folder, tombstones)
        carry_seen([f / m.live for f, m in zip(sources, old, strict=True)], folder / manifest.live)
        made.append(manifest)
    return made, min(m.flushed for m in old)


def _manifest(folder: Path) -> Manifest:
    if (manifest := read_manifest(folder)) is None:
        raise MutoscopeError(f"{folder.parent} lacks the table {folder.name}, which others have.")
    return manifest
