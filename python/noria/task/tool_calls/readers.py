"""Readers take an answer's text as it comes, and sort it into reasoning, content and calls."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from noria.task import reasoning
from noria.task.tool_calls.formats import Format
from noria.task.tool_calls.syntax import Call, Schemas, make_call

_CLOSING = re.compile("|".join(map(re.escape, reasoning.CLOSING)))


@dataclass
class Piece:
    """What has become certain. The pieces of an answer add up to it, however its text was cut up."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class Reader(Protocol):
    def read(self, text: str) -> Piece: ...

    def finish(self, text: str, end: str) -> Piece:
        """Calls come only here. `end` is the token that ended the turn, or empty if the answer was cut short."""


class FormatReader:
    def __init__(self, form: Format, schemas: Schemas, in_reasoning: bool) -> None:
        self._format, self._schemas = form, schemas
        self._marks = [opener.text for opener in form.openers if not opener.leading]
        self._leading = tuple(opener.text for opener in form.openers if opener.leading)
        self._held = ""
        self._in_reasoning = self._has_reasoned = in_reasoning
        # Whether nothing of the reasoning, or of the reply after it, has been given out.
        self._at_start = True

    def read(self, text: str) -> Piece:
        self._held += text
        piece = Piece(self._pass_reasoning())
        if self._in_reasoning:
            piece.reasoning = self._take_before([*self._marks, *reasoning.CLOSING])
        elif not self._at_start or not self._may_begin_otherwise():
            piece.content = self._take_before(self._marks)
        return piece

    def finish(self, text: str, end: str) -> Piece:
        self._held += text
        thought = self._pass_reasoning()
        texts, calls = self._format.split(self._held, self._schemas, self._at_start and not self._in_reasoning)
        if self._in_reasoning:
            # A call within reasoning is a draft, unless the model ends its turn with it.
            if calls and end and not "".join(texts[1:]).strip():
                return Piece(texts[0].rstrip(), calls=calls)
            return Piece(self._held.rstrip())
        if not calls:
            return Piece(thought, self._held)
        content = texts[0].rstrip() + "".join(f"\n{text.strip()}" for text in texts[1:] if text.strip())
        return Piece(thought, content.lstrip("\n") if self._at_start and not texts[0].strip() else content, calls)

    def _may_begin_otherwise(self) -> bool:
        start = self._held.lstrip()
        may_reason = not self._has_reasoned and any(tag.startswith(start) for tag in reasoning.OPENING)
        return may_reason or start.startswith(self._leading)

    def _pass_reasoning(self) -> str:
        """Drops the tags around the reasoning. Gives the rest of it once it is closed."""
        if self._at_start and not self._has_reasoned:
            start = self._held.lstrip()
            if tag := next(filter(start.startswith, reasoning.OPENING), None):
                self._held, self._in_reasoning, self._has_reasoned = start[len(tag) :], True, True
        if self._at_start and self._has_reasoned:
            self._held = self._held.lstrip()
        if not self._in_reasoning or not (closing := _CLOSING.search(self._held)):
            return ""
        thought, self._held = self._held[: closing.start()], self._held[closing.end() :].lstrip()
        self._in_reasoning, self._at_start = False, True
        return thought.rstrip()

    def _take_before(self, marks: Iterable[str]) -> str:
        """Holds back all from the first mark, or from what may become one, and the space before that."""
        taken = self._held[: min(_place_of(mark, self._held) for mark in marks)].rstrip()
        self._held = self._held[len(taken) :]
        self._at_start &= not taken
        return taken


class TemplateReader:
    """By a `response_template`, which transformers applies."""

    def __init__(self, tokenizer: Any, template: Any, prompt: str, tools: list[Any], special: re.Pattern[str]) -> None:
        self._start = functools.partial(tokenizer.get_response_parser, template, prefix=prompt, tools=tools)
        self._special = special
        self._stream: Any = None
        self._text = ""
        self._seen = {"reasoning": "", "content": ""}
        self._given = dict(self._seen)

    def read(self, text: str) -> Piece:
        self._text += text
        if self._stream is None:
            self._stream = self._start()
        try:
            events = self._stream.feed(text) if self._stream else []
        except Exception:
            self._stream, events = False, []
        for event in events:
            if event["type"] == "region_chunk" and not event["dirty"] and (kind := _KINDS.get(event["field"])):
                self._seen[kind] += event["text"]
        return Piece(self._news("reasoning", self._seen), self._news("content", self._seen))

    def finish(self, text: str, end: str) -> Piece:
        self._text += text
        try:
            parser = self._start()
            parser.feed(self._text + end)
            message = parser.finalize()[0]
            functions = [call.get("function", call) for call in message.get("tool_calls") or []]
            calls = [make_call(function["name"], function.get("arguments")) for function in functions]
        except Exception:
            # The template's parsers raise what they like at a malformed call.
            rest = self._special.sub("", self._text)
            for given in filter(None, self._given.values()):
                rest = rest.partition(given)[2]
            return Piece(content=rest)
        texts = dict.fromkeys(self._seen, "") | {_KINDS[key]: str(message[key]) for key in _KINDS if message.get(key)}
        return Piece(self._news("reasoning", texts), self._news("content", texts), calls)

    def _news(self, kind: str, texts: dict[str, str]) -> str:
        given, text = self._given[kind], self._special.sub("", texts[kind]).strip()
        if not text.startswith(given):
            return ""
        self._given[kind] = text
        return text[len(given) :]


_KINDS = {"content": "content"} | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning")


def _place_of(mark: str, text: str) -> int:
    if (place := text.find(mark)) >= 0:
        return place
    return next(p for p in range(max(len(text) - len(mark) + 1, 0), len(text) + 1) if mark.startswith(text[p:]))
