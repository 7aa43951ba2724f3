"""Corrects typos before a prompt is read, from the words that the reader was trained on."""

import re
from collections.abc import Container
from difflib import SequenceMatcher

WORD = re.compile(r"\b[a-z]{3,20}\b")


def _near(word: str) -> set[str]:
    """Two words are a slip apart if they are the same once each loses at most one letter."""
    return {word, *(word[:i] + word[i + 1 :] for i in range(1, len(word)))}


class SpellChecker:
    """`vocabulary` is commonest first. Words in `english` are taken to be meant as typed."""

    def __init__(self, vocabulary: list[str], english: Container[str]) -> None:
        self._ranks = {word: rank for rank, word in enumerate(vocabulary)}
        self._english = english
        self._words_near: dict[str, list[str]] = {}
        for word in vocabulary:
            for variant in _near(word):
                self._words_near.setdefault(variant, []).append(word)

    def correct(self, prompt: str) -> str:
        return WORD.sub(lambda found: self._correct_word(found[0]), prompt.lower())

    def _correct_word(self, word: str) -> str:
        """The near word that has most letters in common with it, and then the commonest."""
        if word in self._ranks or word in self._english:
            return word
        return max(
            (near for variant in _near(word) for near in self._words_near.get(variant, [])),
            key=lambda near: (SequenceMatcher(None, word, near).quick_ratio(), -self._ranks[near]),
            default=word,
        )
