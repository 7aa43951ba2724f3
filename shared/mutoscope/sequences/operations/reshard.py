"""Rebuilds a stopped store's folders as another number of shards."""

from contextlib import ExitStack
from pathlib import Path

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.stream import Tombstones
from mutoscope.sequences.compaction.rebuild import rebuild
from mutoscope.sequences.manifest import names_with_dropped, write_manifest
from mutoscope.sequences.progress import Progress, quietly
from mutoscope.sequences.scan.snapshot import TableCache
from mutoscope.sequences.write_lock import write_lock


def reshard(
    sources: list[list[Path]], targets: list[Path], progress: Progress = quietly
) -> list[str]:
    """`sources` has the folders of each old shard's replicas. Returns the names of the tables."""
    for folder in targets:
        if names_with_dropped(folder):
            raise MutoscopeError(f"{folder} has tables already. Give each shard an empty folder.")
    folders = [folder for replicas in sources for folder in replicas]
    if len({folder.resolve() for folder in folders + targets}) < len(folders + targets):
        raise MutoscopeError("Name each folder once.")
    names = sorted({name for folder in folders for name in names_with_dropped(folder)})
    if not names:
        raise MutoscopeError(f"There are no tables in {', '.join(map(str, folders))}.")
    tables = []
    for name in names:
        old = [max((folder / name for folder in replicas), key=_how_far) for replicas in sources]
        new = [folder / name for folder in targets]
        with ExitStack() as locks:
            for folder in old + new:
                locks.enter_context(write_lock(folder, progress))
            made, serial = rebuild(old, new, Tombstones(), progress)
            if serial != made[0].flushed:
                raise MutoscopeError(
                    f"The shards of {name} have not read equally far in its stream. Serve them for "
                    "a moment with no events arriving, and stop them again."
                )
            for manifest, folder in zip(made, new, strict=True):
                write_manifest(folder, manifest)
        tables += [] if made[0].dropped else [name]
    return tables


def _how_far(table: Path) -> tuple[str, int, int, int]:
    if state := TableCache(table).state():
        return state.manifest.identity, state.serial, state.manifest.version, len(state.hidden)
    return "", 0, 0, 0
