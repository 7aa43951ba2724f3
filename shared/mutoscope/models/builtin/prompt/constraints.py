"""What a prompt forbids or holds still, and whether the motions that play honour it."""

import re
from collections.abc import Collection
from typing import NamedTuple

from mutoscope.models.builtin.prompt.words import (
    ANY_NAME,
    CLASSES,
    NAMED,
    OF_BACKGROUND,
    OF_CAMERA,
    OF_SUBJECT,
    family,
    is_filler,
    is_in,
    is_plural,
    words_of,
)

NEGATION = re.compile(
    r"\b(?<!why )(?:no|not|never|without|avoid\w*|stop|zero|neither|instead of|rather than"
    r"|except(?: for)?|apart from|(?:all|anything|everything) but|cannot"
    r"|nothing(?= (?:should|must|may)\b)|(?:skip|quit|remove|cancel|disable|rid of|free of)"
    rf"(?= (?:\w+ ){{0,2}}(?:{ANY_NAME}))"
    r"|(?:do|does|should|must|wo|is|are)n['\u2019]?t)\b"
    # These negate a manner, or stillness itself.
    r"(?! (?:too|so|that|very|overly|rush\w*|stop\w*|forget|only|just)\b)"
    r"(?! (?:an? |any |be |hold |keep |stay |stand )?"
    r"(?:tripod|gimbal|stab[il]|steady|smooth|still))",
    re.IGNORECASE,
)
UNWANTED = re.compile(r"\b(?:not (?:allowed|wanted|needed)|forbidden|unwanted)\b", re.IGNORECASE)
STILL = (
    r"(?:still|put|fixed|static|stationary|frozen|motionless|immobile|unmoving|unchanged|untouched"
    r"|locked|pinned|rigid|steady|stable|straight|in place|alone|the same(?: size)?|as (?:it )?is)"
)
HOLD = re.compile(
    rf"\b(?:stay|remain|keep|hold|leav|stand|sit|is\b|are\b|be\b)[\w' ]*?\b{STILL}\b"
    r"|\b(?:fixed|static|stationary|frozen|motionless|unmoving|unchanged|locked|(?<!er )still)\W*$"
    r"|^\W*(?:the |a )?(?:fixed|static|stationary|frozen|motionless|locked|still)(?: off)? \w+\W*$"
    r"|\b(?:freeze|lock) (?:the|her|his|my|every)\w*(?: \w+)?"
    r"|\bnothing else (?:\w+ )?mov\w+|\b(?:stays?|remains?)\W*$",
    re.IGNORECASE,
)
CHANGE = re.compile(r"\b(?:mov|motion|budg|bend|warp|distort|deform|touch|affect|chang|animat)\w*")
ONLY = re.compile(
    r"(?<!not )\b(?:only|just) (?:on |in )?(?:the|her|his|its|my|their) (.+)"
    r"|\b(?:the|her|his|its|my|their) (\w+(?: \w+)?) (?:only|alone)\W*$|^only (\w+ \w+s)\b"
)
ONLY_MOVES = re.compile(r"^(?:only|just) .*\bmov(?:es?|ing)\W*$")
# Beside this, "she stays still" means that she does not act, and not that she holds in the frame.
A_PASSING_CAMERA = re.compile(r"^(?:only )?(?:the )?camera (?!shak)")
# The reader takes these for shake, whose phrasings have the same words with a "not".
STEADY = re.compile(
    r"(?:(?:keep|make|hold|it|the|camera|shot|very|nice|slow|smooth) )*(?:steady|stable)\W*"
)


class Hold(NamedTuple):
    """Something that must not move. With `is_only`, all must hold but that."""

    quote: str
    words: list[str]
    is_only: bool = False
    is_in_scene: bool = False  # it must not act or bend, but may cross the frame


def is_constraint(text: str) -> bool:
    return bool(NEGATION.search(text) or _held(text))


def negated(text: str) -> str:
    """The words that a negation bears on."""
    if found := UNWANTED.search(text):
        return text[: found.start()].strip()
    return text[found.end() :].strip() if (found := NEGATION.search(text)) else ""


def goes_on_a_list(join: str, text: str) -> bool:
    """Whether a negation carries on, as in "no zoom, pan or tilt"."""
    words = words_of(text)
    is_gerund = len(words) == 1 and words[0].endswith("ing")
    return "then" not in join and (is_gerund or (len(words) < 5 and bool({"or", "nor"} & {*words})))


def is_banned(motion: str, bans: Collection[str]) -> bool:
    return motion in bans or family(motion) in bans or (motion == "dolly_zoom" and "zoom" in bans)


def hold_in(text: str, quote: str) -> Hold | None:
    rest = negated(text)
    if kind := re.search(r"(\w+ )?(?:motion|movement)s?\b( blur)?", rest):
        whose = (kind[1] or "any").strip()
        if whose in ("other", "extra") or is_in(whose, "camera", "subject", "background"):
            return Hold(quote, ["rest" if whose in ("other", "extra") else whose])
        if whose != "any" or kind[2]:  # "no sudden movement" is about manner
            return None
        return Hold(quote, things_in(rest[kind.end() :]) or ["picture"])
    is_exception = re.match(r"(?:the|her|his|its|my|their)\b", rest)
    if _held(text) or CHANGE.search(rest) or is_exception:
        things = things_in(CHANGE.sub(" ", NEGATION.sub(" ", text)))
        is_in_scene = re.search(r"\b(?:animat|bend|warp|distort|deform|chang)", rest)
        return Hold(quote, things, is_in_scene=bool(is_in_scene))
    only = ONLY.search(text)
    if only and not re.search(r"\b(?:show|see|start|end)", text[: only.start()]):
        return Hold(quote, things_in(only[1] or only[2] or only[3])[:2], is_only=True)
    return None


def honours(motion: str, hold: Hold, *, back_holds: bool, front_holds: bool) -> bool:
    """Whether the background can hold while the subject moves, and the reverse, is the photo's."""

    def names(*classes: str) -> bool:
        return any(is_in(word, *classes) for word in hold.words)

    kind = family(motion)
    if hold.is_only:
        if kind in OF_SUBJECT:
            return back_holds and not names("background", "scenery")
        if kind in OF_BACKGROUND:
            return front_holds and names("background")
        return names("middle") if kind == "swirl" else names("camera", "picture")
    if kind in OF_CAMERA:
        # Nothing moves within the scene, but all of it moves in the frame.
        is_in_scene = hold.is_in_scene and not names("camera", "background")
        return not hold.words or names("rest") or is_in_scene
    if kind in OF_SUBJECT:
        return not hold.words or (back_holds and names("camera", "background", "scenery", "rest"))
    if kind in OF_BACKGROUND:
        # One named thing is taken to be the subject. Several are more likely to be scenery.
        is_behind = names("background", "scenery") or any(map(is_plural, hold.words))
        return front_holds and not is_behind
    return names("camera") or (kind == "swirl" and names("edges"))


def _held(text: str) -> bool:
    """To keep the camera steady, or the speed the same, is a manner and no hold."""
    if not (found := HOLD.search(text)) or re.search(r"n['\u2019]?t\b|\bnot\b", text):
        return False
    is_manner = re.search(r"\b(?:steady|stable|straight|the same)$", found[0])
    is_of_the_shot = all(is_in(w, "camera", "picture") or w == "it" for w in things_in(text))
    return not (is_manner and is_of_the_shot)


def things_in(text: str) -> list[str]:
    """The words that name what a constraint is about."""
    text = re.sub(rf"\b(?:{STILL}|stay\w*|remain\w*|hold\w*|leave|freeze|lock|must)\b", " ", text)
    known = ("camera", "subject", "rest", "picture")
    return [
        word
        for word in words_of(NAMED.sub(" ", text))
        if not is_filler(word) or any(word in CLASSES[name] for name in known)
    ]
