"""Whether a teacher reads the student's token ids as the student means them. It may have more tokens."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from noria._core import BadInput

_WHY = "distillation compares the two models token by token, so choose a teacher with the student's tokenizer"
_PROBES, _PROBE_TOKENS, _ADDED_TOKENS = 8, 12, 16


def check_vocabulary(student: Any, folder: Path, trust_remote_code: bool) -> None:
    from transformers import AutoTokenizer

    try:
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code).get_vocab()
    except Exception as error:
        raise BadInput(f"its tokenizer cannot be loaded: {error}") from None
    differing = sorted((number, text) for text, number in student.get_vocab().items() if theirs.get(text) != number)
    if differing:
        number, text = differing[0]
        found = f"its token {theirs[text]}" if text in theirs else "not one of its tokens"
        raise BadInput(
            f"it has another vocabulary: {len(differing)} tokens differ, such as the student's token {number}, "
            f"{text!r}, which is {found}; {_WHY}"
        )


def check_tokenization(student: Any, tokens_read: Callable[[list[str]], list[list[int]]], url: str) -> None:
    """For a server, whose vocabulary shows only in how it reads text. `tokens_read` leaves out each first token."""
    spread = range(0, len(student), max(1, len(student) // (_PROBES * _PROBE_TOKENS)))
    probes = [spread[start::_PROBES] for start in range(_PROBES)] + [
        sorted(student.added_tokens_decoder)[:_ADDED_TOKENS]
    ]
    texts = ["It is " + student.decode(list(tokens)) for tokens in probes]
    for text, theirs in zip(texts, tokens_read(texts), strict=True):
        own = student(text, add_special_tokens=False).input_ids[1:]
        # It may add tokens of its own at either end.
        if not any(theirs[start : start + len(own)] == own for start in range(len(theirs))):
            raise BadInput(
                f"the teacher at {url} has another vocabulary: it reads {text!r:.60} as other tokens than the student; "
                + _WHY
            )
