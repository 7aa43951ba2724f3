"""Finds a column by its name, in any letter case."""

from collections.abc import Sequence

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import folded
from mutoscope.protocol.sequences import Column, Schema


def find_name(names: Sequence[str], wanted: str, owner: object) -> int:
    if wanted in names:
        return names.index(wanted)
    for index, name in enumerate(names):
        if folded(name) == folded(wanted):
            return index
    raise MutoscopeError(f"{owner} has no column {wanted!r}. It has: {', '.join(names)}.")


def find_column(schema: Schema, name: str) -> Column:
    columns = schema.columns[schema.is_static :]
    return columns[find_name([c.name for c in columns], name, f"The table {schema.table}")]
