"""This process's place among a run's ranks, and the one snapshot that they all read."""

import os
from collections import Counter

import torch.distributed

from mutoscope.errors import MutoscopeError
from mutoscope.sequences import Table

_pinned = Counter[str]()


def place_in_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """As given, or as torch.distributed has it, or as torchrun's variables do."""
    if _has_group():
        found = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:
        found = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    rank, world_size = (
        found[0] if rank is None else rank,
        found[1] if world_size is None else world_size,
    )
    if not 0 <= rank < world_size:
        raise MutoscopeError(f"There is no rank {rank} in a world of {world_size}.")
    return rank, world_size


def agreed_token(table: Table, world_size: int) -> str:
    """That of the first rank to make this dataset. Ranks that pinned a live table at different
    moments would disagree on its rows. Unlike a broadcast, the group's store makes none wait."""
    is_shared = _has_group() and 1 < world_size == torch.distributed.get_world_size()
    if not is_shared or table._serial is not None:  # the caller has pinned it
        return table.token
    _pinned[name := f"mutoscope/{table._schema.identity}/{table.name}"] += 1
    store = torch.distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
    return store.compare_set(f"{name}/{_pinned[name]}", "", table.token).decode()


def _has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
