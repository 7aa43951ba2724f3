"""Writes one table's shards again, as any number of shards. Every version and token survives."""

from functools import partial
from pathlib import Path

import msgspec

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.stream import Tombstones
from mutoscope.sequences.compaction.compactor import Compactor
from mutoscope.sequences.compaction.flush import flush
from mutoscope.sequences.events import Events
from mutoscope.sequences.files import new_name
from mutoscope.sequences.log.writer import carry_seen
from mutoscope.sequences.manifest import Manifest, read_manifest
from mutoscope.sequences.progress import Progress
from mutoscope.sequences.segment.reader import Segment
from mutoscope.sequences.tombstones import add_tombstones, hidden_keys, read_tombstones, union
from mutoscope.sequences.values import shards_of


def rebuild(
    sources: list[Path], targets: list[Path], tombstones: Tombstones, progress: Progress
) -> tuple[list[Manifest], int]:
    """No other writer may be at `sources`.

    Returns the new manifests, for the caller to write, and the serial that every source reached.
    """
    old = [flush(folder, _manifest(folder), progress).manifest for folder in sources]
    if sorted(m.shard for m in old) != [(n, len(old)) for n in range(len(old))]:
        found = ", ".join("{} of {}".format(*manifest.shard) for manifest in old)
        raise MutoscopeError(f"This needs each shard of {old[0].table} once, and got {found}.")
    if len({(m.identity, m.version) for m in old}) > 1:
        raise MutoscopeError(
            f"The shards of {old[0].table} are at different versions. Serve them until they agree."
        )
    tombstones, serial = (
        union(tombstones, *map(read_tombstones, sources)),
        max(m.flushed for m in old),
    )
    oldest, groups = max(m.oldest for m in old), dict[int | None, list[Segment]]()
    for folder, manifest in zip(sources, old, strict=True):
        for meta in (meta for meta in manifest.segments if (meta.until or oldest + 1) > oldest):
            groups.setdefault(meta.until, []).append(Segment(folder, meta))

    def own(shard: int, events: Events) -> Events:
        return events.only(shards_of(events.keys, len(targets)) == shard)

    made = []
    for shard, folder in enumerate(targets):
        manifest = msgspec.structs.replace(
            old[0], shard=(shard, len(targets)), oldest=oldest, live=new_name("live"), log_number=0,
            flushed=serial, last_command=min(m.last_command for m in old),
        )  # fmt: skip
        compactor = Compactor(folder, manifest, hidden_keys(tombstones), progress)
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
