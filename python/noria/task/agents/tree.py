"""The answers that an episode has had, found again by the messages or the tokens that a later call begins with."""

import json
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from noria.chat import Message, Messages


class Turn:
    """One answer, and what the model read for it after the turn that it goes on from."""

    def __init__(self, parent: "Turn | None", context: list[int], sampled: list[int]) -> None:
        self.parent, self.sampled = parent, sampled
        self._read = context[parent.length if parent else 0 :]
        self.length: int = len(context) + len(sampled)

    def tokens(self) -> list[int]:
        turns: list[Turn] = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return [token for turn in reversed(turns) for token in turn._read + turn.sampled]


@dataclass
class _Node:
    children: dict[Hashable, "_Node"] = field(default_factory=dict)
    # If the model wrote this message here.
    turn: Turn | None = None


class Tree:
    """Any thread may call it. A `frame` is whatever else than the messages the chat template is given."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._roots: dict[str, _Node] = {}
        self._turns: list[Turn] = []
        self._prompt: Messages = []
        self._completion: Messages = []

    def find(self, frame: str, messages: Messages) -> tuple[Turn | None, int]:
        """The last of these messages that the model wrote after the same ones, and how many messages end with it."""
        found: tuple[Turn | None, int] = None, 0
        with self._lock:
            node = self._roots.get(frame, _Node())
            for count, message in enumerate(messages, 1):
                if (key := _key(message)) not in node.children:
                    break
                node = node.children[key]
                found = (node.turn, count) if node.turn else found
        return found

    def find_tokens(self, context: list[int]) -> Turn | None:
        """The longest turn that the context begins with."""
        with self._lock:
            turns = [
                turn for turn in self._turns if context[turn.length - len(turn.sampled) : turn.length] == turn.sampled
            ]
        turns.sort(key=lambda turn: -turn.length)
        return next((turn for turn in turns if turn.tokens() == context[: turn.length]), None)

    def add(self, turn: Turn, frame: str, messages: Messages, answers: Sequence[Message]) -> None:
        """`answers` has the turn's message, and then any other form in which an agent may send that back."""
        with self._lock:
            node, unseen = self._roots.setdefault(frame, _Node()), []
            for message in messages:
                if (key := _key(message)) not in node.children:
                    node.children[key] = _Node()
                    unseen.append(message)
                node = node.children[key]
            for answer in answers:
                node.children.setdefault(_key(answer), _Node()).turn = turn
            self._record(turn, unseen, answers[0])

    def add_tokens(self, turn: Turn, read: str, written: str) -> None:
        with self._lock:
            asked = [{"role": "user", "content": read}] if read or not self._turns else []
            self._record(turn, asked, {"role": "assistant", "content": written})

    def transcript(self) -> tuple[Messages, Messages]:
        """The first call's messages, and then every answer after the messages that were new to its call."""
        with self._lock:
            return list(self._prompt), list(self._completion)

    def branches(self) -> int:
        with self._lock:
            return len(set(self._turns) - {turn.parent for turn in self._turns})

    def _record(self, turn: Turn, asked: Messages, answer: Message) -> None:
        (self._completion if self._turns else self._prompt).extend(asked)
        self._completion.append(answer)
        self._turns.append(turn)


def _key(message: Message) -> Hashable:
    """Frameworks strip an answer, drop its reasoning, rename its calls and write their arguments anew."""
    if message["role"] != "assistant":
        return message["role"], message["content"], str(message.get("name"))
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = [(function["name"], function.get("arguments")) for function in functions]
    return message["content"].strip(), json.dumps(calls, sort_keys=True)
