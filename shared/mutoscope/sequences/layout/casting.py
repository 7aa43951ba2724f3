"""Stored values as those of another type. One that the other type cannot hold becomes missing."""

import numpy as np
import pyarrow as pa

from mutoscope.sequences.layout.columns import NUMBERS
from mutoscope.sequences.layout.segment import WORDS
from mutoscope.sequences.values import MISSING, Ints, distinct, is_integer, text_ids


def recast(values: Ints, kind: str, wanted: str, words: pa.RecordBatch | None = None) -> Ints:
    """Text needs its `words` to become numbers."""
    if kind == wanted:
        return values
    if (kind, wanted) == ("integer", "float"):
        return np.where(values == MISSING, MISSING, values.astype(np.float64).view(np.int64))
    if (kind, wanted) == ("float", "integer"):
        floats = values.view(np.float64)
        is_whole = (values != MISSING) & (floats == np.trunc(floats)) & (np.abs(floats) < 2.0**63)
        return np.where(is_whole, floats, MISSING).astype(np.int64)
    if kind in NUMBERS and wanted == "text":
        numbers = _present(values)
        return _mapped(values, numbers, text_ids(_spellings(numbers, kind)))
    if kind == "text" and wanted in NUMBERS and words:
        plain = words.filter(is_integer(words["text"])).sort_by("id")
        integers = _mapped(values, plain["id"].to_numpy(), plain["text"].cast("int64").to_numpy())
        return recast(integers, "integer", wanted)
    return np.full(len(values), MISSING)


def spelt(values: Ints, kind: str) -> pa.RecordBatch:
    """The words of numbers that have become text."""
    texts = _spellings(_present(values), kind)
    return pa.record_batch([text_ids(texts), texts], WORDS)


def _present(values: Ints) -> Ints:
    return distinct(values[values != MISSING])


def _spellings(numbers: Ints, kind: str) -> list[str]:
    if kind == "integer":
        return list(map(str, numbers.tolist()))
    return [str(int(x) if x.is_integer() else x) for x in numbers.view(np.float64).tolist()]


def _mapped(values: Ints, ascending: Ints, results: Ints) -> Ints:
    slots = ascending.searchsorted(values)
    is_known = np.append(ascending, MISSING)[slots] == values
    return np.where(is_known, np.append(results, MISSING)[slots], MISSING)
