"""Wordle as an environment with TRL's conventions: reset() opens an episode, and each public method is a tool.

It is shrunk for a small model: three letters, four guesses, and any letters count as a guess. They are written apart,
since a model cannot see the letters inside a token.
"""

import re
from collections import Counter

LETTERS, GUESSES = 3, 4
RULES = (
    f"Let's play Wordle. Find my {LETTERS}-letter English word in {GUESSES} guesses. I mark each letter G if it is in "
    "the right place, Y if it is elsewhere in the word, and X if it is not in it. Answer with the letters alone."
)


def word_in(text: str) -> str | None:
    letters = re.sub("[^a-z]", "", text.lower())
    return letters if len(letters) == LETTERS else None


def marks(word: str, secret: str) -> str:
    unmatched = Counter(wanted for letter, wanted in zip(word, secret, strict=True) if letter != wanted)
    result = ""
    for letter, wanted in zip(word, secret, strict=True):
        elsewhere = letter != wanted and unmatched[letter] > 0
        unmatched[letter] -= elsewhere
        result += "G" if letter == wanted else "Y" if elsewhere else "X"
    return result


class Wordle:
    def reset(self, secret: str, **_: object) -> str:
        self._secret, self._guesses, self._best = secret, 0, 0.0
        return RULES

    def guess(self, text: str) -> str | None:
        """Plays a word, and returns its marks, or nothing once the game is over.

        Args:
            text: A word, with or without spaces between its letters.
        """
        if self._is_over():
            return None
        self._guesses += 1
        reply = f"That is not {LETTERS} letters."
        if word := word_in(text):
            result = marks(word, self._secret)
            self._best = max(self._best, (result.count("G") + result.count("Y") / 2) / LETTERS)
            reply = " ".join(f"{letter} {mark}" for letter, mark in zip(word, result, strict=True))
        return None if self._is_over() else reply

    def get_reward(self) -> float:
        """1 for the word. Short of that, the best guess's share of it, a misplaced letter counting half."""
        return self._best

    def _is_over(self) -> bool:
        return self._best == 1 or self._guesses == GUESSES
