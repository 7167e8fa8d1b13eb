"""The rewards that a config can name without a file. Each compares a completion with the row's answer."""

import functools
import importlib.util
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from noria._core import BadInput


def _exact_match(text: str, answer: str) -> bool:
    return unicodedata.normalize("NFC", text.strip()) == unicodedata.normalize("NFC", answer.strip())


@functools.lru_cache(maxsize=256)
def _parse_answer(answer: str) -> Any:
    import math_verify

    # Bare LaTeX is found only between delimiters, and prose only without them.
    is_prose = "$" in answer or "\\boxed" in answer or "\n" in answer
    return math_verify.parse(answer if is_prose else f"${answer}$")


def _math_verify(text: str, answer: str) -> bool | None:
    import math_verify

    gold = _parse_answer(answer)
    return bool(math_verify.verify(gold, math_verify.parse(text))) if gold else None


def _last_answer(completion: str | list[dict[str, Any]]) -> str:
    """An episode that a limit has cut short ends with its environment's words, which earn nothing."""
    if isinstance(completion, str):
        return completion
    return next(str(message["content"]) for message in reversed(completion) if message["role"] == "assistant")


_JUDGES: dict[str, Callable[[str, str], bool | None]] = {"exact_match": _exact_match, "math_verify": _math_verify}
NAMES = tuple(_JUDGES)


class BuiltinReward:
    """1 or 0, and None for a row without an answer that can be read."""

    def __init__(self, name: str, column: str) -> None:
        if name == "math_verify" and not importlib.util.find_spec(name):
            raise BadInput(
                'the reward math_verify needs its package: pip install "noria[math]"'
            ) from ModuleNotFoundError(name)
        self.__name__, self._column = name, column

    def check_columns(self, columns: Sequence[str]) -> None:
        if self._column not in columns:
            raise BadInput(
                f"the reward {self.__name__} needs the column {self._column!r}, and there are only {list(columns)}; "
                "answer_column chooses one"
            )

    def __call__(self, completions: list[Any], **columns: Any) -> list[bool | None]:
        judge = _JUDGES[self.__name__]
        texts = [_last_answer(completion) for completion in completions]
        pairs = zip(texts, columns[self._column], strict=True)
        return [None if answer in (None, "") else judge(text, str(answer)) for text, answer in pairs]
