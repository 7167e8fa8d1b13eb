"""The rows of a dataset: a `prompt` column, plain or chat, and whatever the rewards need."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noria._core import BadInput

Row = Mapping[str, Any]
_MAX_LINE_BYTES = 64 << 20
_FINGERPRINT_ROWS = 1024


@dataclass(frozen=True)
class Example:
    # For messages, such as "train.jsonl, line 7".
    origin: str
    prompt: str | list[dict[str, Any]]
    columns: dict[str, Any]


class Dataset:
    def __init__(self, rows: Sequence[Row], name: str, lines: Sequence[int] | None = None) -> None:
        if not hasattr(rows, "__len__") or isinstance(rows, Mapping | str):
            raise BadInput(f"{name} must be a list of rows or one split of a dataset, not {type(rows).__name__}")
        if len(rows) == 0:
            raise BadInput(f"{name} has no rows")
        self._rows, self._name, self._lines = rows, name, lines
        names = getattr(rows, "column_names", None)
        if names is None:
            for index, row in enumerate(rows):
                self._check(row, index)
            names = dict.fromkeys(key for row in rows for key in row)
        self.columns: list[str] = [name for name in names if name != "prompt"]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        row = self._rows[index]
        self._check(row, index)
        return Example(self._origin(index), row["prompt"], {name: row.get(name) for name in self.columns})

    def fingerprint(self) -> str:
        """Tells datasets apart by their length and by prompts from all over them."""
        sample = [self[index].prompt for index in range(0, len(self), 1 + len(self) // _FINGERPRINT_ROWS)]
        digest = hashlib.sha256(json.dumps(sample, sort_keys=True, default=str).encode()).hexdigest()
        return f"{len(self)} rows with prompts {digest[:12]}"

    def _origin(self, index: int) -> str:
        return f"{self._name}, line {self._lines[index]}" if self._lines else f"{self._name}, row {index}"

    def _check(self, row: object, index: int) -> None:
        if not isinstance(row, Mapping):
            raise BadInput(f"{self._origin(index)}: a row must be an object with a 'prompt', not {type(row).__name__}")
        if "prompt" not in row:
            raise BadInput(f"{self._origin(index)}: there is no 'prompt' among the columns {list(row)}")
        prompt = row["prompt"]
        is_chat = isinstance(prompt, list) and all(
            isinstance(m, dict) and {"role", "content"} <= set(m) for m in prompt
        )
        if not prompt or not (isinstance(prompt, str) or is_chat):
            raise BadInput(f"{self._origin(index)}: 'prompt' must be text, or messages with a 'role' and a 'content'")


def open_dataset(source: str, split: str) -> Dataset:
    """`source` is a JSON Lines file, or a folder or Hub id for `datasets.load_dataset`."""
    path = Path(source)
    if path.is_file():
        return _read_json_lines(path)
    if path.is_absolute() and not path.exists():
        raise BadInput(f"the dataset {source} does not exist")

    import datasets

    try:
        return Dataset(datasets.load_dataset(source, split=split), source)
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot load the dataset {source!r}: {error}") from None


def _read_json_lines(path: Path) -> Dataset:
    rows, lines = [], []
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), start=1):
            if len(line) == _MAX_LINE_BYTES:
                raise BadInput(f"{path}, line {number}: longer than {_MAX_LINE_BYTES} bytes")
            try:
                if text := line.decode("utf-8-sig").strip():
                    rows.append(json.loads(text))
                    lines.append(number)
            except UnicodeDecodeError as error:
                raise BadInput(f"{path}, line {number}: not UTF-8 text ({error.reason})") from None
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise BadInput(f"{path}, line {number}: not JSON Lines, one object a line ({cause})") from None
    return Dataset(rows, str(path), lines)
