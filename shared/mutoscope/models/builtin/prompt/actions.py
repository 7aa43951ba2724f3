"""Tells a clause that asks for something to happen from one that only describes.

The reader cannot: to it, "the dog runs", "my dog in the park" and "thank you" are all no motion.
"""

import re
from collections.abc import Container

from mutoscope.models.builtin.prompt.words import (
    CLASSES,
    is_filler,
    is_in,
    is_plural,
    is_small,
    stems,
)

CAUSATIVES = ("make", "have", "let", "give", "get")
# How a comparison, a purpose or a manner starts: "as if", "for my site", "without rushing".
ASIDES = ("like", "if", "though", "for", "much", "well", "without", "not")
A_CAPTION = re.compile(r"\b(?:this is|here is|here s|(?:photo|picture|pic|image|portrait) of)\b")
A_MOOD = re.compile(r"\w+(?:y|ing|ic|al|ful|ous|ive|ish|less|ant|ent|ate)")
# Fillers, but for after a noun: "move slowly" is a manner, and "the car moves" an action.
LIGHT_VERBS = ("moves", "moving", "goes", "going", "gets", "looks", "looking", "makes")
PARTICLES = ("up", "down", "off", "out", "away", "over", "into")


def asks_for_action(words: list[str], english: Container[str]) -> bool:
    """`english` says which words exist, and so which can be verbs."""
    words = words[: words.index("for")] if "for" in words[1:] else words
    content = [word for word in words if not is_filler(word)]
    if not content or is_aside(words):
        return False
    if not any(re.search("[a-z]", word) for word in content):
        return True  # in another script, so there is no telling
    lead = words[: words.index(content[0])]
    if any(word in CAUSATIVES for word in (*lead, content[0])):
        # "Make it dreamy" gives a mood, and "make it snow" an action.
        is_mood = "it" in lead and all(map(A_MOOD.fullmatch, content))
        return not is_mood and content[-1] not in CAUSATIVES
    return has_verb(words, english)


def is_aside(words: list[str]) -> bool:
    if not words or words[0] in ASIDES or words[:2] in (["we", "can"], ["i", "can"]):
        return True
    return bool(A_CAPTION.search(" ".join(words))) and {*words}.isdisjoint(CAUSATIVES)


def has_verb(words: list[str], english: Container[str]) -> bool:
    is_first, is_in_phrase = True, False
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        if word == "like" or (is_first and is_in(word, "directions")):
            return False
        if is_in(word, "statives"):
            is_first = False
            continue
        follows_noun = bool(before) and (not is_filler(before) or before == "lights")
        is_light = word in LIGHT_VERBS or (word == "move" and is_plural(before))
        if is_light and follows_noun and not is_in_phrase:
            return after not in ("good", "great", "nice", "like")
        if is_filler(word) or word in CLASSES["pronouns"]:
            is_in_phrase |= word in CLASSES["prepositions"] and word != "to"
            is_first &= word not in CLASSES["determiners"] and not is_in_phrase
            continue
        if before in (*CLASSES["pronouns"], "should"):
            return word not in ("has", "have", "was", "were")
        if is_first and is_in(word, "edits") and after:
            return True
        if _is_gerund(word):
            # In "the sleeping cat" it only says which cat.
            if is_first or follows_noun or before in ("is", "are") or not after:
                return True
        elif _can_be_verb(word, english):
            has_object = after in CLASSES["determiners"] or after in CLASSES["objects"]
            has_particle = after in PARTICLES
            if is_plural(word):
                is_doing = follows_noun and not is_in_phrase and not is_plural(before)
                if has_object or is_doing or (is_first and not after):
                    return True
            elif is_first:
                if has_object or has_particle or not after:
                    return True
            elif before in ("to", "can") or (follows_noun and is_plural(before)):
                return True
        is_first = False
    return False


def _is_gerund(word: str) -> bool:
    return len(word) > 4 and word.endswith("ing") and not is_in(word, "not_verbs")


def _can_be_verb(word: str, english: Container[str]) -> bool:
    if is_small(word) or is_in(word, "statives") or word in CLASSES["not_verbs"]:
        return False
    roots = {root for stem in stems(word) for root in (stem, stem.rstrip("e"), stem + stem[-1])}
    return any(f"{root}ing" in english or f"{root}ed" in english for root in roots)
