"""The words that a prompt is made of: their classes, and the names of the motions."""

import re
import tomllib
from pathlib import Path

_LISTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
CLASSES = {name: frozenset(listed.split()) for name, listed in _LISTS.items()}

# In the order of the reader's outputs, which the weights fix.
MOTIONS = (
    "zoom_in", "zoom_out", "pan_left", "pan_right", "tilt_up", "tilt_down", "roll_clockwise",
    "roll_anticlockwise", "parallax", "dolly_zoom", "shake", "breathe", "sway", "bounce", "ripple",
    "drift_left", "drift_right", "swirl",
)  # fmt: skip

# The names that leave no doubt. The reader knows many more, but also finds motions where none is.
NAMES = {
    "dolly": r"dolly[ -]?zoom\w*|vertigo",
    "zoom": r"zoom\w*|(?:push|pull|doll[yi])\w*(?=[ -](?:in|out|back|away)\b)",
    "pan": r"pan(?:s|ning)?",
    "tilt": r"tilt\w*",
    "roll": r"rotat\w+|roll\w*(?= (?:anti|counter|clock|left|right)|\W*$)",
    "parallax": r"parallax|orbit\w*",
    "shake": r"shak(?:e|es|ing|y)|jitter\w*",
    "breathe": r"breath(?:e|es|ing)|puls\w+",
    "sway": r"sway\w*",
    "bounce": r"bounc\w+",
    "ripple": r"rippl\w+",
    "drift": r"drift\w*",
    "swirl": r"swirl\w*",
}
MANNERS = ("slow", "fast", "quick", "subtle", "gentle", "slight", "strong", "dramatic")
OF_CAMERA = ("zoom", "pan", "tilt", "roll", "parallax", "shake")
OF_SUBJECT = ("breathe", "sway", "bounce")
OF_BACKGROUND = ("drift", "dolly")
BENDING = ("ripple", "swirl")
DIRECTED = ("zoom_in", "zoom_out", "pan_left", "pan_right", "tilt_up", "tilt_down")
ADVERB_OR_NUMBER = re.compile(r"(?!\w*fly$)\w{3,}ly$|\d")
ANY_NAME = "|".join(NAMES.values())
WAYS = r"in|out|back|away|left|right|up|down|(?:anti|counter)?[ -]?clockwise"
NAMED = re.compile(
    r"\b(?:" + "|".join(f"(?P<{family}>{name})" for family, name in NAMES.items()) + ")"
    rf"(?:[ -](?:to the |to )?(?P<way>{WAYS})(?:wards?)?)?\b",
    re.IGNORECASE,
)


def motion_named(named: re.Match[str]) -> str:
    """A match of NAMED as a motion, or as a family of them if it gives no direction."""
    name = next(name for name in NAMES if named[name])
    way = (named["way"] or "").lower()
    if name == "roll" and way.endswith(("clockwise", "left", "right")):
        return "roll_clockwise" if way in ("clockwise", "right") else "roll_anticlockwise"
    motion = f"{name}_{'out' if way in ('back', 'away') else way}"
    return motion if motion in (*DIRECTED, "drift_left", "drift_right") else name


def family(motion: str) -> str:
    """`zoom` for `zoom_in` and `zoom_out`."""
    return motion.partition("_")[0]


def words_of(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def stems(word: str) -> set[str]:
    """The word, and all that it could be an inflection of."""
    found = {word}
    for ending in ("s", "es", "ing"):
        if word.endswith(ending) and len(stem := word.removesuffix(ending)) > 1:
            found |= {stem, f"{stem}e", stem[:-1]} if ending == "ing" else {stem}
    return found | {re.sub(r"ies$", "y", word)}


def is_in(word: str, *classes: str) -> bool:
    return any(not CLASSES[name].isdisjoint(stems(word)) for name in classes)


def is_small(word: str) -> bool:
    """A word of grammar, and no name of a thing or a deed."""
    return any(word in CLASSES[name] for name in ("determiners", "prepositions", "objects"))


def is_filler(word: str) -> bool:
    return is_small(word) or is_in(word, "fillers") or bool(ADVERB_OR_NUMBER.match(word))


def is_manner(word: str) -> bool:
    return is_filler(word) and (word.endswith("ly") or word in MANNERS)


def is_noun_in(word: str, name: str) -> bool:
    """As `is_in`, but "heading" is no head."""
    return word in CLASSES[name] or (not word.endswith("ing") and is_in(word, name))


def is_plural(word: str) -> bool:
    return word in ("people", "men", "women", "children") or bool(re.search(r"\w[^sui]s$", word))
