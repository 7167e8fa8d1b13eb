"""Telling a model's reasoning from its reply."""

import re

OPENING = ("<think>", "<thinking>", "[THINK]")
CLOSING = ("</think>", "</thinking>", "[/THINK]")
TAGS = OPENING + CLOSING
_TAG = re.compile("|".join(map(re.escape, TAGS)))


def reply_of(text: str, opened: bool = False) -> str | None:
    """What follows the reasoning, or None if that never ends. `opened` says that the text begins within reasoning."""
    tags = list(_TAG.finditer(text))
    if not tags:
        return None if opened else text
    return text[tags[-1].end() :] if tags[-1][0] in CLOSING else None


def is_just_opened(prompt: str) -> bool:
    """A tag further up may be just an instruction."""
    return prompt.rstrip().endswith(OPENING)
