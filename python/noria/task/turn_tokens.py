"""A demonstration's answers as tokens, each after the tokens from which the model would have generated it.

Each turn is rendered as the last of its chat. So a template that rewrites history, by dropping earlier reasoning for
instance, changes what later turns read, and never what a turn is trained to say.
"""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

from noria.chat import Message, Messages, for_template
from noria.task.text import Text

# The tokens that the model reads, and those that it is trained to go on with.
Turn = tuple[list[int], list[int]]
_QUESTION = {"role": "user", "content": "noria7question"}


class TurnTokens:
    """Its methods throw ValueError with a cause for the user, or whatever the template raises."""

    def __init__(self, text: Text, stops: Collection[int]) -> None:
        """`stops` are the tokens at which the replicas end an answer."""
        self._text, self._tokenizer, self._stops = text, text.tokenizer, set(stops)
        added = self._tokenizer.added_tokens_decoder
        self._special = {number for number, token in added.items() if token.special} | self._stops
        # Tokens that have ended a turn, and that are not among the stops.
        self.other_ends: set[int] = set()

    def of_text(self, prompt: str, completion: str) -> Turn:
        """Without a prompt, every token but the first is trained."""
        bos = self._tokenizer.bos_token
        read, trained = self._split(prompt, completion, not (bos and (prompt + completion).startswith(bos)))
        if not read:
            read, trained = trained[:1], trained[1:]
        if not trained or trained[-1] not in {*self._stops, self._tokenizer.eos_token_id}:
            trained.append(self._end_of_text())
        return read, self._noting_end(trained)

    def of_chat(self, prompt: Messages, completion: Messages, options: dict[str, Any]) -> Iterator[Turn]:
        """A chat's opening message answers nothing, and OpenAI's `weight = 0` marks an answer that is only read."""
        chat = [*prompt, *completion]
        for place in range(max(1, len(prompt)), len(chat)):
            if chat[place]["role"] == "assistant" and chat[place].get("weight") != 0:
                if chat[place - 1]["role"] != "assistant":
                    self._text.check_roles(chat[:place], options)
                read, trained = self._turn(chat[:place], chat[place], options)
                yield read, self._noting_end(self._closed(trained) or [*trained, self._next_stop(chat, place, options)])

    def _turn(self, history: Messages, answer: Message, options: dict[str, Any]) -> Turn:
        asked = self._text.write_chat(history, options, ask=True)
        _check_tools(options.get("tools") or [], asked)
        whole = self._text.write_chat([*history, answer], options, ask=False)
        if whole.startswith(asked):
            _check_answer(answer, whole, len(asked))
            return self._split(asked, whole[len(asked) :])

        # The template writes the history otherwise once it is answered, so the turn comes from a stand-in for that.
        options = {key: value for key, value in options.items() if key != "tools"}
        short = self._text.write_chat([_QUESTION], options, ask=True)
        whole = self._text.write_chat([_QUESTION, answer], options, ask=False)
        _check_answer(answer, whole)
        if whole.startswith(short):
            return self._split(asked, whole[len(short) :])

        # It asks for an answer with an opening that this one lacks, such as that of its reasoning.
        read, short_tokens, tokens = map(self._tokens, (asked, short, whole))
        common = _common_length(short_tokens, tokens)
        opening = short_tokens[common:]
        if not opening or read[-len(opening) :] != opening:
            raise ValueError("the model's chat template does not show where the assistant's turn begins")
        return read[: -len(opening)], tokens[common:]

    def _split(self, before: str, after: str, add_special_tokens: bool = False) -> Turn:
        read, joint = self._tokens(before, add_special_tokens), self._tokens(before + after, add_special_tokens)
        common = _common_length(read, joint)
        # One token spans the border. The model will be asked with `read`, so it learns to go on from there.
        if common < len(read):
            apart = self._tokens(after)
            if self._tokenizer.decode(read + apart) == self._tokenizer.decode(joint):
                return read, apart
        return joint[:common], joint[common:]

    def _closed(self, turn: list[int]) -> list[int] | None:
        """Up to the token that ends it. What the template writes after that, the model never generates."""
        tail = itertools.takewhile(lambda place: self._is_markup(turn[place]), reversed(range(len(turn))))
        special = [place for place in tail if turn[place] in self._special]
        stops = [place for place in special if turn[place] in self._stops]
        return turn[: (stops[-1] if stops else special[0]) + 1] if special else None

    def _is_markup(self, token: int) -> bool:
        return token in self._special or not self._tokenizer.decode([token]).strip()

    def _next_stop(self, chat: Messages, place: int, options: dict[str, Any]) -> int:
        """Where a template closes no turn, the model ends one with the token that opens the next, if that is a stop."""
        following = chat[place + 1 : place + 2] or [_QUESTION]
        tokens = self._tokens(self._text.write_chat([*chat[: place + 1], *following], options, ask=True))
        stops = [token for token in tokens if token in self._stops]
        return stops[-1] if stops else self._end_of_text()

    def _end_of_text(self) -> int:
        token = self._tokenizer.eos_token_id
        if token is None and not self._stops:
            raise ValueError("the model has no token that ends an answer")
        return min(self._stops) if token is None else int(token)

    def _noting_end(self, trained: list[int]) -> list[int]:
        self.other_ends |= {trained[-1]} - self._stops
        return trained

    def _tokens(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False).input_ids)


def _common_length(one: list[int], other: list[int]) -> int:
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _check_tools(tools: list[Any], rendered: str) -> None:
    for tool in tools:
        if (name := tool.get("function", tool).get("name", "")) not in rendered:
            raise ValueError(f"the model's chat template leaves out the row's tool {name!r}")


def _check_answer(answer: Message, rendered: str, start: int = 0) -> None:
    """Templates move white space around, and some show an answer's calls in place of its text.

    Calls come after `start`. Text may begin before it, with the tag that opens reasoning.
    """
    (ready,) = for_template([answer])
    names = [call.get("function", call)["name"] for call in ready.get("tool_calls", [])]
    shown = "".join(rendered[start if names else 0 :].split())
    for part in names or [ready["content"]]:
        if "".join(part.split()) not in shown:
            what = f"the call to {part!r}" if names else f"some of the answer {part!r:.60}"
            raise ValueError(f"the model's chat template leaves out {what}")
