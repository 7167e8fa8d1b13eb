"""From a chat request to the tokens that the model reads, and from its answer to a message."""

import contextlib
import json

from noria._core import BadInput
from noria.chat import Message, Messages, for_template
from noria.task.agents.policy import Policy
from noria.task.agents.protocol import ApiError, ChatRequest
from noria.task.agents.tree import Tree, Turn
from noria.task.tool_calls.parser import message_of

# The template's caller drops it, and asks for a new answer.
_NEW_TURN = {"role": "assistant", "content": ""}
# Enough tokens to show whether a prompt has just opened the model's reasoning.
_TAIL = 16


class Conversation:
    """One request. It continues the exact tokens of an earlier answer if its messages go on from that."""

    def __init__(self, policy: Policy, tree: Tree, request: ChatRequest) -> None:
        """Throws ApiError."""
        self._policy, self._tree, self._request = policy, tree, request
        self._tools, self._options = request.tools or [], request.chat_template_kwargs or {}
        self._names = [tool["function"]["name"] for tool in self._tools]
        self._reads_calls = bool(self._tools) and request.tool_choice != "none"
        self._frame = json.dumps([self._tools, self._options], sort_keys=True)
        if "chat_template" in self._options:
            raise ApiError("chat_template_kwargs cannot bring a chat template")
        try:
            self._messages = list(map(_checked, for_template(request.messages)))
        except (ValueError, TypeError) as error:
            raise ApiError(f"messages: {error}") from None
        ends_with_answer = self._messages[-1]["role"] == "assistant"
        self._continues = ends_with_answer and bool(request.continue_final_message)
        self._earlier = self._messages[:-1] if self._continues else self._messages
        self._parent, self._prompt = self._render([_NEW_TURN] if ends_with_answer and not self._continues else [])
        try:
            self._parser = policy.parser if self._reads_calls else None
            closing, self._begun = self._begin_call()
        except BadInput as error:
            raise ApiError(str(error)) from None
        self._prompt += self._encode(closing)
        self.context = self._prompt + self._encode(self._begun)

    def record(self, sampled: list[int]) -> Message:
        """Enters an answer in the tree. Its message ends before any of the request's stop strings."""
        parser = self._parser
        text = parser.decode(sampled) if parser else self._policy.text.decode(sampled)
        end, stop = min(((text.find(stop), stop) for stop in self._request.stop if stop in text), default=(None, ""))
        message: Message = {"role": "assistant", "content": text[:end]}
        if parser and stop:
            message = message_of(parser.reader(self._prompt, self._tools).finish(self._begun + text[:end], ""))
        elif parser:
            message = parser.parse(sampled, self._prompt, self._tools, self._begun)
        if self._request.parallel_tool_calls is False and "tool_calls" in message:
            message["tool_calls"] = message["tool_calls"][:1]
        content = (self._messages[-1]["content"] if self._continues else "") + message["content"]
        # Some agents put the stop string back.
        forms = [message | {"content": content + ending} for ending in ("", stop)]
        self._tree.add(Turn(self._parent, self.context, sampled), self._frame, self._earlier, forms)
        return message

    def _render(self, ending: Messages) -> tuple[Turn | None, list[int]]:
        text, dialogue = self._policy.text, self._policy.dialogue
        parent, count = self._tree.find(self._frame, self._earlier)
        if parent:
            replies = self._messages[count:] + ending
            # Where the template has no way to go on, the whole conversation is rendered, as a branch.
            with contextlib.suppress(Exception):
                bridge = dialogue.bridge(self._messages[count - 1], replies, parent.sampled[-1], self._options)
                # Some templates move a system message to the top.
                if all(m["content"].strip() in text.decode(bridge) for m in replies if m["role"] == "system"):
                    return parent, parent.tokens() + bridge
        messages = [
            m | {"content": dialogue.inert(m["content"])} if m["role"] in ("user", "tool") else m
            for m in self._messages
        ]
        try:
            tokens = text.render(messages + ending, self._tools, options=self._options)
        except Exception as error:
            raise ApiError(f"the chat template cannot render these messages: {error}") from None
        if self._reads_calls and not all(map(text.decode(tokens).__contains__, self._names)):
            raise ApiError("the model's chat template leaves out tools; choose a model that calls tools")
        return None, tokens

    def _begin_call(self) -> tuple[str, str]:
        """A call is forced by writing its start for the model, which leaves the rest to be sampled freely."""
        choice = self._request.tool_choice
        if choice in (None, "auto", "none"):
            return "", ""
        names = (
            self._names if isinstance(choice, str) else [n for n in self._names if choice and n == choice.function.name]
        )
        if not names or not self._parser:
            raise ApiError("tool_choice asks for a tool that is not among the tools")
        return self._parser.begin(self._parser.decode(self._prompt[-_TAIL:]), names[0] if len(names) == 1 else None)

    def _encode(self, text: str) -> list[int]:
        return list(self._policy.text.tokenizer.encode(text, add_special_tokens=False)) if text else []


def _checked(message: Message) -> Message:
    for call in message.get("tool_calls", []):
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError("each of the tool_calls must have a function with a name")
    return message | {"role": "system"} if message["role"] == "developer" else message
