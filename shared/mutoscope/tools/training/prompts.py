"""Labelled prompts: endless ones made from templates for training, and fixed ones for scoring.

A template in `phrases/MOTION.txt` is one line. `(a|b|)` picks an alternative. `{subject}` and
`{scene}` take a noun phrase from `slots.toml`, and `{adv}` and `{adj}` a word for speed or
strength, or nothing. A closing `#slow`, `#fast`, `#subtle` or `#strong` says what the wording
itself implies. Leftward and anticlockwise motions are mirror images of their twins' templates.
Motions are named for the camera: when it rolls clockwise, the picture turns anticlockwise.
"""

import random
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from mutoscope.models.builtin.prompt.spell_checker import WORD
from mutoscope.models.builtin.prompt.words import MOTIONS
from mutoscope.tools.training.motions import SPEEDS, STRENGTHS

FOLDER = Path(__file__).parent
UNSUPPORTED = "unsupported"
LABELS = (*MOTIONS, UNSUPPORTED)

TWINS = {
    "pan_left": "pan_right",
    "drift_left": "drift_right",
    "roll_anticlockwise": "roll_clockwise",
}
OPPOSITES = {
    "left": "right",
    "right": "left",
    "east": "west",
    "west": "east",
    "cw": "ccw",
    "ccw": "cw",
}
ANTICLOCKWISE = (
    "(anticlockwise|counterclockwise|counter-clockwise|anti-clockwise|counter clockwise"
    "|anti clockwise)"
)
SIDES = re.compile(r"\b(left|right|east|west|c?cw\b|(?:anti|counter)?-?clockwise)")
PLACES = "(on the left|on the right|at the top|at the bottom|in the middle|in the back|in front)"
KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
SOUNDS = (
    ("ph", "f"), ("ck", "k"), ("c", "k"), ("ce", "se"), ("s", "z"), ("ea", "ee"), ("ou", "ow"),
    ("le", "el"), ("ght", "te"), ("ing", "in"), ("y", "ie"), ("ir", "ur"), ("wh", "w"),
    ("x", "cks"), ("a", "e"), ("e", "a"), ("i", "e"), ("o", "a"), ("ay", "ey"), ("oo", "u"),
    ("er", "a"),
)  # fmt: skip


class Prompt(NamedTuple):
    text: str
    motion: str
    speed: str = "normal"
    strength: str = "normal"


def fixed_prompts(name: str) -> list[Prompt]:
    """`held_out` or `validation`."""
    sets = tomllib.loads((FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    return [Prompt(text, motion) for motion, texts in sets.items() for text in texts]


def vocabulary() -> list[str]:
    """The words of the training templates, commonest first."""
    files = [*sorted((FOLDER / "phrases").glob("*.txt")), FOLDER / "slots.toml"]
    text = " ".join([ANTICLOCKWISE, *(file.read_text(encoding="utf-8") for file in files)])
    text = re.sub(r"\{\w+\}|#.*", " ", text.lower())
    return [word for word, _ in Counter(WORD.findall(text)).most_common()]


def words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.lower()))


def misspell(word: str, rng: random.Random) -> str:
    """One slip of the finger or of the ear."""
    at = rng.randrange(1, len(word) - 1)
    row = next((row for row in KEYBOARD if word[at] in row), word[at])
    key = row.index(word[at])
    slips = [
        word[:at] + word[at + 1 :],
        word[:-1],
        word[:at] + word[at] + word[at:],
        word + word[-1],
        word[:at] + word[at + 1] + word[at] + word[at + 2 :],
        word[:at] + rng.choice(row[max(key - 1, 0) : key + 2]) + word[at + 1 :],
        re.sub(r"(.)\1", r"\1", word),
    ]
    by_ear = [word.replace(*pair, 1) for pair in SOUNDS if pair[0] in word]
    return rng.choice(by_ear if by_ear and rng.random() < 0.3 else slips)


class PromptWriter:
    """Writes seeded training prompts, none of which has the words of a fixed prompt."""

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._slots = tomllib.loads((FOLDER / "slots.toml").read_text(encoding="utf-8"))
        self._templates = {
            label: (FOLDER / "phrases" / f"{TWINS.get(label, label)}.txt").read_text().splitlines()
            for label in LABELS
        }
        self._reserved = {
            words(prompt.text)
            for name in ("held_out", "validation")
            for prompt in fixed_prompts(name)
        }

    def write(self, count: int) -> list[Prompt]:
        prompts: list[Prompt] = []
        while len(prompts) < count:
            draw = self._rng.random()
            if draw < 0.03:
                prompt = self._two_motions()
            else:
                prompt = self._plain(UNSUPPORTED if draw < 0.26 else self._rng.choice(MOTIONS))
            text = self._as_typed(prompt.text)
            if words(text) not in self._reserved:
                prompts.append(prompt._replace(text=text))
        return prompts

    def _plain(self, motion: str) -> Prompt:
        rng = self._rng
        template, _, implied = rng.choice(self._templates[motion]).partition("#")
        text, manners = self._choose(template), {implied.strip()}
        if motion in TWINS:
            if not SIDES.search(text):  # with no direction given, the twin is the default
                return self._plain(motion)
            text = self._choose(SIDES.sub(lambda found: _opposite(found[0]), text))
        if "{ad" not in text and not implied and rng.random() < 0.25:
            text += rng.choice([" {adv}", ", {adv}", ", make it {adj}", ", keep it {adj}"])
            share_with_manner = 1.0
        else:
            share_with_manner = 0.7
        for part in ("adv", "adj"):
            if f"{{{part}}}" in text:
                kinds = [rng.choice(["slow", "fast"]), rng.choice(["subtle", "strong"])]
                kinds = rng.sample(kinds, 2 if rng.random() < 0.15 else 1)
                kinds = kinds if rng.random() < share_with_manner else []
                manners.update(kinds)
                said = (rng.choice(self._slots[part][kind]) for kind in kinds)
                text = text.replace(f"{{{part}}}", rng.choice([" and ", ", "]).join(said))
        if not SIDES.search(text) and not motion.startswith("tilt") and rng.random() < 0.2:
            # Where a subject stands is no direction to move in.
            text = text.replace("{subject}", self._choose(f"{{subject}} {PLACES}"), 1)
        text = re.sub(r"\{(\w+)\}", lambda slot: rng.choice(self._slots[slot[1]]), text)
        speed = next((kind for kind in SPEEDS if kind in manners), "normal")
        strength = next((kind for kind in STRENGTHS if kind in manners), "normal")
        return Prompt(text, motion, speed, strength)

    def _two_motions(self) -> Prompt:
        """The reader must not take two motions for one: such a prompt is read in parts."""
        first, second = (
            min((self._plain(motion).text for _ in range(4)), key=len)
            for motion in self._rng.sample(MOTIONS, 2)
        )
        return Prompt(self._choose(f"{first} (and|while|then|and then) {second}"), UNSUPPORTED)

    def _choose(self, template: str) -> str:
        return re.sub(
            r"\(([^()]*)\)", lambda found: self._rng.choice(found[1].split("|")), template
        )

    def _as_typed(self, text: str) -> str:
        rng = self._rng
        if rng.random() < 0.1:
            setting = rng.choice(self._slots[rng.choice(["subject", "scene"])])
            text = self._choose(
                rng.choice(
                    [f"(photo of|this is|) {setting}, {text}", f"{text} (on|with|for|in) {setting}"]
                )
            )
        if rng.random() < 0.2:
            text = f"{rng.choice(self._slots['before'])} {text}"
        if rng.random() < 0.2:
            text = f"{text} {rng.choice(self._slots['after'])}"
        if rng.random() < 0.35:
            text = re.sub(
                r"[a-z]{3,}",
                lambda word: misspell(word[0], rng) if rng.random() < 0.35 else word[0],
                text,
            )
        return " ".join(text.split()) + rng.choice(["", "", "", "", ".", "!"])


def _opposite(side: str) -> str:
    return OPPOSITES.get(side) or (ANTICLOCKWISE if side == "clockwise" else "clockwise")
