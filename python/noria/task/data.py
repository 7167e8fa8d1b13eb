"""The rows of a dataset: a prompt, plain or chat, and whatever the rewards need."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.chat import Messages as Messages
from noria.chat import read_prompt, text_of
from noria.task.row_files import JSON_SUFFIXES, TABLE_SUFFIXES, StoredRows, read_rows
from noria.text_files import format_suffix

Row = Mapping[str, Any]
_FINGERPRINT_ROWS = 1024
_UNREADABLE = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".zst", ".tar", ".arrow")


def find_column(names: Collection[str], wanted: str) -> str | None:
    """That name, or else the only one that differs from it just in case."""
    if wanted in names:
        return wanted
    alike = [name for name in names if str(name).casefold() == wanted.casefold()]
    return alike[0] if len(alike) == 1 else None


def as_text(messages: str | Messages) -> str:
    """For people to read."""
    return messages if isinstance(messages, str) else "\n".join(map(_message_text, messages))


def _message_text(message: dict[str, Any]) -> str:
    calls = f" {message['tool_calls']}" if message.get("tool_calls") else ""
    return f"{message.get('role')}: {text_of(message.get('content'))}{calls}"


@dataclass(frozen=True)
class Example:
    # For messages, such as "train.jsonl, line 7".
    origin: str
    prompt: str | Messages
    columns: dict[str, Any]
    # Its table in a mix.
    part: str = ""
    # Whether nested objects in the columns have None for each key that they lacked.
    columnar: bool = False


@dataclass(frozen=True)
class PromptForm:
    """How a row becomes a prompt."""

    column: str = "prompt"
    # Text becomes a user's message.
    as_chat: bool = False
    system_prompt: str | None = None
    # An environment may supply the whole prompt.
    optional: bool = False

    def prompt_of(self, row: Row, columnar: bool = False) -> str | Messages:
        """Throws ValueError with the cause."""
        key = find_column(row, self.column)
        value = row[key] if key else None
        prompt: str | Messages = ""
        if not key and not self.optional:
            raise ValueError(f"there is no {self.column!r} among the columns {list(row)}; prompt_column chooses one")
        if not (self.optional and (value is None or (isinstance(value, str) and not value))):
            try:
                prompt = read_prompt(value, columnar)
            except ValueError as error:
                raise ValueError(f"{key!r} {error}") from None
        if isinstance(prompt, str) and (self.as_chat or self.system_prompt):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and self.system_prompt and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": self.system_prompt}, *prompt]
        return prompt


_AS_IN_TRL = PromptForm()


class Dataset:
    def __init__(self, rows: Sequence[Row] | StoredRows, name: str, form: PromptForm = _AS_IN_TRL) -> None:
        if not hasattr(rows, "__len__") or isinstance(rows, Mapping | str):
            raise BadInput(f"{name} must be a list of rows or one split of a dataset, not {type(rows).__name__}")
        if len(rows) == 0:
            raise BadInput(f"{name} has no rows")
        self._rows, self._name, self._form = rows, name, form
        names = getattr(rows, "column_names", None)
        self._columnar = names is not None
        if names is None:
            names = dict.fromkeys(key for index in range(len(rows)) for key in self._read(index)[0])
        # The rewards get it as `prompts`.
        prompt = find_column(names, "prompt") if form.column.casefold() == "prompt" else "prompt"
        self.columns: list[str] = [name for name in names if name != prompt or name == form.column != "prompt"]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        row, prompt = self._read(index)
        return Example(
            self._origin(index), prompt, {name: row.get(name) for name in self.columns}, columnar=self._columnar
        )

    def fingerprint(self) -> str:
        """Tells datasets apart by their length and by prompts from all over them. Stored runs hold it."""
        rows = (self._read(index)[0] for index in range(0, len(self), 1 + len(self) // _FINGERPRINT_ROWS))
        sample = [row.get(find_column(row, self._form.column) or "") for row in rows]
        digest = hashlib.sha256(json.dumps(sample, sort_keys=True, default=str).encode()).hexdigest()
        return f"{len(self)} rows with prompts {digest[:12]}"

    def digest(self) -> str:
        """Of every row's columns, in any order of those. Stored runs hold it."""
        digest = hashlib.sha256()
        for row in self._all_rows():
            digest.update(json.dumps(_plain({name: row.get(name) for name in self.columns}), sort_keys=True).encode())
        return f"columns {digest.hexdigest()[:12]}"

    def _all_rows(self) -> Iterator[Row]:
        if not hasattr(self._rows, "iter"):
            yield from map(self._rows.__getitem__, range(len(self)))
            return
        # A `datasets.Dataset` is many times faster in batches.
        for batch in self._rows.iter(1024):
            yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))

    def _origin(self, index: int) -> str:
        return self._rows.place_of(index) if isinstance(self._rows, StoredRows) else f"{self._name}, row {index}"

    def _read(self, index: int) -> tuple[Row, str | Messages]:
        row = self._rows[index]
        try:
            if not isinstance(row, Mapping):
                raise ValueError(f"a row must be an object with a {self._form.column!r}, not {type(row).__name__}")
            return row, self._form.prompt_of(row, self._columnar)
        except ValueError as error:
            raise BadInput(f"{self._origin(index)}: {error}") from None


def _plain(value: Any) -> Any:
    """As JSON. Of other objects only the type counts, since their text may differ from one process to the next."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, bytes | date | Decimal | Fraction):
        return str(value)
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def open_dataset(source: str, split: str, form: PromptForm = _AS_IN_TRL, config_name: str | None = None) -> Dataset:
    """`source` is a file, or a folder or Hub id for `datasets`."""
    path = Path(source)
    if path.is_absolute() and not path.exists():
        raise BadInput(f"the dataset {source} does not exist")
    if path.is_file() and format_suffix(path) in _UNREADABLE:
        raise BadInput(f"cannot read {source}; save it as CSV, .xlsx, JSON, JSON Lines or Parquet")
    if path.is_file() and path.suffix.lower() != ".parquet":
        return Dataset(read_rows([path], form.column, split), source, form)

    import datasets

    try:
        if path.is_file():
            rows = datasets.Dataset.from_parquet(source)
        elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            saved = datasets.load_from_disk(source)
            rows = saved[split] if isinstance(saved, Mapping) else saved
        elif path.is_dir() and (files := _text_files(datasets.load_dataset_builder(source, config_name), split)):
            rows = read_rows(files, form.column, split)
        else:
            rows = datasets.load_dataset(source, config_name, split=split)
    except BadInput:
        raise
    except (OSError, ValueError, KeyError, datasets.exceptions.DatasetsError) as error:
        raise BadInput(f"cannot load the dataset {source!r}: {error.__cause__ or error}") from None
    return Dataset(rows, source, form)


def _text_files(builder: Any, split: str) -> list[Path]:
    """Those of a folder's split, unless its card says how to read them or they need the readers of `datasets`."""
    config = builder.config
    files = list(map(Path, (config.data_files or {}).get(split, [])))
    if builder.info.features or getattr(config, "sep", ",") not in list(",;\t|"):
        return []
    if not all(format_suffix(file) in JSON_SUFFIXES + TABLE_SUFFIXES for file in files):
        return []
    plain = type(config)()
    options = vars(plain).keys() - {"name", "version", "data_dir", "data_files", "description", "sep"}
    return files if all(getattr(config, key) == getattr(plain, key) for key in options) else []
