"""Columns are matched in any letter case."""

import unicodedata
from collections.abc import Sequence

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Column, Schema


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


def find_name(names: Sequence[str], wanted: str, owner: object) -> int:
    for index, name in enumerate(names):
        if name == wanted or folded(name) == folded(wanted):
            return index
    raise MutoscopeError(f"{owner} has no column {wanted!r}. It has: {', '.join(names)}.")


def find_column(schema: Schema, name: str) -> Column:
    names = [column.name for column in schema.columns]
    return schema.columns[find_name(names, name, f"The table {schema.table}")]
