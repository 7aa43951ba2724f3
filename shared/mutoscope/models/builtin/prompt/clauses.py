"""Cuts a prompt into clauses: at its joins, and where one clause runs into the next with none."""

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from mutoscope.models.builtin.prompt.actions import asks_for_action, has_verb
from mutoscope.models.builtin.prompt.constraints import HOLD, NEGATION, UNWANTED, is_constraint
from mutoscope.models.builtin.prompt.words import ANY_NAME, CLASSES, NAMED, is_filler, words_of

JOIN = re.compile(
    r"(\s*[,;.]?\s*\b(?:and then|then|followed by|after that|afterwards|and also"
    r"|while|whilst|as|with|plus"
    r"|and(?!\s+(?:down|up|out|in|forth|fro|left|right|white)\b))\b\s*|\s*[,;+&]\s*|\.\s+)",
    re.IGNORECASE,
)
# These more often go on about one motion than start another.
WEAK_JOIN = re.compile(
    r"(\s*(?<!all )(?<!thing )\b(?:but|yet|until|till|when|before|after|so that|so|who)\s+"
    r"|\s*[\n!?:()|/\u2013\u2014\u3002\uff0c]\s*|\s+-+\s+|\.{2,}"
    r"|\s+(?=(?:without|instead of|rather than|except|apart from|all but|everything but)\b))",
    re.IGNORECASE,
)
# "Pan left and up" is two motions, though "bob up and down" is one.
TWO_WAYS = re.compile(
    r"\b((zoom\w*) (?:in|out) and) (?=(?:in|out)\b)"
    r"|\b((pan\w*|tilt\w*) (?:left|right|up|down) and) (?=(?:left|right|up|down)\b)",
    re.IGNORECASE,
)
ADVERBS = re.compile(r"^(?: +\w{3,}ly\b)+", re.IGNORECASE)
BARE_NEGATION = re.compile(r"(?<!do )(?<!does )(?<!should )(?<!must )\bnot?\b", re.IGNORECASE)
LEAD = re.compile(r"(?:\b(?:the|a|camera|slow\w*|gent\w+|quick\w*|fast) +)*$", re.IGNORECASE)
IN_TURN = re.compile(r"then|followed by|after that|afterwards|before", re.IGNORECASE)
AFTER = re.compile(rf"^(.*?)\bafter ((?:{ANY_NAME})\b[^,;.]*)[,;.]?", re.IGNORECASE)


class Clause(NamedTuple):
    join: str  # what stands before it
    text: str
    is_weak: bool = False  # it follows a weak join, or none

    @property
    def is_in_turn(self) -> bool:
        return bool(IN_TURN.search(self.join))


def split_clauses(prompt: str, english: Container[str]) -> list[Clause]:
    # The patterns below would take cubic time over a long run of spaces.
    prompt = re.sub(r"\s+", lambda gap: "\n" if "\n" in gap[0] else " ", prompt)
    prompt = TWO_WAYS.sub(lambda two: f"{two[1] or two[3]} {two[2] or two[4]} ", prompt.strip())
    prompt = AFTER.sub(r"\2 then \1", prompt)
    found, carried, is_strong = [], "", True
    for strong, piece in _pairs(JOIN, prompt):
        is_strong |= bool(strong)
        for weak, run in _pairs(WEAK_JOIN, piece):
            carried, strong = carried + strong + weak, ""
            for text in _run_on(run, english) if words_of(run) else ():
                found.append(Clause(carried, text, not is_strong))
                carried, is_strong = "", False
    return found


def joined(clauses: list[Clause]) -> str:
    return "".join(clause.join + clause.text for clause in clauses).removeprefix(clauses[0].join)


def _pairs(join: re.Pattern[str], text: str) -> Iterator[tuple[str, str]]:
    pieces = join.split(text)
    return zip(["", *pieces[1::2]], pieces[::2], strict=True)


def _run_on(text: str, english: Container[str]) -> Iterator[str]:
    while at := min(_seams(text, english), default=0):
        yield text[:at]
        text = text[at:]
    yield text


def _seams(text: str, english: Container[str]) -> Iterator[int]:
    """A clause that has no join before it starts or ends beside a motion's name, or a hold."""
    if UNWANTED.search(text):  # it negates the name before it
        return
    for named in NAMED.finditer(text):
        head, tail = text[: named.start()], text[named.end() :]
        tail = ADVERBS.sub("", tail)
        is_negated, after = bool(NEGATION.search(head)), words_of(tail)
        if after and after[0] not in (*CLASSES["prepositions"], "or", "nor"):
            other = NAMED.search(tail)
            is_another = other and (named["way"] or other["way"] or after[0] in ("just", "only"))
            is_clause = is_constraint(tail) or _is_a_clause(after, english)
            if is_another or (is_clause and not is_negated):
                yield len(text) - len(tail)
        is_camera = named["zoom"] or named["pan"] or named["tilt"]
        if is_camera and not is_negated and not NAMED.search(head):
            before = words_of(head := LEAD.sub("", head))
            is_whole = before and before[-1] not in CLASSES["prepositions"]
            if is_whole and has_verb(before, english) and _is_a_clause(before, english):
                yield len(head)
    for hold in HOLD.finditer(text):
        if NAMED.search(text, hold.end()) and not NEGATION.search(text, 0, hold.end()):
            yield hold.end()
    for bare in BARE_NEGATION.finditer(text):
        if NAMED.search(text, 0, bare.start()) and NEGATION.match(text, bare.start()):
            yield bare.start()


def _is_a_clause(words: list[str], english: Container[str]) -> bool:
    """One word beside a name, as in "whip pan", is a kind of that motion, unless it is a gerund."""
    told = [word for word in words if word in CLASSES["objects"] or not is_filler(word)]
    return asks_for_action(words, english) and (len(told) > 1 or told[0].endswith("ing"))
