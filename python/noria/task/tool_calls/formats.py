"""How each family of models marks its calls, and which family a chat template belongs to."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from noria.task.tool_calls import syntax
from noria.task.tool_calls.syntax import Call, Found, Schemas

Notation = Callable[[str, int, Schemas], Found]

# The end of the turn closes a call too.
_CLOSED = re.compile(r"\s*(?:</tool_call>|\Z)")
_MAYBE_CLOSED = re.compile(r"(?:\s*</tool_call>)?")


@dataclass(frozen=True)
class Opener:
    text: str
    notations: tuple[Notation, ...]
    # Whether the text is itself the start of the notation.
    included: bool = False
    # Whether it counts only at the start of the reply.
    leading: bool = False
    closer: re.Pattern[str] = _MAYBE_CLOSED

    def read(self, text: str, place: int, schemas: Schemas) -> Found | None:
        for notation in self.notations:
            with contextlib.suppress(ValueError, RecursionError):
                calls, end = notation(text, place if self.included else place + len(self.text), schemas)
                return calls, syntax.expect(self.closer, text, end).end()
        return None


@dataclass(frozen=True)
class Format:
    # What the chat template has in its source.
    sign: str
    openers: tuple[Opener, ...]
    # What stands before the tool's name, and after it.
    around_name: tuple[str, str]
    # Special tokens within a call.
    inner_marks: tuple[str, ...] = ()

    def split(self, text: str, schemas: Schemas, at_start: bool) -> tuple[list[str], list[Call]]:
        """The calls in a reply, and the texts before, between and after them. A malformed call is such text."""
        texts: list[str] = []
        calls: list[Call] = []
        start = len(text) - len(text.lstrip()) if at_start else -1
        taken = 0
        for match in re.finditer("|".join(re.escape(opener.text) for opener in self.openers), text):
            place = match.start()
            fitting = (o for o in self.openers if text.startswith(o.text, place) and (place == start or not o.leading))
            if place >= taken and (found := next(filter(None, (o.read(text, place, schemas) for o in fitting)), None)):
                texts.append(text[taken:place])
                calls += found[0]
                taken = found[1]
        return [*texts, text[taken:]], calls


_TAGGED_JSON = Opener("<tool_call>", (syntax.read_json,), closer=_CLOSED)
_FUNCTION = Opener("<function=", (syntax.read_function,), included=True)
_MISTRAL = Opener("[TOOL_CALLS]", (syntax.read_json, syntax.read_named))

# Qwen3.5 and Qwen3-Coder.
XML = Format(
    r"(?s)<tool_call>.*<parameter=",
    (Opener("<tool_call>", (syntax.read_function,), closer=_CLOSED), _FUNCTION),
    ("<tool_call>\n<function=", ">\n"),
    ("</tool_call>",),
)
# Qwen2.5, Qwen3, Granite 4 and Hermes. GLM has the same tags around a notation of its own.
HERMES = Format(
    r"(?s)\A(?!.*<arg_key>).*<tool_call>",
    (_TAGGED_JSON,),
    ('<tool_call>\n{"name": "', '", "arguments":'),
    ("</tool_call>",),
)
# Granite 3 is asked for the first opener, and also uses the others.
GRANITE = Format(
    r"<\|tool_call\|>",
    (
        Opener("<|tool_call|>", (syntax.read_json,)),
        Opener("<tool_call>", (syntax.read_json,)),
        Opener("[", (syntax.read_unmarked_json,), included=True, leading=True),
    ),
    ('<|tool_call|>[{"name": "', '", "arguments":'),
)
MISTRAL = Format(r"\[ARGS\]", (_MISTRAL,), ("[TOOL_CALLS]", "[ARGS]"), ("[CALL_ID]", "[ARGS]"))
MISTRAL_LISTS = Format(r"\[TOOL_CALLS\]", (_MISTRAL,), ('[TOOL_CALLS][{"name": "', '", "arguments":'))
LLAMA = Format(
    r"<\|start_header_id\|>ipython",
    (
        Opener("<|python_tag|>", (syntax.read_json, syntax.read_function, syntax.read_python, syntax.read_code)),
        _FUNCTION,
        Opener('{"name"', (syntax.read_unmarked_json,), included=True),
        Opener("{", (syntax.read_unmarked_json,), included=True, leading=True),
        Opener("[", (syntax.read_unmarked_json, syntax.read_python), included=True, leading=True),
    ),
    ('{"name": "', '", "parameters":'),
)


def template_of(tokenizer: Any) -> str:
    """The source of the chat template that a chat with tools gets."""
    template = tokenizer.chat_template or ""
    return str(template.get("tool_use", template.get("default", "")) if isinstance(template, dict) else template)


def format_of(tokenizer: Any) -> Format | None:
    template = template_of(tokenizer)
    known = (XML, HERMES, GRANITE, MISTRAL, MISTRAL_LISTS, LLAMA)
    return next((each for each in known if re.search(each.sign, template)), None)
