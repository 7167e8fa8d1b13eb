"""The rewards that a config can name without a file. Each compares a completion's reply with the row's answer."""

import ast
import functools
import importlib
import json
import math
import re
import struct
import threading
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from noria._core import BadInput
from noria.task.data import find_column
from noria.task.reasoning import reply_of

# GSM8K's form: a worked solution, whose last line has the answer.
_MARKED = re.compile(r"(?:^|\s)####(?!#)[ \t]*(\S[^\n]*)\Z")
_NUMBER = re.compile(r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,4})?", re.ASCII)
_TRUTH = re.compile(r"\b(true|false)\b", re.IGNORECASE)


def _number_in(text: str) -> Decimal | None:
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


def _after_mark(text: str) -> str | None:
    marked = _MARKED.search(text.strip())
    return marked[1] if marked else None


def _is_number(number: Decimal | None, answer: float | Decimal) -> bool:
    if number is None or not isinstance(answer, float):
        return number == answer
    # A column of float32 holds 0.1 as 0.10000000149.
    could_be_rounded = not answer.is_integer() and abs(number) < 2**24
    return float(number) == answer or (could_be_rounded and struct.unpack("f", struct.pack("f", number))[0] == answer)


def _is_structure(text: str, answer: Any) -> bool:
    for parse in (json.loads, ast.literal_eval):
        try:
            return bool(parse(text) == answer)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return False


def _as_seen(text: str) -> str:
    """Text from a web page or a Mac has spaces and accents that look like the usual ones."""
    return unicodedata.normalize("NFC", re.sub("[\u00a0\u202f]", " ", text).strip())


def _exact_match(reply: str, answer: Any) -> bool:
    reply = reply.strip()
    if isinstance(answer, str) and (final := _after_mark(answer)):
        reply, number = _after_mark(reply) or reply, _number_in(final)
        answer = final if number is None else number
    if isinstance(answer, bool):
        return reply.lower() == str(answer).lower()
    if isinstance(answer, int | float | Decimal):
        return _is_number(_number_in(reply), answer)
    if isinstance(answer, list | tuple | dict):
        return _is_structure(reply, list(answer) if isinstance(answer, tuple) else answer)
    return _as_seen(reply) == _as_seen(str(answer))


def _latex_of(answer: Any) -> str:
    if isinstance(answer, list | tuple):
        return _latex_of(answer[0]) if len(answer) == 1 else f"[{', '.join(map(_latex_of, answer))}]"
    if isinstance(answer, float | Decimal):
        # Without an exponent, whose e would be Euler's number.
        return f"{Decimal(str(answer)).normalize():f}"
    text = str(answer)
    final = _after_mark(text) or text
    number = _number_in(final.strip())
    return final if number is None else f"{number:f}"


def _parse(text: str) -> Any:
    import math_verify

    return math_verify.parse(text, parsing_timeout=_time_limit_s())


def _time_limit_s() -> int | None:
    """math_verify's own needs the main thread."""
    return 5 if threading.current_thread() is threading.main_thread() else None


@functools.lru_cache(maxsize=256)
def _parse_answer(answer: str) -> Any:
    # Bare LaTeX is found only between delimiters, and prose only without them.
    is_prose = "$" in answer or "\\boxed" in answer or "\n" in answer
    return _parse(answer if is_prose else f"${answer}$")


def _math_verify(reply: str, answer: Any) -> bool | None:
    import math_verify

    if isinstance(answer, bool):
        return [word.lower() for word in _TRUTH.findall(reply)[-1:]] == [str(answer).lower()]
    if not (gold := _parse_answer(_latex_of(answer))):
        return None
    if _exact_match(reply, answer):
        return True
    # The mark also starts a heading in Markdown.
    number = _number_in(_after_mark(reply) or reply.strip())
    given = _parse(reply if number is None else f"${number:f}$")
    return bool(math_verify.verify(gold, given, timeout_seconds=_time_limit_s()))


def last_answer(completion: str | list[dict[str, Any]]) -> str:
    """An episode that a limit has cut short ends with its environment's words, which earn nothing."""
    if isinstance(completion, str):
        return completion
    return next(message.get("content") or "" for message in reversed(completion) if message["role"] == "assistant")


def _is_missing(answer: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    if isinstance(answer, str):
        return not answer.strip()
    return answer is None or (isinstance(answer, float) and math.isnan(answer))


_JUDGES: dict[str, Callable[[str, Any], bool | None]] = {"exact_match": _exact_match, "math_verify": _math_verify}


class BuiltinReward:
    """1 or 0, and None for a row without an answer that can be read."""

    def __init__(self, name: str, column: str, stops: Sequence[str] = ()) -> None:
        if name == "math_verify":
            try:
                # Now, so that its first call's time is not spent on it.
                importlib.import_module(name)
            except ImportError as error:
                raise BadInput('the reward math_verify needs its package: pip install "noria[math]"') from error
        self.__name__, self.column, self._stops = name, column, stops

    def check_columns(self, columns: Sequence[str]) -> None:
        if not find_column(columns, self.column):
            raise BadInput(
                f"the reward {self.__name__} needs the column {self.column!r}, and there are only {list(columns)}; "
                "answer_column chooses one"
            )

    def __call__(self, completions: list[Any], in_reasoning: bool = False, **columns: Any) -> list[bool | None]:
        """`in_reasoning` says that the prompt has opened the model's reasoning."""
        answers = columns[find_column(columns, self.column) or self.column]
        replies = [reply_of(last_answer(completion), in_reasoning) for completion in completions]
        return [self._judge(reply, answer) for reply, answer in zip(replies, answers, strict=True)]

    def _judge(self, reply: str | None, answer: Any) -> bool | None:
        answer = answer.tolist() if hasattr(answer, "tolist") else answer
        if _is_missing(answer):
            return None
        if reply is None:
            return False
        judge = _JUDGES[self.__name__]
        # A stop string may be part of the answer, or only mark its end.
        ends = [end for stop in self._stops if (end := reply.find(stop)) >= 0]
        return True if ends and judge(reply[: min(ends)], answer) else judge(reply, answer)
