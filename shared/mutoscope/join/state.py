"""Where an epoch stands, and how a saved state finds that place again."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from xxhash import xxh3_64_hexdigest

from mutoscope.errors import MutoscopeError
from mutoscope.join.row_file import RowFile
from mutoscope.join.sampler import START, Progress, Sampler
from mutoscope.join.shuffles import Blocks
from mutoscope.protocol.ids import folded
from mutoscope.sequences.values import Ints, mixed

FORMAT = 2
EPOCH, STEP, TAKEN, BY_INDEX, IN_WORKERS = range(5)
MAX_WORKERS = 256
ANCHORS = 32


class EpochPosition:
    """Where an epoch stands. It lies in shared memory, so DataLoader's workers see it change.

    This process's pass began at `start`, and has got to the step `done`.
    """

    def __init__(self) -> None:
        self._shared = torch.zeros(5, dtype=torch.int64).share_memory_()
        self._has_resumed = torch.zeros(MAX_WORKERS, dtype=torch.bool).share_memory_()
        self._own_resume: Progress | None = None
        self.start, self.done = START, 0

    @property
    def epoch(self) -> int:
        return int(self._shared[EPOCH])

    def is_by_index(self, epoch: int) -> bool:
        """A state of format 1 began its epoch in a shuffle that took no notice of rows' ids."""
        return epoch == self.epoch and bool(self._shared[BY_INDEX])

    def move_to(self, epoch: int, start: Progress, by_index: bool = False) -> None:
        self._shared[EPOCH], self._shared[BY_INDEX] = epoch, by_index
        self.start, self.done = start, start.step
        if get_worker_info():  # torchdata's StatefulDataLoader restores each worker by itself
            self._own_resume = start
        else:
            self._shared[STEP], self._shared[TAKEN], self._shared[IN_WORKERS] = *start, 0
            self._has_resumed.zero_()

    def begin(self) -> tuple[int, int]:
        """This process's first step and its stride. Only the first pass resumes."""
        worker = get_worker_info()
        number, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        saved = Progress(*self._shared[[STEP, TAKEN]].tolist())
        self.start = self._own_resume or (START if self._has_resumed[number] else saved)
        self._has_resumed[number], self._own_resume, self.done = True, None, self.start.step
        self._shared[IN_WORKERS] = worker is not None
        return self.done + number, stride

    def progress(self, sampler: Sampler) -> Progress:
        if self._shared[IN_WORKERS] and not get_worker_info():
            raise MutoscopeError(
                "DataLoader's workers run ahead of training, so only you know the last batch that "
                "was used. Call state_dict(after=batch)."
            )
        return Progress(self.done, sampler.taken(self.done, self.start))


class Order:
    """A dataset's rows in each epoch's order, and what a state says of them.

    Rows with a `recipe`, a query or a split, are made anew for each run, and lose a forgotten
    user's. A state then finds its place by *anchors*: the last rows of the last users before it.
    """

    def __init__(
        self, rows: RowFile, group_by: str | None, recipe: str | None, **options: Any
    ) -> None:
        count = rows.count if rows.groups is None else len(rows.groups)
        blocks = Blocks.of(count, rows.user_count) if options["shuffle"] == "blocks" else None
        self._sampler = Sampler(count, blocks=blocks, **options)
        self._fingerprint = rows.fingerprint
        self._group_by = group_by and folded(group_by)
        self._recipe = recipe and xxh3_64_hexdigest(recipe.encode())
        if recipe:
            firsts = slice(None) if rows.groups is None else rows.groups.first_of(slice(None))
            users = np.array(rows.users[firsts])
            times = rows.column(0)[firsts] if rows.has_time else np.zeros_like(users)
            self._sampler = dataclasses.replace(self._sampler, ids=_ids(users, times), users=users)

    def sampler(self, by_index: bool = False) -> Sampler:
        return dataclasses.replace(self._sampler, ids=None) if by_index else self._sampler

    def state(self, epoch: int, progress: Progress, by_index: bool) -> dict[str, Any]:
        sampler = self._sampler
        has_anchors = sampler.ids is not None and not by_index
        return {
            "format": FORMAT,
            "epoch": epoch,
            **progress._asdict(),
            **{
                name: getattr(sampler, name)
                for name in ("rows", "batch_size", "world_size", "shuffle", "seed")
            },
            **({"blocks": list(sampler.blocks)} if sampler.blocks else {}),
            "group_by": self._group_by,
            "fingerprint": self._fingerprint,
            "recipe": self._recipe,
            "anchors": self._anchors(epoch, progress.taken) if has_anchors else None,
        }

    def check_options(self, state: Mapping[str, Any]) -> None:
        sampler, worker = self._sampler, get_worker_info()
        expected = {"shuffle": sampler.shuffle, "seed": sampler.seed, "group_by": self._group_by}
        if state.get("format") != 1:
            expected = {"format": FORMAT, **expected}
        if worker and worker.num_workers > 1:  # the workers' states are of different steps
            expected["world_size"] = sampler.world_size
        if state.get("world_size") == sampler.world_size:
            expected["batch_size"] = sampler.batch_size
        for name, ours in expected.items():
            if state.get(name) != ours:
                raise MutoscopeError(
                    f"The state has {name} = {state.get(name)}, and this dataset has {ours}."
                )

    def has_rows_of(self, state: Mapping[str, Any]) -> bool:
        fingerprint = state.get("fingerprint", self._fingerprint)
        return (state["rows"], fingerprint) == (self._sampler.rows, self._fingerprint)

    def find(self, state: Mapping[str, Any]) -> tuple[Progress, bool]:
        """Where the state resumes among these rows, and whether its epoch is shuffled by index."""
        step, by_index, rows = state["step"], state.get("anchors") is None, self._sampler.rows
        if "blocks" in state:  # fewer rows might be cut into other blocks
            self._sampler = dataclasses.replace(self._sampler, blocks=Blocks(*state["blocks"]))
        if state["format"] == 1:
            then = Sampler(state["rows"], state["batch_size"], state["world_size"], False, 0)
            state = {**state, "taken": then.taken(step), "recipe": self._recipe}
        if self.has_rows_of(state):
            return Progress(step, state["taken"]), by_index
        if not self._recipe or state["recipe"] != self._recipe or state["rows"] <= rows:
            raise MutoscopeError(
                f"The state is for other rows. It has rows = {state['rows']}, and this dataset has "
                f"{rows}{' that differ in their values or order' * (state['rows'] == rows)}. To "
                "begin on new rows, load no state."
            )
        worker = get_worker_info()
        is_findable = not by_index and not (worker and worker.num_workers > 1)
        taken = self._after(state["epoch"], state["anchors"]) if is_findable else None
        if taken is None:
            warnings.warn(
                f"{state['rows'] - rows:,} rows have gone since the state was saved, as a "
                "forgotten user's do. The others have moved up, so the rest of this epoch may "
                "repeat or miss some.",
                stacklevel=3,
            )
            taken = min(state["taken"], rows)
        return Progress(step, taken), by_index

    def _anchors(self, epoch: int, taken: int) -> list[str]:
        reach = ANCHORS
        while True:
            rows = self._sampler.at(epoch, np.arange(max(taken - reach, 0), taken))[::-1]
            _, lasts = np.unique(self._sampler.users[rows], return_index=True)
            if len(lasts) >= ANCHORS or reach >= taken:
                ids = np.asarray(self._sampler.ids)[rows[np.sort(lasts)[:ANCHORS]]]
                return [f"{each:x}" for each in ids.tolist()]
            reach *= 8

    def _after(self, epoch: int, anchors: list[str]) -> int | None:
        """The place after the last anchor that is left."""
        ids = np.asarray(self._sampler.ids)[self._sampler.at(epoch, np.arange(self._sampler.rows))]
        places = np.flatnonzero(np.isin(ids, [int(each, 16) for each in anchors]))
        if len(places):
            return int(places[-1]) + 1
        return 0 if len(anchors) < ANCHORS else None  # so few were all the users that had come


def _ids(users: Ints, times: Ints) -> Ints:
    """A hash of each row's user and time, and of how many such rows come before it."""
    hashes = mixed(mixed(users, users), np.ascontiguousarray(times))
    order = hashes.argsort(kind="stable")
    repeats = np.empty_like(order)
    repeats[order] = np.arange(len(order)) - hashes[order].searchsorted(hashes[order])
    return mixed(hashes, repeats)
