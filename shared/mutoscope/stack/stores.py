"""Where a stack's stores keep their folders.

DIR/store             the first replica of an unsharded store
DIR/shards-N/I.R      replica R of shard I, otherwise
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mutoscope.durability import make_durable
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.urls import local_folder
from mutoscope.stack import credentials
from mutoscope.stack.stack_file import STORE, lock_folder


def store_folder(data: Path, shard: int, shards: int, replica: int) -> Path:
    is_plain = (shards, replica) == (1, 0)
    return data / STORE if is_plain else data / f"shards-{shards}" / f"{shard}.{replica}"


def stack_of(store: Path) -> Path | None:
    """The stack's folder, if this is that of one of its stores, or the stack's own."""
    for folder in (store.absolute(), store.resolve()):  # either may be the link to the other
        around = [folder]
        if folder.name == STORE or folder.match("shards-[0-9]*"):
            around.append(folder.parent)
        elif folder.parent.match("shards-[0-9]*"):
            around.append(folder.parents[1])
        for data in around:
            if (data / credentials.NAME).exists() and (data / "jetstream").is_dir():
                return data
    return None


def stored_layout(data: Path) -> tuple[int, int] | None:
    """The shards and the replicas that the folders with tables in them are of."""
    local_folder(data, "a stack")
    found = {(1, 0)} if any(data.glob(f"{STORE}/*/manifest.json")) else set()
    for path in data.glob("shards-[0-9]*/[0-9]*.[0-9]*/*/manifest.json"):
        found.add(
            (int(path.parents[2].name.removeprefix("shards-")), int(path.parents[1].suffix[1:]))
        )
    if len(counts := {shards for shards, _ in found}) > 1:
        raise MutoscopeError(
            f"{data} has tables for {' and for '.join(map(str, sorted(counts)))} shards, as an "
            "interrupted `events reshard` leaves it. The newer folder is whole: remove the older."
        )
    return (counts.pop(), max(replica for _, replica in found) + 1) if found else None


def choose_layout(data: Path, shards: int | None, replicas: int | None) -> tuple[int, int]:
    stored = stored_layout(data)
    old_shards, old_replicas = stored or (1, 1)
    if stored and shards not in (None, old_shards):
        raise MutoscopeError(
            f"The store in {data} has {old_shards} shard(s). To change that, run: mutoscope events "
            f"reshard --data {data} --shards {shards}"
        )
    if replicas is not None and replicas < old_replicas:
        raise MutoscopeError(
            f"The store in {data} has {old_replicas} replicas, and one that is left out would keep "
            f"forgotten users. Remove the folders shards-*/*.R with R from {replicas} on, first."
        )
    return shards or old_shards, replicas or old_replicas


@contextmanager
def resharding(data: Path, shards: int) -> Iterator[tuple[list[list[Path]], list[Path]]]:
    """Yields each old shard's folders and the new folders, and then swaps them."""
    if (stored := stored_layout(data)) is None:
        raise MutoscopeError(
            f"{data} has no tables. Start it with `mutoscope up --shards {shards}`."
        )
    if (count := stored[0]) == shards:
        raise MutoscopeError(f"The store in {data} has {shards} shard(s) already.")
    old = [[store_folder(data, n, count, r) for r in range(stored[1])] for n in range(count)]
    draft = data / "resharding"
    new = [store_folder(draft, n, shards, 0) for n in range(shards)]
    with lock_folder(data):
        try:
            shutil.rmtree(draft, ignore_errors=True)
            yield old, new
            (whole,) = draft.iterdir()
            shutil.rmtree(data / whole.name, ignore_errors=True)
            whole.rename(data / whole.name)
            make_durable(data / whole.name, data)  # before the old shards go
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        for folder in (old[0][0], data / f"shards-{count}"):
            shutil.rmtree(folder, ignore_errors=True)
