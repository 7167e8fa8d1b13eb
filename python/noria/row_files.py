"""Rows from JSON Lines, JSON and CSV files, with every value as it was written.

The readers of `datasets` guess each column's type, which turns 007 into 7 and "2024-01-02" into a time, and they do not
say which line is wrong. So text formats are read with the standard library, and the others go to `datasets`.
"""

import csv
import json
import marshal
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from noria._core import BadInput

_MAX_LINE_CHARACTERS = 64 << 20
_MAX_JSON_BYTES = 256 << 20
_DELIMITERS = ",;\t|"

# A row with the line, or the place in a JSON list, at which it starts.
Numbered = tuple[int, Any]


class StoredRows:
    """Rows in a scratch file, so that memory stays flat and a file that is edited later changes nothing."""

    def __init__(self, rows: Iterable[Numbered], unit: str) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._unit, self._numbers, self._ends = unit, array("Q"), array("Q", [0])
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
        return f"{self._unit} {self._numbers[index]}"


def read_rows(path: Path, known_column: str) -> StoredRows:
    """`known_column` tells which delimiter a CSV file's header uses."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return StoredRows(_csv_rows(path, known_column), "line")
    if suffix == ".json" and next(filter(None, map(str.strip, _lines(path))), "").startswith("["):
        return StoredRows(_json_list(path), "item")
    return StoredRows(_json_lines(path), "line")


def _lines(path: Path) -> Iterator[str]:
    # Bytes that are not UTF-8 are kept as lone surrogates until their line is known.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARACTERS), ""), start=1):
            if len(line) == _MAX_LINE_CHARACTERS:
                raise BadInput(f"{path}, line {number}: longer than {_MAX_LINE_CHARACTERS} characters")
            try:
                line.encode()
            except UnicodeEncodeError:
                raise BadInput(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8") from None
            yield line


def _json_lines(path: Path) -> Iterator[Numbered]:
    for number, line in enumerate(_lines(path), start=1):
        try:
            # Files that were joined with `cat` have a byte-order mark at each joint.
            if text := line.removeprefix("\ufeff").strip():
                yield number, json.loads(text)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise BadInput(f"{path}, line {number}: not JSON Lines, one object a line ({cause})") from None


def _json_list(path: Path) -> Iterator[Numbered]:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise BadInput(f"{path} is a JSON list of over {_MAX_JSON_BYTES >> 20} MiB; save it as JSON Lines or Parquet")
    try:
        return enumerate(json.loads("".join(_lines(path))), start=1)
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}: not JSON ({error.msg} at column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: not JSON ({error})") from None


def _csv_rows(path: Path, known_column: str) -> Iterator[Numbered]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE_CHARACTERS))
    first = next(filter(str.strip, _lines(path)), "")
    delimiter = "\t" if path.suffix.lower() == ".tsv" else _delimiter(first, known_column)
    # A header typed as "a, b" shows that the space is part of the delimiter.
    records = _csv_records(path, delimiter, spaced=f"{delimiter} " in first)
    line, header = next(records, (1, []))
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise BadInput(f"{path}, line {line}: the column {repeated[0]!r} appears twice")
    needed = max((place + 1 for place, name in enumerate(names) if name), default=0)
    for line, values in records:
        if len(values) < needed or any(value.strip() for value in values[len(names) :]):
            raise BadInput(
                f"{path}, line {line}: {len(values)} values for the {needed} columns {[*filter(None, names)]}; "
                "a value that contains the delimiter must be in double quotes"
            )
        # A column without a name is a spreadsheet's margin or a table's index.
        yield line, {name: value for name, value in zip(names, values, strict=False) if name}


def _delimiter(header: str, known_column: str) -> str:
    def merit(delimiter: str) -> tuple[bool, int]:
        names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]
        return known_column in names, len(names)

    return max(_DELIMITERS, key=merit)


def _csv_records(path: Path, delimiter: str, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(_lines(path), delimiter=delimiter, skipinitialspace=spaced, strict=True), 1
    try:
        for values in reader:
            if any(value.strip() for value in values):
                yield line, values
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}, line {line}: not CSV ({error}); look for a stray double quote") from None
