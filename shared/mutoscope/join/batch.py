"""What a JoinedDataset yields."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import folded
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.history import items_of, typed
from mutoscope.sequences.values import MISSING, Ints, Lists, Values

Side = Literal["left", "right"]


@dataclass(frozen=True, eq=False)
class Tensors(Mapping[str, Tensor]):
    """Tensors by column, in any letter case. Row i is `offsets[i]:offsets[i + 1]` of each.

    Times are int64 microseconds, and text is int64 ids. `missing` has a mask for each column that
    can lack values, and `item_offsets` says where each list of a list column lies. Lists of a
    fixed size need none, as they are [events, size].
    """

    tensors: dict[str, Tensor]
    offsets: Tensor
    missing: dict[str, Tensor]
    item_offsets: dict[str, Tensor]

    @classmethod
    def _split(
        cls, columns: list[Column], values: list[Values], offsets: Ints, edges: list[int]
    ) -> list["Tensors"]:
        """One for the rows between each two of `edges`. They are views, and nothing is copied."""
        made = [
            cls({}, torch.from_numpy(offsets[start : end + 1] - offsets[start]), {}, {})
            for start, end in pairwise(edges)
        ]
        spans = list(pairwise(offsets[edges].tolist()))
        for column, stored in zip(columns, values, strict=True):
            cells = stored.lengths if isinstance(stored, Lists) else stored
            item_offsets = stored.offsets if isinstance(stored, Lists) and not column.size else None
            plain = Column("", "integer", has_missing=column.has_missing)
            array = typed(items_of(stored, column), plain if column.kind == "time" else column)
            for each, (start, end) in zip(made, spans, strict=True):
                if column.has_missing:
                    each.missing[column.name] = torch.from_numpy(cells[start:end] == MISSING)
                if item_offsets is not None:
                    own = item_offsets[start : end + 1]
                    each.item_offsets[column.name] = torch.from_numpy(own - own[0])
                    start, end = own[0], own[-1]
                each.tensors[column.name] = torch.from_numpy(array[start:end])
        return made

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            name = next((each for each in self.tensors if folded(each) == folded(name)), name)
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    def mask(self, length: int | None = None, side: Side = "left") -> Tensor:
        """[rows, length]: true where `padded` has an event."""
        return self._slots(length, side)[1]

    def padded(
        self, column: str | Tensor, length: int | None = None, side: Side = "left", value: float = 0
    ) -> Tensor:
        """[rows, length, ...], with padding on `side`. A longer history keeps its latest events.

        `column` is a name, or a tensor with an entry for each event.
        """
        if isinstance(column, str) and folded(column) in map(folded, self.item_offsets):
            raise MutoscopeError(
                f"{column} holds lists. Reshape it to an entry for each event first."
            )
        values = self[column] if isinstance(column, str) else column
        events, mask = self._slots(length, side)
        if not len(values):
            return values.new_full((*mask.shape, *values.shape[1:]), value)
        # Indexing by the mask would make the host wait for a GPU, to learn the result's size.
        mask = mask.view(*mask.shape, *[1] * (values.ndim - 1))
        return values[events.clamp_(0, len(values) - 1)].where(mask, values.new_full((), value))

    def _slots(self, length: int | None, side: Side) -> tuple[Tensor, Tensor]:
        if side not in ("left", "right"):
            raise MutoscopeError(f"`side` is 'left' or 'right', and got {side!r}.")
        if length is None:
            length = int(self.lengths.max()) if len(self.lengths) else 0
        ends = self.offsets[1:, None]
        starts = torch.maximum(self.offsets[:-1, None], ends - length)
        events = torch.arange(length, device=ends.device) + (
            ends - length if side == "left" else starts
        )
        return events, (events >= starts) & (events < ends)

    def _only(self, rows: Tensor) -> "Tensors":
        """`rows` is a mask."""
        events = rows.repeat_interleave(self.lengths)
        items = {k: events.repeat_interleave(v.diff()) for k, v in self.item_offsets.items()}
        return Tensors(
            {name: tensor[items.get(name, events)] for name, tensor in self.tensors.items()},
            _kept_offsets(self.offsets, rows),
            {name: mask[events] for name, mask in self.missing.items()},
            {name: _kept_offsets(each, events) for name, each in self.item_offsets.items()},
        )

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Tensors":
        tensors, missing, item_offsets = (
            {name: change(tensor) for name, tensor in each.items()}
            for each in (self.tensors, self.missing, self.item_offsets)
        )
        return Tensors(tensors, change(self.offsets), missing, item_offsets)


def _kept_offsets(offsets: Tensor, kept: Tensor) -> Tensor:
    return torch.cat([offsets[:1], offsets.diff()[kept].cumsum(0)])


@dataclass(frozen=True, eq=False)
class Batch:
    """`rows` has an entry for each row, and `history` and `targets` one for each event.

    With `group_by` there is a history for each group, and row i has `history_index[i]`.
    `histories` has the other tables' histories, by name.
    """

    rows: Tensors
    history: Tensors
    targets: Tensors | None
    epoch: int
    step: int
    history_index: Tensor | None = None
    histories: dict[str, Tensors] = dataclasses.field(default_factory=dict)
    _taken: int = 0  # how much of the epoch all ranks have had, with this step

    @property
    def offsets(self) -> Tensor:
        return self.history.offsets

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def _only(self, rows: Tensor) -> "Batch":
        """`rows` is a mask, which takes each group whole or not at all."""
        kept, index = rows, self.history_index
        if index is not None:
            kept = rows.new_zeros(len(self.history.lengths)).index_fill_(0, index[rows], True)
            index = kept.cumsum(0)[index[rows]] - 1
        return self._with_parts(self.rows._only(rows), index, lambda part: part._only(kept))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        index = None if self.history_index is None else change(self.history_index)
        return self._with_parts(self.rows._map(change), index, lambda part: part._map(change))

    def _with_parts(
        self, rows: Tensors, history_index: Tensor | None, change: Callable[[Tensors], Tensors]
    ) -> "Batch":
        return dataclasses.replace(
            self,
            rows=rows,
            history=change(self.history),
            targets=None if self.targets is None else change(self.targets),
            history_index=history_index,
            histories={name: change(part) for name, part in self.histories.items()},
        )
