"""What a JoinedDataset yields."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import folded
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.history import items_of, typed
from mutoscope.sequences.values import MISSING, Ints, Lists, Values
from mutoscope.sequences.vocabulary import Vocabulary

if TYPE_CHECKING:
    from torchrec import KeyedJaggedTensor

Side = Literal["left", "right"]
Indices = Vocabulary | Tensor | None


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
    _id_columns: tuple[str, ...] = ()  # those of integers or of text

    @classmethod
    def _split(
        cls, columns: list[Column], values: list[Values], offsets: Ints, edges: list[int]
    ) -> list["Tensors"]:
        """One for the rows between each two of `edges`. They are views, and nothing is copied."""
        ids = tuple(column.name for column in columns if column.kind in ("integer", "text"))
        made = [
            cls({}, torch.from_numpy(offsets[start : end + 1] - offsets[start]), {}, {}, ids)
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
        return self.tensors[name if name in self.tensors else self._spelt(name)]

    def _spelt(self, name: str) -> str:
        return next((each for each in self.tensors if folded(each) == folded(name)), name)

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

    def to_keyed_jagged(
        self,
        columns: Sequence[str] | Mapping[str, Indices] | None = None,
        unknown: int | None = None,
    ) -> "KeyedJaggedTensor":
        """For TorchRec, with a key for each of `columns`: by default, all of integers or text.

        A mapping gives each key a vocabulary, or its indices ready made, or None to keep its ids.
        `unknown` is the index of a missing value, and of one that its vocabulary lacks.
        """
        try:
            from torchrec import KeyedJaggedTensor
        except ImportError as error:
            raise MutoscopeError(f"`to_keyed_jagged` needs TorchRec: {error}.") from error

        names = self._id_columns if columns is None else columns
        chosen: Mapping[str, Indices] = (
            names
            if isinstance(names, Mapping)
            else dict.fromkeys([names] if isinstance(names, str) else names)
        )
        if not chosen:
            raise MutoscopeError("`to_keyed_jagged` needs a column of integers or text.")
        jagged = [self._jagged(self._spelt(key), each, unknown) for key, each in chosen.items()]
        values, lengths = map(torch.cat, zip(*jagged, strict=True))
        return KeyedJaggedTensor(list(chosen), values, lengths=lengths, stride=len(self.lengths))

    def _jagged(self, name: str, indices: Indices, unknown: int | None) -> tuple[Tensor, Tensor]:
        """One key's values and each row's length. A row has the items of all its lists."""
        if isinstance(indices, Tensor):
            values, is_unknown = self._checked(name, indices), indices < 0
        elif name not in self.tensors:
            raise MutoscopeError(f"There is no column {name!r}, but only: {', '.join(self)}.")
        elif indices is not None:
            values = indices.indices(self[name])
            is_unknown = values < 0
        elif self[name].is_floating_point():
            raise MutoscopeError(f"{name} holds floats, so give it a vocabulary or its indices.")
        else:
            values, is_unknown = self[name], torch.zeros_like(self[name], dtype=torch.bool)
        ends, width = self.offsets, math.prod(values.shape[1:])
        if name in self.item_offsets:
            ends = self.item_offsets[name][ends]
        elif name in self.missing and not isinstance(indices, Tensor):
            is_unknown |= self.missing[name].view(-1, *[1] * (values.ndim - 1))
        # Leaving such a value out would put this key's events out of step with the others'.
        if unknown is None and is_unknown.any():
            raise MutoscopeError(
                f"{name} has values that are missing or have no index. Pass one as `unknown`."
            )
        return values.long().masked_fill(is_unknown, unknown or 0).flatten(), ends.diff() * width

    def _checked(self, name: str, indices: Tensor) -> Tensor:
        count = len(self[name]) if name in self.tensors else int(self.offsets[-1])
        if indices.is_floating_point() or indices.shape[:1] != (count,):
            raise MutoscopeError(
                f"The indices for {name} must be {count:,} integers, and are {indices.dtype} of "
                f"shape {list(indices.shape)}."
            )
        return indices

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
            self._id_columns,
        )


def _mapped(part: Any, change: Callable[[Tensor], Any]) -> Any:
    """A batch or a part of one, with every tensor in it changed."""
    if isinstance(part, Tensor):
        return change(part)
    if isinstance(part, Batch | Tensors):
        return dataclasses.replace(part, **_mapped(vars(part), change))
    if isinstance(part, dict):
        return {name: _mapped(each, change) for name, each in part.items()}
    return part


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
        return _mapped(self, lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return _mapped(self, Tensor.pin_memory)

    def record_stream(self, stream: torch.Stream) -> None:
        """Says that `stream` uses these tensors, which another stream copied to the device."""
        _mapped(self, lambda tensor: tensor.record_stream(stream))

    def _only(self, rows: Tensor) -> "Batch":
        """`rows` is a mask, which takes each group whole or not at all."""
        kept, index = rows, self.history_index
        if index is not None:
            kept = rows.new_zeros(len(self.history.lengths)).index_fill_(0, index[rows], True)
            index = kept.cumsum(0)[index[rows]] - 1
        return dataclasses.replace(
            self,
            rows=self.rows._only(rows),
            history=self.history._only(kept),
            targets=None if self.targets is None else self.targets._only(kept),
            history_index=index,
            histories={name: part._only(kept) for name, part in self.histories.items()},
        )
