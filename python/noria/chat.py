"""Chat messages: from the shapes that datasets keep them in, to what a chat template reads.

Training prompts and the replica's chat route both go through `for_template`. Each function throws ValueError with a
cause for the user.
"""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]
Messages = list[Message]

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant"} | {role: role for role in ("system", "user", "assistant", "tool")}
_EXPORTED = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:.*\]\s*""", re.DOTALL)


def read_prompt(value: Any, columnar: bool = False) -> str | Messages:
    """A dataset's prompt as text, or as messages in OpenAI's form.

    A columnar format gives each nested object the keys of all the others, with None where it had none.
    """
    value = value if type(value) is str else _builtin(value)
    if isinstance(value, str) and _EXPORTED.fullmatch(value):
        value = _parse_exported(value)
    if isinstance(value, str) and value:
        return value
    if isinstance(value, dict) and isinstance(value.get("role", value.get("from")), list):
        # A list for each key, as a `Sequence` of structs in `datasets` has.
        value = [dict(zip(value, values, strict=True)) for values in zip(*value.values(), strict=True)]
    elif isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not value:
        raise ValueError(f"must be text, or messages with a 'role' and a 'content', not {value!r:.60}")
    return [_read_message(_without_none(message) if columnar else message) for message in value]


def read_tools(value: Any, columnar: bool = False) -> list[dict[str, Any]]:
    """A dataset's JSON schemas of tools. A table may hold the list, or each of them, as text."""
    tools = (json.loads(value or "[]") if isinstance(value, str) else _builtin(value)) or []
    if isinstance(tools, list):
        tools = [
            json.loads(tool) if isinstance(tool, str) else _without_none(tool) if columnar else tool for tool in tools
        ]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"'tools' must be a list of JSON schemas, not {value!r:.60}")
    return tools


def for_template(messages: list[Any]) -> Messages:
    """With text for content, objects for the arguments of tool calls, and no key that is None."""
    return list(map(_for_template, messages))


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ValueError(f"a message's content must be text, not {content!r:.60}")
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            kind = f"a part of type {part.get('type')!r}" if isinstance(part, dict) else f"{part!r:.60}"
            raise ValueError(f"a message's content must be text, or parts of type 'text' with a 'text', not {kind}")
    return "\n".join(part["text"] for part in content)


def _for_template(message: object) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError("each message must be an object with a role")
    # Templates ask whether a message has the key `tool_calls`, not whether it has any calls.
    ready = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    if calls := message.get("tool_calls"):
        ready["tool_calls"] = list(map(_with_parsed_arguments, json.loads(calls) if isinstance(calls, str) else calls))
    return ready | {"content": text_of(message.get("content"))}


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's form has them as JSON text, which a template would put in quotes."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), str):
        return call
    try:
        return call | {"function": function | {"arguments": json.loads(function["arguments"] or "{}")}}
    except ValueError:
        return call


def _read_message(given: Any) -> Message:
    message = given
    if isinstance(given, dict) and "role" not in given:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in given.items()}
    is_message = isinstance(message, dict) and isinstance(message.get("role"), str)
    if not is_message or (message.get("content") is None and message["role"] != "assistant"):
        raise ValueError(f"must be text, or messages with a 'role' and a 'content', not {given!r:.60}")
    try:
        text_of(message.get("content"))
    except ValueError as error:
        raise ValueError(f"cannot be read by a text model: {error}") from None
    return {**message, "role": _ROLES.get(message["role"].lower(), message["role"]), "content": message.get("content")}


def _parse_exported(text: str) -> Any:
    """A table's cell holds a chat as JSON, or as Python prints a list, or as NumPy prints an array."""
    for parse in (json.loads, lambda text: ast.literal_eval(text.strip().replace("}\n {", "}, {"))):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise ValueError(f"looks like messages, but is neither JSON nor Python: {text!r:.60}; save chats as JSON Lines")


def _builtin(value: Any) -> Any:
    """pandas and NumPy give arrays for lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _builtin(each) for key, each in value.items()}
    return list(map(_builtin, value)) if isinstance(value, list | tuple) else value


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(each) for key, each in value.items() if each is not None}
    return list(map(_without_none, value)) if isinstance(value, list) else value
