"""Finds the stored column behind a name, for a version and for the tokens of earlier ones."""

import numpy as np
from msgspec.structs import replace

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.layout.columns import HIDDEN, folded_name, keyed, name_of
from mutoscope.sequences.layout.manifest import Manifest
from mutoscope.sequences.names import find_name
from mutoscope.sequences.values import NOTHING, Ints, distinct

Groups = dict[tuple[Column, ...], Ints]
"""Stored columns, and the scans that must read them if there are several such groups."""


class Columns:
    """One version's. Each is found by its name, and given with its key in place of that."""

    def __init__(self, manifest: Manifest, version: int) -> None:
        self._manifest, shape = manifest, manifest.shape_at(version)
        columns = shape.columns or []
        self._names = [column.name for column in columns]
        self._found = dict(zip(self._names, keyed(columns, shape.keys), strict=True))
        self._found |= {key: column for key, column in HIDDEN.items() if key in manifest.places}
        self._has_changed = any(v.keys or v.rollback_to for v in manifest.versions)

    def find(self, name: str) -> Column:
        if name not in self._found:
            name = self._names[find_name(self._names, name, f"The table {self._manifest.table}")]
        return self._found[name]

    def namesakes(self, name: str) -> list[str]:
        """The key of every column that has had this name. Text has the same ids in them all."""
        if (key := self.find(name).name) in HIDDEN:
            return [key]
        keys = (each for each in self._manifest.places if each not in HIDDEN)
        return [each for each in keys if folded_name(each) == folded_name(key)]

    def to_read(self, names: list[str], tokens: Ints | None) -> Groups:
        """A token reads the column that it saw, though another has taken that name since."""
        ours = tuple(map(self.find, names))
        if tokens is None or not self._has_changed:
            return {ours: NOTHING}
        groups: dict[tuple[Column, ...], list[int]] = {}
        versions = tokens[:, 0]
        for version in distinct(versions).tolist():
            shape = self._manifest.shape_at(version)
            seen = {folded_name(c.name): c for c in keyed(shape.columns or [], shape.keys)}
            found = (self._as_seen(c, seen.get(folded_name(c.name), c), version) for c in ours)
            groups.setdefault(tuple(found), []).append(version)
        return {found: np.flatnonzero(np.isin(versions, some)) for found, some in groups.items()}

    def _as_seen(self, ours: Column, seen: Column, version: int) -> Column:
        if ours.name in HIDDEN or "empty" in (ours.kind, seen.kind):
            return ours
        widens = seen.kind == "integer" and seen.is_list == ours.is_list
        if seen.type == ours.type or (widens and ours.kind == "float"):
            return replace(ours, name=seen.name)
        if widens and self._was_filled(ours.name, seen.name, version):
            return ours
        name = name_of(ours.name)
        raise MutoscopeError(
            f"A token saw version {version} of {self._manifest.table}, in which the column {name} "
            f"was {seen.type}. Here it is {ours.type}, so leave it out, or open the table at that "
            "token."
        )

    def _was_filled(self, key: str, source: str, version: int) -> bool:
        """Whether `key` took over the values of `source` after the last load of this version."""
        manifest = self._manifest
        last_load = next((n for n, each in manifest.lineage(version) if each.events), 0)
        return any(each.filled.get(key) == source for each in manifest.versions[last_load:])
