"""Looks a column's values up in a table keyed by them, as that table stood at the time."""

import msgspec
import numpy as np

from mutoscope.errors import MutoscopeError
from mutoscope.join.tables import Events, Selection
from mutoscope.protocol.ids import folded
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.events import chained
from mutoscope.sequences.values import MISSING, NOTHING, Ints, Lists, Values, take

KEYS_A_SCAN = 100_000


class Features:
    """A part that has the column `key` gains a column `KEY.NAME` for each of the table's."""

    def __init__(self, key: str, selection: Selection) -> None:
        self.key, self.table, self._where = key, selection.table, selection.where
        usual = [name for name in self.table.columns if name != self.table.time_column]
        wanted = usual if selection.columns is None else selection.columns
        scan = self.table._request(1, wanted, selection.where)
        self._names = scan.columns
        self._columns = [
            msgspec.structs.replace(column, name=f"{key}.{column.name}", has_missing=True)
            for column in self.table._columns_of(scan)
        ]

    def find_key(self, columns: list[Column]) -> int | None:
        names = [folded(column.name) for column in columns]
        if folded(self.key) not in names:
            return None
        column = columns[index := names.index(folded(self.key))]
        if column.type not in ("integer", "text", "empty"):
            raise MutoscopeError(
                f"`features` looks up integers or text, and {column.name} is {column.type}."
            )
        for taken in (each.name for each in self._columns if folded(each.name) in names):
            raise MutoscopeError(f"`features` would add a column {taken}, and there is one.")
        return index

    def added_to(self, parts: dict[str, Events]) -> dict[str, Events]:
        """The parts that have the key. Each of their events is looked up at its `times`."""
        places = {name: self.find_key(part.columns) for name, part in parts.items()}
        keys = {k: np.asarray(parts[k].values[v]) for k, v in places.items() if v is not None}
        times = None if self.table.is_static else [np.asarray(parts[name].times) for name in keys]
        found, slots = self._look_up(
            np.concatenate(list(keys.values())), None if times is None else np.concatenate(times)
        )
        each_own = np.split(slots, np.cumsum([len(each) for each in keys.values()])[:-1])
        return {
            name: parts[name]._replace(
                columns=parts[name].columns + self._columns,
                values=parts[name].values + [take(values, own) for values in found],
            )
            for name, own in zip(keys, each_own, strict=True)
        }

    def _look_up(self, keys: Ints, times: Ints | None) -> tuple[list[Values], Ints]:
        """Each column's values, the last of them a missing one, and which of them each key has."""
        order = keys.argsort() if times is None else np.lexsort((times, keys))
        is_new = np.ones(len(keys), bool)
        is_new[1:] = np.any([np.diff(each[order]) for each in (keys, times) if each is not None], 0)
        firsts = order[is_new]
        scans = [
            self.table.scan(
                keys[some],
                before=None if times is None else times[some].view("datetime64[us]"),
                last=1,
                columns=self._names,
                where=self._where,
            )
            for some in np.array_split(firsts, len(firsts) // KEYS_A_SCAN + 1)
        ]
        is_found = np.concatenate([np.diff(scan.offsets) for scan in scans]) > 0
        slots = np.empty(len(keys), np.int64)
        slots[order] = np.where(is_found, is_found.cumsum() - 1, is_found.sum())[
            is_new.cumsum() - 1
        ]
        values = zip(*(scan._values for scan in scans), strict=True)
        return [chained([*each, _missing_like(each[0])]) for each in values], slots


def _missing_like(values: Values) -> Values:
    missing = np.array([MISSING])
    return Lists(missing, NOTHING) if isinstance(values, Lists) else missing
