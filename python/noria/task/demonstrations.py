"""The rows of a supervised run, in TRL's forms: `messages`, a prompt and its completion, or `text`."""

import math
from dataclasses import dataclass
from typing import Any

from noria.chat import Messages, read_prompt
from noria.task.data import Example, PromptForm, Row, find_column

_CHAT_COLUMNS = ("messages", "conversations")


class Unanswered(ValueError):
    """A row that has only a prompt."""


@dataclass(frozen=True)
class DemonstrationForm(PromptForm):
    completion_column: str = "completion"

    def prompt_of(self, row: Row, columnar: bool = False) -> str | Messages:
        """What the model answers in a generated evaluation. Of a chat, that is all before the last answer."""
        if self.optional or _value(row, self.completion_column) is not None:
            return super().prompt_of(row, columnar)
        if chat := self._chat_of(row, columnar):
            last = max((place for place, message in enumerate(chat) if message["role"] == "assistant"), default=0)
            return chat[:last] or chat
        if _value(row, self.column) is not None:
            return super().prompt_of(row, columnar)
        if isinstance(text := _value(row, "text"), str) and text:
            return text
        raise ValueError(f"{self._needs}, and this one has the columns {list(row)}")

    def demonstration_of(self, example: Example) -> tuple[str, str] | tuple[Messages, Messages]:
        """What the model only reads, and what holds its answers. Throws ValueError with the cause."""
        row, prompt = example.columns, example.prompt
        if (value := _value(row, self.completion_column)) is not None:
            completion = self._read_completion(value, example.columnar)
            if not prompt:
                raise ValueError(f"there is a {self.completion_column!r} but no {self.column!r}")
            if isinstance(prompt, str) and isinstance(completion, str):
                return prompt, completion
            return _as_messages(prompt, "user"), _as_messages(completion, "assistant")
        if chat := self._chat_of(row, example.columnar):
            return [], chat
        if isinstance(text := _value(row, "text"), str) and text and prompt in (text, ""):
            return "", text
        raise Unanswered(f"{self._needs}; completion_column chooses another column")

    @property
    def _needs(self) -> str:
        return f"a row needs 'messages', or a {self.column!r} and a {self.completion_column!r}, or 'text'"

    def _chat_of(self, row: Row, columnar: bool) -> Messages:
        name = next((name for name in _CHAT_COLUMNS if _value(row, name) is not None), None)
        if not name:
            return []
        chat = PromptForm(name, system_prompt=self.system_prompt).prompt_of(row, columnar)
        if isinstance(chat, str):
            raise ValueError(f"{name!r} must be messages with a 'role' and a 'content', not {chat!r:.60}")
        return chat

    def _read_completion(self, value: Any, columnar: bool) -> str | Messages:
        if isinstance(value, int | float) and not isinstance(value, bool):
            return str(value)
        try:
            return read_prompt(value, columnar)
        except ValueError as error:
            # An answer may be JSON that only begins as messages do.
            if isinstance(value, str):
                return value
            raise ValueError(f"{self.completion_column!r} {error}") from None


def _value(row: Row, column: str) -> Any:
    """None also for a table's empty cell."""
    value = row[key] if (key := find_column(row, column)) else None
    is_empty = (isinstance(value, str) and not value) or (isinstance(value, float) and math.isnan(value))
    return None if is_empty else value


def _as_messages(part: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": part}] if isinstance(part, str) else part
