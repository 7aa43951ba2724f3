"""Writes one table's shards again, as any number of shards. Every version and token survives."""

from functools import partial
from pathlib import Path

import msgspec

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.stream import Note
from mutoscope.sequences.layout.events import Events
from mutoscope.sequences.layout.manifest import Manifest, new_name, read_manifest
from mutoscope.sequences.layout.notes import add_note, hidden_keys, merged, read_notes
from mutoscope.sequences.reading.segment import Segment
from mutoscope.sequences.values import shards_of
from mutoscope.sequences.writing.build import Progress
from mutoscope.sequences.writing.repeats import carry_seen
from mutoscope.sequences.writing.rewriter import Rewriter
from mutoscope.sequences.writing.settling import settle


def rebuild(
    sources: list[Path], targets: list[Path], notes: Note, progress: Progress
) -> tuple[list[Manifest], int]:
    """No other writer may be at `sources`.

    Returns the new manifests, for the caller to write, and the serial that every source reached.
    """
    old = [settle(folder, _manifest(folder), progress).manifest for folder in sources]
    if sorted(m.shard for m in old) != [(n, len(old)) for n in range(len(old))]:
        found = ", ".join("{} of {}".format(*manifest.shard) for manifest in old)
        raise MutoscopeError(f"This needs each shard of {old[0].table} once, and got {found}.")
    if len({(m.identity, m.version) for m in old}) > 1:
        raise MutoscopeError(
            f"The shards of {old[0].table} are at different versions. Serve them until they agree."
        )
    notes, serial = merged(notes, *map(read_notes, sources)), max(m.folded for m in old)
    oldest, groups = max(m.oldest for m in old), dict[int | None, list[Segment]]()
    for folder, manifest in zip(sources, old, strict=True):
        for facts in (facts for facts in manifest.segments if (facts.until or oldest + 1) > oldest):
            groups.setdefault(facts.until, []).append(Segment(folder, facts))

    def own(shard: int, events: Events) -> Events:
        return events.only(shards_of(events.keys, len(targets)) == shard)

    made = []
    for shard, folder in enumerate(targets):
        manifest = msgspec.structs.replace(
            old[0], shard=(shard, len(targets)), oldest=oldest, live=new_name("live"), tail=0,
            folded=serial, ordered=min(m.ordered for m in old),
        )  # fmt: skip
        rewriter = Rewriter(folder, manifest, hidden_keys(notes), progress)
        written = [rewriter.write(group, partial(own, shard)) for group in groups.values()]
        manifest.segments = [facts for facts in written if facts]
        add_note(folder, notes)
        carry_seen([f / m.live for f, m in zip(sources, old, strict=True)], folder / manifest.live)
        made.append(manifest)
    return made, min(m.folded for m in old)


def _manifest(folder: Path) -> Manifest:
    if (manifest := read_manifest(folder)) is None:
        raise MutoscopeError(f"{folder.parent} lacks the table {folder.name}, which others have.")
    return manifest
