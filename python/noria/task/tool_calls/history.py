"""Earlier calls and their results, for the chat templates that do not take them in OpenAI's form."""

import hashlib
import json
import re
from typing import Any

from noria.chat import Message, Messages, for_template
from noria.task.tool_calls import formats


def for_tokenizer(messages: list[Any], tokenizer: Any) -> Messages:
    """`for_template`, and then what this tokenizer's template needs to show every call and result."""
    ready = for_template(messages)
    if not any("tool_calls" in message or message["role"] == "tool" for message in ready):
        return ready
    form, template = formats.format_of(tokenizer), formats.template_of(tokenizer)
    if form is formats.GRANITE and "tool_calls" not in template:
        role = "tool_response" if "'tool_response'" in template else "tool"
        return [m | {"role": role} if m["role"] == "tool" else _as_granite_writes(m) for m in ready]
    if form is formats.LLAMA:
        return list(map(_as_llama_writes, ready))
    if form in (formats.MISTRAL, formats.MISTRAL_LISTS):
        return _with_short_ids(ready)
    if re.search(r"\.thinking\b|\[.thinking.\]", template):
        return [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in ready]
    return ready


def _as_granite_writes(message: Message) -> Message:
    """Its template shows only a message's content."""
    if "tool_calls" not in message:
        return message
    return _with_text(message, "<|tool_call|>" + json.dumps(_calls_of(message, "arguments"), ensure_ascii=False))


def _as_llama_writes(message: Message) -> Message:
    """Its template refuses a message with several calls."""
    if len(message.get("tool_calls", ())) < 2:
        return message
    calls = _calls_of(message, "parameters")
    return _with_text(message, "; ".join(json.dumps(call, ensure_ascii=False) for call in calls))


def _calls_of(message: Message, key: str) -> list[dict[str, Any]]:
    functions = [call.get("function", call) for call in message["tool_calls"]]
    return [{"name": function["name"], key: function.get("arguments", {})} for function in functions]


def _with_text(message: Message, calls: str) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"} | {
        "content": message["content"] + calls
    }


def _with_short_ids(messages: Messages) -> Messages:
    """Mistral's templates refuse any id but nine letters and digits. A result without one answers the next call."""
    unanswered: list[str] = []
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered = [_short(call.get("id") or f"{place}.{index}") for index, call in enumerate(calls)]
            message["tool_calls"] = [call | {"id": short} for call, short in zip(calls, unanswered, strict=True)]
        elif message["role"] == "tool":
            next_id = unanswered.pop(0) if unanswered else ""
            message["tool_call_id"] = _short(message.get("tool_call_id") or next_id)
    return messages


def _short(call_id: str) -> str:
    return call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]
