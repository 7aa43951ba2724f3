"""Turns a file's column of users into their ids."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mutoscope.protocol import spellings
from mutoscope.protocol.ids import SUSPECT, read_user
from mutoscope.sequences.sources.cells import Flags, as_integers, flags, matches, native_kind, plain
from mutoscope.sequences.sources.column_parser import Converted
from mutoscope.sequences.values import MISSING, Ints, is_integer, text_ids, user_ids

Held = Callable[[Ints], Flags]
"""Which of these ids are users of the table, or were until they were forgotten."""


def convert_users(values: pa.Array, as_written: bool, held: Held | None) -> Converted:
    values = plain(values)
    if native_kind(values.type) == "float":  # what pandas makes of integers with a gap
        values = as_integers(values)
    if native_kind(values.type) == "integer":
        ids = values.cast(pa.int64()).fill_null(0).to_numpy()
        if MISSING not in ids:
            return Converted(ids, flags(values.is_null()))
    encoded = values.cast(pa.large_string()).dictionary_encode()
    names, slots = encoded.dictionary, encoded.indices.fill_null(-1).to_numpy()
    names, bad = (names, flags(pc.equal(names, ""))) if as_written else _read(names, held)
    ids = user_ids(names)
    words = pa.record_batch({"id": ids, "text": names}).filter(pc.invert(is_integer(names)))
    return Converted(np.append(ids, 0)[slots], np.append(bad, True)[slots], words)


def user_cause(text: str, column: str, is_float: bool) -> str:
    """Why `convert_users` found this value bad."""
    try:
        read_user(float(text) if is_float else text)
    except ValueError as error:
        advice = "" if is_float else f". If it is a name, pass --type {column}=text"
        return f"{error}{advice}"
    return spellings.ROUNDED


def _read(names: pa.Array, held: Held | None) -> tuple[pa.Array, Flags]:
    """Each name as it is stored, and whether it is no id."""
    bad, is_suspect = np.zeros(len(names), bool), matches(names, SUSPECT)
    if not len(suspects := np.flatnonzero(is_suspect)):
        return names, bad
    written = names.take(suspects)
    # pandas' own spelling is by far the most usual, so Arrow reads that one.
    meant = pc.utf8_slice_codeunits(written, 0, -2).to_numpy(zero_copy_only=False)
    others = np.flatnonzero(~matches(written, r"^-?[1-9]\d{0,14}\.0$"))
    for index, name in zip(others, written.take(others).to_pylist(), strict=True):
        try:
            meant[index] = str(read_user(name))
        except ValueError:
            meant[index], bad[suspects[index]] = name, True
    stored = pa.array(meant, names.type)
    if held:  # a table that knows someone as 17.0 keeps their events together, or keeps them out
        stored = pc.if_else(held(text_ids(written.to_pylist())), written, stored)
    return pc.replace_with_mask(names, pa.array(is_suspect), stored), bad
