"""Finds the motions in a prompt that asks for several, and when each of them plays."""

import re
from collections.abc import Callable
from functools import cache
from typing import TypeVar

MOST_MOTIONS, MOST_JOINS = 3, 6
JOIN = re.compile(
    r"(\s*[,;.]?\s*\b(?:and then|then|and also|while|whilst|as|with|plus"
    r"|and(?!\s+(?:down|up|out|in|forth|fro|left|right)\b))\b\s*|\s*[,;+&]\s*|\.\s+)",
    re.IGNORECASE,
)
# "Start at the left and move right" says where one motion begins.
A_ROUTE = re.compile(r"\b(?:start|begin)(?:s|n?ing)?\s+(?!by\b|with\b)", re.IGNORECASE)

T = TypeVar("T")
Read = Callable[[str], tuple[T, str | None]]
"""Gives a text's context, and the one motion that it asks for, if it does."""


def acts(prompt: str, read: Read[T]) -> list[list[T]]:
    """Acts play in turn, and an act's motions at once. Empty if the prompt cannot be performed."""
    read = cache(read)
    (whole, motion), pieces = read(prompt), JOIN.split(prompt.strip())
    alone = [[whole]] if motion else []
    if len(pieces) > 2 * MOST_JOINS + 1 or (motion and A_ROUTE.search(prompt)):
        return alone
    parts = _cut(pieces, read, MOST_MOTIONS) or [prompt]
    played: list[dict[str, T]] = [{}]
    for join, part in zip(["", *parts[1::2]], parts[::2], strict=True):
        played += [{}] if "then" in join.lower() else []
        played[-1][read(part)[1] or ""] = read(part)[0]
    # Zooming in and out at once would be a still. It is more likely a way to say a third thing.
    cancels = any(len({name.partition("_")[0] for name in act}) < len(act) for act in played)
    if cancels or len({name for act in played for name in act}) < 2:
        return alone
    return [list(act.values()) for act in played]


def _cut(pieces: list[str], read: Read[T], most: int) -> list[str] | None:
    """Cuts as early as it can, so that each part is a motion. Every second item is a join."""
    for at in range(1, len(pieces) if most > 1 else 0, 2):
        first = "".join(pieces[:at])
        if read(first)[1] and (rest := _cut(pieces[at + 1 :], read, most - 1)):
            return [first, pieces[at], *rest]
    return [last] if read(last := "".join(pieces))[1] else None
