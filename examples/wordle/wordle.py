"""Wordle as an environment with TRL's conventions: reset() opens an episode, and each public method is a tool."""

import re
from collections import Counter

GUESSES = 6
RULES = (
    f"Let's play Wordle. Find my five-letter English word in {GUESSES} guesses. I mark each letter G if it is in the "
    "right place, Y if it is elsewhere in the word, and X if it is not in it. Answer with one five-letter word."
)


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
            text: A five-letter word.
        """
        if self._is_over():
            return None
        self._guesses += 1
        reply = "That is not a five-letter word."
        if word := re.search(r"\b[a-z]{5}\b", text.lower()):
            result = marks(word[0], self._secret)
            self._best = max(self._best, (result.count("G") + result.count("Y") / 2) / 5)
            reply = f"{word[0]}: {' '.join(result)}."
        return None if self._is_over() else f"{reply} Guess again."

    def get_reward(self) -> float:
        """1 for the word. Short of that, the best guess's share of it, a misplaced letter counting half."""
        return self._best

    def _is_over(self) -> bool:
        return self._best == 1 or self._guesses == GUESSES
