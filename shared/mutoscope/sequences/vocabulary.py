"""A column's values at one version, numbered densely, for an embedding table."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mutoscope.protocol.sequences import Column
from mutoscope.sequences.asking import as_users
from mutoscope.sequences.files.values import float_bits
from mutoscope.sequences.layout.ids import Ints, text_ids


class Vocabulary:
    """`values` is ascending, so `values[index]` undoes `indices`."""

    def __init__(
        self, column: Column, ids: Ints, values: NDArray[Any], is_users: bool = False
    ) -> None:
        order = values.argsort()
        self.values = values[order]
        self._kind, self._is_users = column.kind, is_users
        self._ids, self._indices = ids, order.argsort()

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        return self.values[index]

    def indices(self, values: Any, unknown: int = -1) -> Any:
        """Takes values, or the ids of text, in any shape. A tensor gives a tensor."""
        is_tensor = hasattr(values, "new_tensor")
        array = np.asarray(values.cpu() if is_tensor else values)
        if self._is_users:
            ids = as_users(array.ravel()).reshape(array.shape)
        elif array.dtype.kind in "OUT" and self._kind == "text":
            ids = text_ids(map(str, array.ravel())).reshape(array.shape)
        elif self._kind == "float":
            ids = float_bits(array.astype(np.float64))
        else:
            ids = array.astype("datetime64[us]" if self._kind == "time" else np.int64).view(
                np.int64
            )
        found = np.full(ids.shape, unknown)
        if len(self):
            slots = self._ids.searchsorted(ids).clip(max=len(self) - 1)
            found = np.where(self._ids[slots] == ids, self._indices[slots], found)
        return values.long().new_tensor(found) if is_tensor else found[()]
