"""Rows from JSON Lines, JSON, CSV and Excel files, with every value as it was written.

The readers of `datasets` guess each column's type, which turns 007 into 7 and "2024-01-02" into a time, and they do not
say which line is wrong. So these formats are read here, and the others go to `datasets`.
"""

import bisect
import json
import marshal
import os
import re
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.task import delimited_files, workbooks
from noria.task.tables import table_rows
from noria.text_files import format_suffix, read_lines

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
_MAX_JSON_CHARACTERS = 256 << 20
_LIST_OF_ROWS = re.compile(r"\[\s*(\{|$)")

# A row with the line, or the place in a JSON list, at which it starts.
Numbered = tuple[int, Any]


class StoredRows:
    """Rows in a scratch file, so that memory stays flat and a file that is edited later changes nothing."""

    def __init__(self, parts: Iterable[tuple[str, Iterable[Numbered]]]) -> None:
        """Each part has what goes before its rows' numbers in a message, such as "train.csv, line"."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._numbers, self._ends = array("Q"), array("Q", [0])
        self._labels: list[tuple[int, str]] = []
        for label, rows in parts:
            self._labels.append((len(self), label))
            for number, row in rows:
                self._numbers.append(number)
                self._ends.append(self._ends[-1] + self._file.write(marshal.dumps(row)))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Any:
        start, end = self._ends[index], self._ends[index + 1]
        return marshal.loads(os.pread(self._file.fileno(), end - start, start))

    def place_of(self, index: int) -> str:
        _, label = self._labels[bisect.bisect(self._labels, index, key=lambda part: part[0]) - 1]
        return f"{label} {self._numbers[index]}"


def read_rows(paths: Iterable[Path], known_column: str, split: str) -> StoredRows:
    """`known_column` tells which line of a table is its header, and `split` chooses among a workbook's sheets."""
    return StoredRows(_rows_of(path, known_column, split) for path in paths)


def _rows_of(path: Path, known_column: str, split: str) -> tuple[str, Iterable[Numbered]]:
    suffix = format_suffix(path)
    if suffix in workbooks.SUFFIXES:
        records = workbooks.read_records(path, known_column, split)
        return f"{path}, row", table_rows(records, known_column, str(path), "row")
    start = next(filter(None, map(str.strip, read_lines(path))), "")
    if suffix in TABLE_SUFFIXES or not (suffix in JSON_SUFFIXES or start.startswith(("{", "["))):
        return f"{path}, line", table_rows(delimited_files.read_records(path, known_column), known_column, str(path))
    if _LIST_OF_ROWS.match(start) or (suffix == ".json" and start.startswith("[")):
        return f"{path}, item", _json_list(path)
    return f"{path}, line", _json_lines(path)


def _json_lines(path: Path) -> Iterator[Numbered]:
    for number, line in enumerate(read_lines(path), start=1):
        try:
            if text := line.strip():
                yield number, json.loads(text)
        except (ValueError, RecursionError) as error:
            cause = _cause(error) if isinstance(error, json.JSONDecodeError) else error
            raise BadInput(f"{path}, line {number}: not JSON Lines, one object a line ({cause})") from None


def _json_list(path: Path) -> Iterator[Numbered]:
    lines, size = [], 0
    for line in read_lines(path):
        lines.append(line)
        if (size := size + len(line)) > _MAX_JSON_CHARACTERS:
            raise BadInput(
                f"{path} is a JSON list of over {_MAX_JSON_CHARACTERS >> 20} MiB; save it as JSON Lines or Parquet"
            )
    try:
        return enumerate(json.loads("".join(lines)), start=1)
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}: not JSON ({_cause(error)})") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: not JSON ({error})") from None


def _cause(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 12].partition("\n")[0]
    return f"{error.msg} at column {error.colno}" + (f", before {found!r}" if found else "")
