"""From the tokens that a model sampled to its message."""

import copy
import json
import re
import secrets
import string
from collections.abc import Sequence
from typing import Any

from noria._core import BadInput
from noria.chat import Message
from noria.task import reasoning
from noria.task.tool_calls.formats import format_of
from noria.task.tool_calls.readers import FormatReader, Piece, Reader, TemplateReader
from noria.task.tool_calls.syntax import Schemas

# Enough to hold a tag that opens reasoning, a byte at a time, and the space after it.
_PROMPT_TAIL = 16


class CallParser:
    """For one tokenizer. Any thread may use it. A tool is a function, or its schema in OpenAI's form."""

    def __init__(self, tokenizer: Any) -> None:
        """Throws BadInput if the model's way of writing calls is unknown."""
        self._tokenizer = tokenizer
        self._template = getattr(tokenizer, "response_template", None)
        self._format = None if self._template else format_of(tokenizer)
        if not self._format:
            self._template = self._template or _template_from_trl(tokenizer)
            try:
                tokenizer.get_response_parser(self._template, prefix="", tools=[])
            except Exception as error:
                raise BadInput(f"the tokenizer's response_template cannot be used: {error}") from None
        self._special = {n: token.content for n, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special_text = re.compile("|".join(map(re.escape, self._special.values())) or "(?!)")
        self._hidden: set[int] = set()
        if form := self._format:
            marks = {*reasoning.TAGS, *form.inner_marks, *(opener.text for opener in form.openers)}
            self._hidden = {number for number, text in self._special.items() if text not in marks}
        # A model's head may have more rows than its tokenizer has tokens.
        self._known = len(tokenizer)

    def parse(self, sampled: Sequence[int], prompt: Sequence[int], tools: Sequence[Any], begun: str = "") -> Message:
        """The message as chat templates and rewards take it. `begun` is the prompt's end, if it is from `begin`."""
        ended = bool(sampled) and sampled[-1] in (self._hidden if self._format else self._special)
        text = self.decode(sampled[:-1] if ended else sampled)
        end = self.spell(sampled[-1]) if ended else ""
        return message_of(self.reader(prompt, tools).finish(begun + text, end))

    def decode(self, tokens: Sequence[int]) -> str:
        """With the special tokens that a reader needs."""
        shown = [token for token in tokens if token not in self._hidden and token < self._known]
        return str(self._tokenizer.decode(shown, clean_up_tokenization_spaces=False))

    def spell(self, token: int) -> str:
        return str(self._tokenizer.decode([token])) if token < self._known else ""

    def reader(self, prompt: Sequence[int], tools: Sequence[Any]) -> Reader:
        """For the text of one answer, from `decode`."""
        if self._format:
            opened = reasoning.is_just_opened(self.decode(prompt[-_PROMPT_TAIL:]))
            return FormatReader(self._format, _schemas_of(tools), opened)
        return TemplateReader(self._tokenizer, self._template, self.decode(prompt), list(tools), self._special_text)

    def begin(self, prompt: str, name: str | None) -> tuple[str, str]:
        """What to append to a prompt so that the answer is a call: the end of any reasoning, and the call's start."""
        if not self._format:
            raise BadInput('tool_choice must be "auto" or "none" for a model that is read by a response_template')
        tags = zip(reasoning.OPENING, reasoning.CLOSING, strict=True)
        closing = next((f"\n{end}\n\n" for start, end in tags if prompt.rstrip().endswith(start)), "")
        before, after = self._format.around_name
        # A name's first token may begin with the equals sign.
        return closing, before + name + after if name else before.removesuffix("=")


def message_of(piece: Piece) -> Message:
    message: Message = {"role": "assistant", "content": piece.content}
    if piece.reasoning:
        message["reasoning_content"] = piece.reasoning
    if piece.calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
            | ({"id": call["id"]} if "id" in call else {})
            for call in piece.calls
        ]
    return message


def for_openai(message: Message) -> Message:
    """As OpenAI's API answers: each call has an id and JSON text for arguments, and calls alone have no content."""
    if not message.get("tool_calls"):
        return message
    calls: dict[str, Any] = {}
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        call_id = call["id"] if call.get("id") and call["id"] not in calls else _new_id()
        calls[call_id] = {"id": call_id, "type": "function", "function": call["function"] | {"arguments": arguments}}
    return message | {"content": message["content"] or None, "tool_calls": list(calls.values())}


def _new_id() -> str:
    """In the only form that Mistral's templates take."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _schemas_of(tools: Sequence[Any]) -> Schemas:
    from transformers.utils import get_json_schema

    schemas = {}
    for tool in tools:
        described = get_json_schema(tool) if callable(tool) else tool
        function = described.get("function", described)
        properties = (function.get("parameters") or {}).get("properties")
        schemas[function["name"]] = properties if isinstance(properties, dict) else {}
    return schemas


def _template_from_trl(tokenizer: Any) -> Any:
    unknown = (
        "the model's tool calls cannot be read: its chat template is not of a family that Noria knows, "
        "and its tokenizer has no response_template"
    )
    try:
        from trl.chat_template_utils import add_response_schema

        return add_response_schema(copy.copy(tokenizer)).response_template
    except ImportError:
        raise BadInput(f'{unknown}; TRL has some more: pip install "noria[tools]"') from None
    except ValueError:
        raise BadInput(unknown) from None
