"""Finds the motions in a prompt, when each of them plays, and what of the prompt goes unused."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mutoscope.models.builtin.prompt import constraints
from mutoscope.models.builtin.prompt.actions import asks_for_action, is_aside
from mutoscope.models.builtin.prompt.clauses import Clause, joined, split_clauses
from mutoscope.models.builtin.prompt.constraints import Hold, is_banned
from mutoscope.models.builtin.prompt.targets import AMOUNT, moves_a_part, names_a_target
from mutoscope.models.builtin.prompt.words import (
    DIRECTED,
    NAMED,
    family,
    is_filler,
    is_in,
    is_manner,
    is_noun_in,
    is_plural,
    is_small,
    motion_named,
    words_of,
)

MOST_MOTIONS = 3
# "Start at the left and move right" says where one motion begins.
A_ROUTE = re.compile(r"\b(?:start|begin)(?:s|n?ing)?\s+(?!by\b|with\b|to\b)", re.IGNORECASE)
OF_EVENTS = re.compile(r"\b(?:then|while|whilst|as|until|when|before|after)\b", re.IGNORECASE)


class Prediction(NamedTuple):
    """The one motion that a text asks for, if it does, and the one that it hints at, if any."""

    motion: str | None
    hint: str | None


class Classifier(Protocol):
    english: Container[str]

    def correct(self, text: str) -> str: ...

    def predict(self, texts: list[str]) -> list[Prediction]: ...


class Part(NamedTuple):
    """A motion, and the text whose context is to be sampled for it."""

    motion: str
    text: str


@dataclass
class Script:
    """Acts play in turn, and an act's motions at once. The rest quotes what they leave out."""

    acts: list[list[Part]] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    surplus: list[str] = field(default_factory=list)
    cancelling: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    amounts: list[str] = field(default_factory=list)
    bans: list[tuple[str, set[str]]] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)

    @property
    def motions(self) -> list[str]:
        return [part.motion for act in self.acts for part in act]

    def forbids(self, motion: str) -> list[str]:
        return [quote for quote, bans in self.bans if is_banned(motion, bans)]


class ParsedClause(NamedTuple):
    clause: Clause
    corrected: str
    motion: str | None
    hint: str | None = None

    @property
    def is_named(self) -> bool:
        return bool(self.motion and NAMED.search(self.corrected))

    @property
    def is_of_a_part(self) -> bool:
        return bool(self.motion and moves_a_part(self.corrected, self.motion))


def parse_prompt(prompt: str, whole: str | None, classifier: Classifier) -> Script:
    """`whole` is the motion that the prompt reads as in one piece. No acts: none can be made."""
    if whole and words_of(whole) == words_of(prompt):  # a learned caption, or a motion's own name
        return Script([[Part(whole, prompt)]])
    script = Script(amounts=AMOUNT.findall(prompt.lower()))
    readings = _read(script, split_clauses(prompt, classifier.english), whole, classifier)
    if whole and script.forbids(whole) and all(each.motion != whole for each in readings):
        whole = None
    if not whole or any(each.motion for each in readings):
        readings = [_by_name(script, each) for each in readings]
    readings = _set_aside(script, readings, whole, classifier.english)
    if whole and _is_one_motion(script, readings, whole, prompt):
        script.acts = [[Part(whole, prompt)]]
        if all(each.motion != whole for each in readings):
            readings = [each._replace(motion=whole) for each in readings]
    else:
        script.acts = _acts(script, readings, classifier)
    script.targets = [
        each.clause.text
        for each in readings
        if each.motion in script.motions
        and (each.is_of_a_part or names_a_target(each.corrected, each.motion))
    ]
    return script


def _read(
    script: Script, clauses: list[Clause], whole: str | None, classifier: Classifier
) -> list[ParsedClause]:
    """Notes the constraints in the script, and reads the other clauses, all in one batch."""
    asked: list[tuple[Clause, str]] = []
    unnamed: list[tuple[str, str]] = []
    negated = ""
    for clause in clauses:
        text = classifier.correct(clause.text).strip()
        if negated and constraints.goes_on_a_list(clause.join, text):
            text = f"no {text}"
        if hold := constraints.hold_in(text, clause.text):
            script.holds.append(hold)
        negated = constraints.negated(text)
        if constraints.STEADY.fullmatch(text):
            script.bans.append((clause.text, {"shake"}))
        elif not negated:
            asked += [(clause, text)] if not hold or hold.is_only else []
        elif bans := {motion_named(named) for named in NAMED.finditer(negated)}:
            script.bans.append((clause.text, bans))
        elif not hold:
            unnamed.append((clause.text, negated))
    if any(constraints.A_PASSING_CAMERA.search(text) for _, text in asked):
        script.holds = [hold._replace(is_in_scene=True) for hold in script.holds]
    if len(clauses) == len(asked) == 1:
        return [ParsedClause(*asked[0], whole)]
    predictions = iter(
        classifier.predict([each.text for each, _ in asked] + [t for _, t in unnamed])
    )
    readings = [ParsedClause(*each, *next(predictions)) for each in asked]
    script.bans += [(quote, {next(predictions).motion or ""}) for quote, _ in unnamed]
    return readings


def _by_name(script: Script, reading: ParsedClause) -> ParsedClause:
    """The reader doubts some plain orders, such as "the camera zooms out". Their names do not."""
    text = reading.corrected
    if reading.motion or not (named := NAMED.search(text)):
        return reading
    motion, head, tail = motion_named(named), text[: named.start()], text[named.end() :]
    others = [side for side in (head, tail) if not all(map(is_filler, words_of(side)))]
    # People tilt up and pull back too, but only a camera zooms or pans.
    if motion not in DIRECTED or (head in others and not named[0].startswith(("zoom", "pan"))):
        return reading
    script.unknown += others
    manner = [word for word in words_of(text) if is_manner(word)]
    plain = " ".join([motion.replace("_", " "), *manner])
    return ParsedClause(reading.clause._replace(text=plain), plain, motion)


def _set_aside(
    script: Script, readings: list[ParsedClause], whole: str | None, english: Container[str]
) -> list[ParsedClause]:
    """Moves to the script what asks for something unknown, and gives back the rest."""
    if all(not each.motion or each.is_of_a_part for each in readings):
        return readings  # they make sense only together, if at all
    kept: list[ParsedClause] = []
    was_unknown = False
    for at, each in enumerate(readings):
        is_doubtful = each.clause.is_weak and not each.is_named and each.motion != whole
        if each.motion and is_doubtful and any(other.motion for other in kept):
            each = readings[at] = each._replace(motion=None, hint=None)
        # In "she smiles and waves", it is still she who waves, and no water.
        was_unknown = was_unknown and _has_no_subject(each) and not each.is_named
        was_unknown |= each.is_of_a_part or (
            not each.motion and _asks(readings, at, whole, english)
        )
        if was_unknown:
            script.unknown.append(each.clause.text)
        else:
            kept.append(each)
    return kept


def _asks(
    readings: list[ParsedClause], at: int, whole: str | None, english: Container[str]
) -> bool:
    """Whether a clause that is no motion asks for anything that the other clauses do not give."""
    each, has_name = readings[at], any(other.is_named for other in readings)
    words = words_of(each.corrected)
    is_in_caption = {*words} <= {*words_of(whole or "")}
    # A paraphrase may spread over several clauses, each of which hints at some motion or other.
    is_hinted = (
        each.hint
        and (not has_name or any(each.hint == other.motion for other in readings))
        and not any(is_noun_in(word, "parts") for word in words)
    )
    if (
        is_in_caption
        or is_hinted
        or is_aside(words)
        or constraints.ONLY_MOVES.search(each.corrected)
    ):
        return False
    if whole and not has_name and at and _goes_on(readings[at - 1], each):
        return False
    # Before the motion, a bare noun describes the photo. After it, one may ask for an effect.
    is_late = any(other.motion for other in readings[:at])
    return (
        asks_for_action(words, english)
        or (is_late and any(is_in(word, "effects") for word in words))
        or (has_name and _is_set_beside_a_motion(readings, at))
    )


def _has_no_subject(reading: ParsedClause) -> bool:
    words = words_of(reading.corrected)
    is_verb = is_plural(words[0]) and all(map(is_filler, words[1:2]))
    return is_verb and "and" in reading.clause.join.lower()


def _goes_on(first: ParsedClause, second: ParsedClause) -> bool:
    """Whether two clauses paraphrase one motion, as "swell and shrink" does."""
    content = [word for word in words_of(second.corrected) if not is_filler(word)]
    is_paired = len(content) == 1 or A_ROUTE.search(first.corrected)
    return bool(is_paired) and "and" in second.clause.join.lower()


def _is_set_beside_a_motion(readings: list[ParsedClause], at: int) -> bool:
    """What a conjunction sets beside a motion is another request, though its verb is unknown."""
    words = words_of(readings[at].corrected)
    content = [word for word in words if not is_filler(word)]
    if not content or any(is_in(word, "statives", "directions") for word in content):
        return False
    if at and readings[at - 1].motion:
        join, last = readings[at].clause.join, words_of(readings[at - 1].corrected)
        # "Past the shops and cafes" goes on with a list.
        ends_in_a_thing = not is_filler(last[-1]) and any(map(is_small, last[1:]))
        if OF_EVENTS.search(join) or ("and" in join.lower() and not ends_in_a_thing):
            return True
    if at + 1 < len(readings) and readings[at + 1].motion:
        join = readings[at + 1].clause.join
        return bool(OF_EVENTS.search(join)) or ("and" in join.lower() and len(content) > 1)
    return False


def _is_one_motion(script: Script, readings: list[ParsedClause], whole: str, prompt: str) -> bool:
    """Whether the clauses only spell out what the prompt reads as in one piece."""
    found = {each.motion for each in readings if each.motion}
    named = {each.motion for each in readings if each.is_named}
    if len(named) < 2 and A_ROUTE.search(prompt):
        return True
    if len(found) < 2:
        return found <= {whole} or not (named or script.unknown)
    # Zooming in and out at once would be a still. It may be a way to say a third thing.
    families = {family(motion) for motion in found}
    is_in_turn = any(each.clause.is_in_turn for each in readings)
    if len(families) == len(found) or is_in_turn:
        return False
    return len(named) < 2 or (len(families) == 1 and family(whole) not in families)


def _acts(script: Script, readings: list[ParsedClause], classifier: Classifier) -> list[list[Part]]:
    played: list[dict[str, Part]] = [{}]
    parts = iter(_parts(readings, classifier))
    for each in readings:
        played += [{}] if each.clause.is_in_turn and played[-1] else []
        if not each.motion:
            continue
        part = next(parts)
        if rival := played[-1].get(family(part.motion)):
            script.cancelling += [each.clause.text] if rival.motion != part.motion else []
        elif sum(map(len, played)) == MOST_MOTIONS:
            script.surplus.append(each.clause.text)
        else:
            played[-1][family(part.motion)] = part
    return [list(act.values()) for act in played if act]


def _parts(readings: list[ParsedClause], classifier: Classifier) -> list[Part]:
    """Gives each motion the clauses beside it, such as "slowly", unless they change its reading."""
    parts: list[Part] = []
    groups: list[list[Clause]] = []
    waiting: list[Clause] = []
    for each in readings:
        if each.motion and groups and words_of(each.clause.join):  # "zoom in, slowly, and pan"
            groups[-1], waiting = groups[-1] + waiting, []
        waiting.append(each.clause)
        if each.motion:
            parts.append(Part(each.motion, each.clause.text))
            groups, waiting = [*groups, waiting], []
    if groups:
        groups[-1] += waiting
    fuller: list[tuple[int, str]] = []  # for each part, the best wording comes last
    for at, group in enumerate(groups):
        if len(group) > 1:
            manner = [word for word in words_of(joined(group)) if is_manner(word)]
            fuller += [(at, " ".join([parts[at].text, *manner])), (at, joined(group))]
    for (at, text), prediction in zip(
        fuller, classifier.predict([t for _, t in fuller]), strict=True
    ):
        if prediction.motion == parts[at].motion:
            parts[at] = parts[at]._replace(text=text)
    return parts
