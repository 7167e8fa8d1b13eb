"""An episode's messages as tokens.

A conversation is never rendered a second time. What the model has read and sampled stays as it is, and each reply is
appended to it. So a template that rewrites history, by dropping earlier reasoning for instance, cannot make the trained
tokens differ from the sampled ones.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from noria._core import BadInput
from noria.task.data import Messages
from noria.task.episodes.environments import Tool
from noria.task.text import Text
from noria.task.tool_calls.parser import CallParser

Message = dict[str, Any]
_QUESTION = {"role": "user", "content": "?"}
# Text that no template has of its own.
_ANSWER, _PROBE = "noria7answer", "noria7probe"


class Dialogue:
    def __init__(self, text: Text, calls_tools: bool) -> None:
        self._text, self._calls_tools = text, calls_tools
        tokenizer = text.tokenizer
        added = tokenizer.added_tokens_decoder
        self._special_ids = {token_id for token_id, token in added.items() if token.special}
        self._special_text = re.compile("|".join(re.escape(added[i].content) for i in self._special_ids) or "(?!)")

    def check(self, tools: Sequence[Tool]) -> None:
        """Throws BadInput unless the chat template can show these tools and their results."""
        answer: Message = {"role": "assistant", "content": _ANSWER}
        reply = {"role": "user", "content": _PROBE}
        if self._calls_tools:
            answer["tool_calls"] = [{"type": "function", "function": {"name": "tool", "arguments": {}}}]
            reply |= {"role": "tool", "name": "tool"}
        try:
            opening = self._text.decode(self.opening([_QUESTION], tools))
            shows_reply = _PROBE in self._text.decode(self.bridge(answer, [reply], 0))
        except Exception as error:
            raise BadInput(f"the chat template cannot hold an episode: {error}") from None
        if not shows_reply or (self._calls_tools and not all(tool.__name__ in opening for tool in tools)):
            raise BadInput(
                "the model's chat template leaves out tools or their results; choose a model that calls tools, "
                "or name in reply_tool the one method that gets each plain answer"
            )
        if self._calls_tools:
            self._parser = CallParser(self._text.tokenizer)

    def opening(self, prompt: Messages, tools: Sequence[Tool]) -> list[int]:
        return self._text.render(prompt, tools if self._calls_tools else ())

    def read(self, sampled: list[int], context: list[int], tools: Sequence[Tool]) -> Message:
        if not self._calls_tools:
            return {"role": "assistant", "content": self._text.decode(sampled)}
        return self._parser.parse(sampled, context, tools)

    def bridge(
        self, answer: Message, replies: Messages, last_token: int, options: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The tokens from the end of a sampled answer to the start of the next, taken from a short stand-in for it."""
        stand_in: Message = {"role": "assistant", "content": _ANSWER}
        if calls := answer.get("tool_calls"):
            names = [call["function"]["name"] for call in calls]
            stand_in["tool_calls"] = [{"type": "function", "function": {"name": n, "arguments": {}}} for n in names]
        before = self._text.render([_QUESTION, stand_in], ask=False, options=options)
        inert = [reply | {"content": self.inert(reply["content"])} for reply in replies]
        after = self._text.render([_QUESTION, stand_in, *inert], options=options)
        # Some templates also close a finished conversation, with a token that an open one lacks.
        closers = (t for t in reversed(before) if t in self._special_ids and after.count(t) >= before.count(t))
        closer = next(closers, -1)
        places = [place for place, token in enumerate(after) if token == closer][: before.count(closer)]
        if not places or _ANSWER in self._text.decode(after[places[-1] :]):
            raise ValueError("no special token closes the assistant's turn")
        # The model has not closed a turn that the length limit cut short.
        return after[places[-1] + (last_token in self._special_ids) :]

    def inert(self, text: str) -> str:
        """An environment's text stays text: a zero-width space breaks up whatever spells a special token."""
        return self._special_text.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)
