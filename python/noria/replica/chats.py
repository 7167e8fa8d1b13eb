"""The text of the chat route: a request's prompt, and the tool calls in its answers."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from noria._core import BadInput
from noria.task.tool_calls.history import for_tokenizer
from noria.task.tool_calls.parser import CallParser, for_openai, message_of

AnswerReader = Callable[[str, bool, int | None], str]


class Chats:
    """`tokenizer` is called only when a chat needs it."""

    def __init__(self, tokenizer: Callable[[], Any]) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def _parser(self) -> CallParser:
        return CallParser(self._tokenizer())

    def render(self, body: str) -> str:
        """Throws BadInput for any fault of the request's messages or tools."""
        request = json.loads(body)
        tools = _tools_of(request)
        must_call, name = _choice_of(request, tools)
        try:
            text: str = self._tokenizer().apply_chat_template(
                for_tokenizer(request["messages"], self._tokenizer()),
                tools=tools or None,
                add_generation_prompt=request.get("add_generation_prompt", True),
                continue_final_message=request.get("continue_final_message", False),
                tokenize=False,
                # Named here so that the keywords cannot bring a template of their own.
                chat_template=None,
                **(request.get("chat_template_kwargs") or {}),
            )
        except Exception as error:
            raise BadInput(f"cannot apply the chat template: {error}") from None
        if not tools or request.get("tool_choice") == "none":
            return text
        parser = self._parser
        return text + "".join(parser.begin(text, name)) if must_call else text

    def decode_calls(self, tokens: Sequence[int]) -> str:
        return self._parser.decode(tokens)

    def read_calls(self, body: str, prompt: Sequence[int]) -> Callable[[], AnswerReader]:
        request = json.loads(body)
        tools, parser = request["tools"], self._parser
        must_call, name = _choice_of(request, tools)
        most = 1 if name or request.get("parallel_tool_calls") is False else None

        def start() -> AnswerReader:
            reader = parser.reader(prompt, tools)
            unread = [parser.begin("", name)[1]] if must_call else []

            def read(text: str, last: bool, end: int | None) -> str:
                text = unread.pop() + text if unread else text
                piece = reader.finish(text, "" if end is None else parser.spell(end)) if last else reader.read(text)
                piece.calls = piece.calls[:most]
                message = for_openai(message_of(piece))
                del message["role"]
                if request.get("stream"):
                    for index, call in enumerate(message.get("tool_calls", [])):
                        call["index"] = index
                return json.dumps(message)

            return read

        return start


def _name_of(tool: Any) -> str | None:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("parameters"), dict | None):
        return None
    return function["name"] if isinstance(function.get("name"), str) else None


def _tools_of(request: dict[str, Any]) -> list[Any]:
    tools = [] if request.get("tools") is None else request["tools"]
    if not isinstance(tools, list) or not all(map(_name_of, tools)):
        raise BadInput("tools must be a list of functions, each with a name and an object as its parameters")
    return tools


def _choice_of(request: dict[str, Any], tools: list[Any]) -> tuple[bool, str | None]:
    """Whether the model must call a tool, and which one if it has no choice."""
    choice = request.get("tool_choice")
    if choice in (None, "auto", "none"):
        return False, None
    if tools and (choice == "required" or _name_of(choice) in map(_name_of, tools)):
        return True, _name_of(choice)
    raise BadInput('tool_choice must be "auto" or "none", or with tools "required" or one of those functions')
