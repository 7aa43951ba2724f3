"""Finds where a prompt is more exact than the model can be: a place, a part or an amount."""

import re

from mutoscope.models.builtin.prompt.constraints import things_in
from mutoscope.models.builtin.prompt.words import (
    BENDING,
    OF_SUBJECT,
    family,
    is_in,
    is_noun_in,
    words_of,
)

OWNERS = ("her", "his", "its", "my", "their", "s")
PLACE = re.compile(
    r"\b(?:(?:top|bottom|upper|lower|far)[ -](?:left|right|half|edge|part|third)|corner"
    r"|(?:on|to|at|in|into|from|towards?) the (?:left|right|top|bottom|edge|background)"
    r"|the (?:left|right)[ -]\w+)\b"
)
PLACE_OF_A_SUBJECT = re.compile(
    r"\b(?:on|at) the (?:far )?(?:left|right)\b|\bthe (?:left|right) \w"
)
TARGET = re.compile(
    r"\b(?:in on|zoom\w*(?: in)?(?: \w+ly)? (?:on|onto|into|to|at|towards?))\s+(.+)"
)
AMOUNT = re.compile(
    r"\b\d+(?:\.\d+)? ?(?:[%\u00b0]|(?:x|percent|degrees?|secs?|seconds?|fps|times|px|pixels)\b)"
)


def names_a_target(text: str, motion: str) -> bool:
    """Whether a motion is told to happen at a place, or at a thing that may not be the subject."""
    kind, text = family(motion), re.sub(r"\blike\b.*", "", text)
    if kind in ("zoom", *BENDING) and PLACE.search(text):
        return True
    if kind in OF_SUBJECT and PLACE_OF_A_SUBJECT.search(text):
        return True
    if motion == "zoom_in" and (target := TARGET.search(text)):
        things = things_in(re.split(r"\b(?:for|of|like)\b", target[1])[0])
        is_central = any(is_in(word, "middle", "picture") for word in things)
        return not is_central and not all(is_in(word, "subject") for word in things)
    return False


def moves_a_part(text: str, motion: str) -> bool:
    """The reader takes hair in the wind for a sway or a ripple, which move far more than hair."""
    if family(motion) not in (*OF_SUBJECT, *BENDING, "shake"):
        return False
    # In "the girl in a red dress" and "like a silk scarf", the part is not what moves.
    mover = re.sub(r"\blike\b.*|\b(?:in|wearing|on|from|by) (?!her |his )(?:\w+ ?){1,3}", " ", text)
    words = words_of(mover)
    parts = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if is_noun_in(word, "parts") or (before in OWNERS and is_noun_in(word, "owned_parts"))
    ]
    if motion == "shake":
        return bool(parts) and not any(is_in(word, "camera") for word in words_of(text))
    return any(motion != "breathe" or word != "belly" for word in parts)
