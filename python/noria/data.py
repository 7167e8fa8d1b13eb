"""The rows of a dataset: a prompt, plain or chat, and whatever the rewards need."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.row_files import StoredRows, read_rows

Row = Mapping[str, Any]
Messages = list[dict[str, Any]]
_FINGERPRINT_ROWS = 1024
_NOT_TEXT = (".xls", ".xlsx", ".ods", ".numbers", ".gz", ".zip", ".zst")


def as_text(messages: str | Messages) -> str:
    """For people to read."""
    return messages if isinstance(messages, str) else "\n".join(map(_message_text, messages))


def _message_text(message: dict[str, Any]) -> str:
    calls = f" {message['tool_calls']}" if message.get("tool_calls") else ""
    return f"{message.get('role')}: {message.get('content') or ''}{calls}"


@dataclass(frozen=True)
class Example:
    # For messages, such as "train.jsonl, line 7".
    origin: str
    prompt: str | Messages
    columns: dict[str, Any]


@dataclass(frozen=True)
class PromptForm:
    """How a row becomes a prompt."""

    column: str = "prompt"
    # Text becomes a user's message.
    as_chat: bool = False
    system_prompt: str | None = None
    # An environment may supply the whole prompt.
    optional: bool = False

    def prompt_of(self, row: Row) -> str | Messages:
        prompt: str | Messages = row.get(self.column) or ""
        if isinstance(prompt, str) and (self.as_chat or self.system_prompt):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and self.system_prompt and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": self.system_prompt}, *prompt]
        return prompt

    def problem_with(self, row: object) -> str | None:
        if not isinstance(row, Mapping):
            return f"a row must be an object with a {self.column!r}, not {type(row).__name__}"
        prompt = row.get(self.column)
        if self.optional and prompt in (None, ""):
            return None
        if self.column not in row:
            return f"there is no {self.column!r} among the columns {list(row)}; prompt_column chooses one"
        is_chat = isinstance(prompt, list) and all(
            isinstance(message, dict) and {"role", "content"} <= set(message) for message in prompt
        )
        if not prompt or not (isinstance(prompt, str) or is_chat):
            return f"{self.column!r} must be text, or messages with a 'role' and a 'content', not {prompt!r:.60}"
        return None


_AS_IN_TRL = PromptForm()


class Dataset:
    def __init__(self, rows: Sequence[Row] | StoredRows, name: str, form: PromptForm = _AS_IN_TRL) -> None:
        if not hasattr(rows, "__len__") or isinstance(rows, Mapping | str):
            raise BadInput(f"{name} must be a list of rows or one split of a dataset, not {type(rows).__name__}")
        if len(rows) == 0:
            raise BadInput(f"{name} has no rows")
        self._rows, self._name, self._form = rows, name, form
        names = getattr(rows, "column_names", None)
        if names is None:
            names = dict.fromkeys(key for index in range(len(rows)) for key in self._row(index))
        self.columns: list[str] = [name for name in names if name != "prompt"]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        row = self._row(index)
        return Example(self._origin(index), self._form.prompt_of(row), {name: row.get(name) for name in self.columns})

    def fingerprint(self) -> str:
        """Tells datasets apart by their length and by prompts from all over them."""
        sample = [self._row(i).get(self._form.column) for i in range(0, len(self), 1 + len(self) // _FINGERPRINT_ROWS)]
        digest = hashlib.sha256(json.dumps(sample, sort_keys=True, default=str).encode()).hexdigest()
        return f"{len(self)} rows with prompts {digest[:12]}"

    def _origin(self, index: int) -> str:
        return f"{self._name}, {self._rows.place_of(index) if isinstance(self._rows, StoredRows) else f'row {index}'}"

    def _row(self, index: int) -> Row:
        row = self._rows[index]
        if problem := self._form.problem_with(row):
            raise BadInput(f"{self._origin(index)}: {problem}")
        return row


def open_dataset(source: str, split: str, form: PromptForm = _AS_IN_TRL, config_name: str | None = None) -> Dataset:
    """`source` is a file, or a folder or Hub id for `datasets`."""
    path = Path(source)
    if path.is_absolute() and not path.exists():
        raise BadInput(f"the dataset {source} does not exist")
    if path.is_file() and path.suffix.lower() in _NOT_TEXT:
        raise BadInput(f"cannot read {source}; save it as CSV, JSON, JSON Lines or Parquet")
    if path.is_file() and path.suffix.lower() != ".parquet":
        return Dataset(read_rows(path, form.column), source, form)

    import datasets

    try:
        if path.is_file():
            rows = datasets.Dataset.from_parquet(source)
        elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            saved = datasets.load_from_disk(source)
            rows = saved[split] if isinstance(saved, Mapping) else saved
        else:
            rows = datasets.load_dataset(source, config_name, split=split)
    except (OSError, ValueError, KeyError, datasets.exceptions.DatasetsError) as error:
        raise BadInput(f"cannot load the dataset {source!r}: {error.__cause__ or error}") from None
    return Dataset(rows, source, form)
