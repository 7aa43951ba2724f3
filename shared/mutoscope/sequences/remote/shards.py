"""Splits a read over shards, and puts their answers together as if one store had given them."""

from typing import Protocol

import numpy as np
from msgspec.structs import replace
from numba import int64

from mutoscope.errors import MutoscopeError
from mutoscope.protocol import sequences as asks
from mutoscope.sequences.history import FORGOTTEN, SEEN, Arrays, unwrap, widen, wrap
from mutoscope.sequences.jit import kernel
from mutoscope.sequences.segment import blocks
from mutoscope.sequences.segment.blocks import Bytes
from mutoscope.sequences.values import (
    Ints,
    distinct,
    ints_of,
    offsets_of,
    reusable,
    shards_of,
    user_keys,
)


class Fan(Protocol):
    def __call__(self, requests: dict[int, asks.Read], needs_all: bool = True) -> list[Arrays]:
        """The answers in the order asked. Unless it `needs_all`, absent shards are left out."""


def answer(request: asks.Read, count: int, fan: Fan) -> Arrays:
    if isinstance(request, asks.Scan):
        return _scan(request, count, fan)
    everywhere: dict[int, asks.Read] = dict.fromkeys(range(count), request)
    match request:
        case asks.Describe():
            answers = fan(everywhere, needs_all=False) or fan(everywhere)
            return wrap(_common([unwrap(each, asks.Schema) for each in answers]))
        case asks.Tables():
            answers = fan(everywhere, needs_all=False) or fan(everywhere)
            return wrap(sorted({name for each in answers for name in unwrap(each, list[str])}))
        case asks.Words():
            return wrap(
                _words(fan(everywhere, needs_all=False), count) or _words(fan(everywhere), count)
            )
        case asks.Distinct():
            return {
                "values": distinct(np.concatenate([each["values"] for each in fan(everywhere)]))
            }
        case asks.Tally():
            answers = fan(everywhere)
            return {name: np.concatenate([each[name] for each in answers]) for name in answers[0]}
        case asks.Users():
            return {"users": np.concatenate([each["users"] for each in fan(everywhere)])}
    return wrap([unwrap(each, list[asks.Census])[0] for each in fan(everywhere)])


def _common(schemas: list[asks.Schema]) -> asks.Schema:
    """What every shard has, so that a load shows on all of them or on none."""
    newest = max(schema.identity for schema in schemas)
    schemas = [schema for schema in schemas if schema.identity == newest]
    least = min(schemas, key=lambda schema: schema.version)
    gaps = {column.name for schema in schemas for column in schema.columns if column.has_missing}
    return replace(
        least,
        columns=[replace(column, has_missing=column.name in gaps) for column in least.columns],
        serial=min(schema.serial for schema in schemas),
        oldest=max(schema.oldest for schema in schemas),
    )


def _words(answers: list[Arrays], count: int) -> list[str | None] | None:
    """None if an absent shard may know more."""
    found = zip(*(unwrap(each, list[str | None]) for each in answers), strict=True)
    words = [next((word for word in each if word is not None), None) for each in found]
    return words if len(answers) == count or None not in words else None


def _scan(scan: asks.Scan, count: int, fan: Fan) -> Arrays:
    owners = shards_of(user_keys(ints_of(scan.users)), count)
    involved = distinct(owners).tolist()
    if len(involved) == 1:
        return fan({involved[0]: scan})[0]
    if not involved or (scan.serial is None and scan.tokens is None):
        # One token must hold for the whole scan, so it reads as far as the slowest shard has come.
        empty = _some_of(scan, owners[:0])
        asked: dict[int, asks.Read] = dict.fromkeys(involved or range(count), empty)
        least = min(fan(asked, bool(involved)) or fan(asked), key=lambda each: each[SEEN][0])
        if not involved:
            return least
        scan = replace(scan, serial=int(least[SEEN][0]))
    rows = [np.flatnonzero(owners == shard) for shard in involved]
    answers = fan({shard: _some_of(scan, some) for shard, some in zip(involved, rows, strict=True)})
    merged: Arrays = {SEEN: np.max([each[SEEN] for each in answers], axis=0)}
    merged["offsets"] = _merged_offsets([each["offsets"] for each in answers], rows)
    if forgotten := [each[FORGOTTEN] for each in answers if FORGOTTEN in each]:
        merged[FORGOTTEN] = np.concatenate(forgotten)
    for name in answers[0].keys() - merged.keys():
        merged[name] = _interleaved(answers, name, rows)
    return merged


def _some_of(scan: asks.Scan, rows: Ints) -> asks.Scan:
    def some(packed: bytes, width: int = 1) -> bytes:
        if len(packed) != width * len(scan.users):
            raise MutoscopeError("A scan needs as many times, positions and tokens as users.")
        return ints_of(packed).reshape(-1, width)[rows].tobytes()

    return replace(
        scan,
        users=some(scan.users),
        after=some(scan.after),
        before=some(scan.before),
        position=scan.position and some(scan.position),
        tokens=scan.tokens and some(scan.tokens, 2),
    )


def _merged_offsets(offsets: list[Ints], rows: list[Ints]) -> Ints:
    lengths = np.empty(sum(map(len, rows)), np.int64)
    for own, some in zip(offsets, rows, strict=True):
        lengths[some] = np.diff(own)
    return offsets_of(lengths)


def _interleaved(answers: list[Arrays], name: str, rows: list[Ints]) -> Ints | Bytes:
    """Blocks stay packed if every shard's are, as none spans two scans."""
    offsets = [widen(each, "offsets") for each in answers]
    is_packed = all(each[name].dtype == np.uint8 for each in answers if each["offsets"][-1])
    if is_packed:
        values = [each[name].view(np.int64) for each in answers]
        offsets = list(map(_block_offsets, values, offsets))
    else:
        values = [widen(each, name) for each in answers]
    if f"{name}.lengths" in answers[0]:
        items = (offsets_of(each[f"{name}.lengths"].clip(min=0)) for each in answers)
        offsets = [each[at] for each, at in zip(items, offsets, strict=True)]
    merged = _merged_offsets(offsets, rows)
    out = reusable(merged[-1])
    for own, at, some in zip(values, offsets, rows, strict=True):
        _scatter(own, at, merged[some], out)
    return out.view(np.uint8) if is_packed and len(out) else out


@kernel
def _block_offsets(words: Ints, offsets: Ints) -> Ints:
    """Where each scan's blocks begin. Whoever decodes them checks them."""
    found, at, events = np.zeros(len(offsets), np.int64), 0, 0
    for scan in range(1, len(offsets)):
        while events < offsets[scan] and at + 3 <= len(words):
            _, _, width, _, colours, count = blocks.header(int64(words.ctypes.data) + 8 * at)
            at = min(at + max(blocks.size_bytes(width, colours, count) // 8, 3), len(words))
            events += count
        found[scan] = at
    return found


@kernel
def _scatter(values: Ints, offsets: Ints, starts: Ints, out: Ints) -> None:
    for scan, start in enumerate(starts):
        some = values[offsets[scan] : offsets[scan + 1]]
        target = out[start : start + len(some)]
        for i in range(len(target)):
            target[i] = some[i]
