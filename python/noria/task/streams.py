"""A dataset that can only be iterated over, and may have no end."""

import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from noria._core import BadInput, Error
from noria.task.data import Dataset, Example, PromptForm, Row

# Far more than a run has open at once, or checks ahead.
_REMEMBERED_ROWS = 16_384


def is_stream(rows: object) -> bool:
    return isinstance(rows, Iterable) and not hasattr(rows, "__len__")


class Stream(Dataset):
    """Rows in the stream's own order. One that ends begins again, so there is always a next row."""

    def __init__(self, source: Iterable[Row], name: str, form: PromptForm) -> None:
        super().__init__(cast(Any, _Window(source, name)), name, form)

    def __getitem__(self, index: int) -> Example:
        example, (row, _) = super().__getitem__(index), self._read(index)
        later = {name: value for name, value in row.items() if name.casefold() != "prompt"}
        return Example(example.origin, example.prompt, later | example.columns, columnar=example.columnar)

    def fingerprint(self) -> str:
        """Its rows may be drawn at random, so they cannot tell streams apart."""
        return "a stream"

    def digest(self) -> str:
        return f"columns {sorted(self.columns)}"


class _Window:
    """The latest rows, by their numbers. Any thread may read it."""

    def __init__(self, source: Iterable[Row], name: str) -> None:
        self._source, self._name, self._lock = source, name, threading.Lock()
        self._rows: dict[int, Row] = {}
        self._count, self._coming = 0, self._epochs()
        first = self[0]
        self.column_names = list(first) if isinstance(first, Mapping) else []

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, number: int) -> Row:
        with self._lock:
            if number < self._count and number not in self._rows:
                if isinstance(self._source, Iterator):
                    raise Error(f"{self._name} cannot go back to row {number}, after row {self._count}")
                self._rows, self._count, self._coming = {}, 0, self._epochs()
            while self._count <= number:
                self._rows[self._count] = next(self._coming)
                self._rows.pop(self._count - _REMEMBERED_ROWS, None)
                self._count += 1
            return self._rows[number]

    def _epochs(self) -> Iterator[Row]:
        length = 0
        for epoch in range(sys.maxsize):
            if hasattr(self._source, "set_epoch"):
                self._source.set_epoch(epoch)
            before = self._count
            yield from self._source
            if self._count == before:
                break
            length = self._count - before
        if not length:
            raise BadInput(f"{self._name} has no rows")
        if length > _REMEMBERED_ROWS:
            raise Error(f"{self._name} has ended after {length} rows, and cannot be iterated over again")
        while True:
            yield self._rows[self._count - length]
