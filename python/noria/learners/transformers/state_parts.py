"""One rank's part of a checkpoint, which is its rows of every tensor. docs/resume.md gives the format."""

import warnings
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from noria import _core
from noria.learners.transformers.optimizer import Optimizer
from noria.learners.transformers.ranks import Ranks
from noria.learners.transformers.sharding import is_sharded, rows_of
from noria.sync.tensors import RawTensor, to_raw

# A file's name, size and hash.
Stored = tuple[str, int, str]


class StateParts:
    def __init__(self, optimizer: Optimizer, ranks: Ranks) -> None:
        self._optimizer, self._ranks = optimizer, ranks
        # With its tensors, unless it is a copy.
        self._held: dict[int, tuple[_core.StatePart, list[RawTensor]]] = {}

    def copy(self, number: int, still_wanted: Collection[int]) -> bool:
        """Keeps the part under that number. Returns False if there is no room for a copy, which updates must await."""
        for earlier in set(self._held) - set(still_wanted):
            self._held.pop(earlier, None)
        rank = self._ranks.rank
        tensors = [to_raw(name, own) if shape else to_raw(name, own[0]) for name, shape, _, own in self._own_rows(rank)]
        part = _core.StatePart(tensors, self._optimizer.steps)
        self._held[number] = part, [] if part.is_copy else tensors
        return part.is_copy

    def upload(self, number: int, bucket: _core.Bucket, folder: str, read_back: bool) -> Stored:
        part, _tensors = self._held.pop(number)
        return part.upload(bucket, folder, self._ranks.rank, self._ranks.count, read_back)

    def fetch(self, bucket: _core.Bucket, folder: str, parts: Sequence[Stored]) -> None:
        """Overwrites this rank's rows, from those parts alone that have some of them. Then call `share`."""
        own = list(self._own_rows(self._ranks.rank))
        for index, part in enumerate(parts):
            if any(_overlap(rows, rows_of(_count(shape), index, len(parts))) for _, shape, rows, _ in own):
                stored = self._checked(_core.fetch_state_part(bucket, folder, part), index, len(parts), part[0])
                for name, shape, rows, memory in own:
                    theirs = rows_of(_count(shape), index, len(parts))
                    if both := _overlap(rows, theirs):
                        values = stored[name].view(len(theirs), *shape[1:])
                        _take(memory, rows, both).copy_(_take(values, theirs, both))

    def share(self, steps: int) -> None:
        """Every rank calls it. Each has fetched only its rows, even of the few tensors that all hold whole."""
        for _, each, memory in self._optimizer.parts():
            if not is_sharded(each.live):
                table = torch.atleast_1d(memory)
                rows = rows_of(len(table), self._ranks.rank, self._ranks.count)
                table[: rows.start], table[rows.stop :] = 0, 0
                self._ranks.sum(table.view(torch.int32))
        self._optimizer.go_on_from(steps)

    def _own_rows(self, rank: int) -> Iterator[tuple[str, list[int], range, Tensor]]:
        """Each tensor's name and whole shape, and this rank's rows and its memory of them. A scalar is one row."""
        for name, each, memory in self._optimizer.parts():
            shape = list(each.live.shape)
            rows = rows_of(_count(shape), rank, self._ranks.count)
            if shape or rows:
                yield name, shape, rows, memory if is_sharded(each.live) else torch.atleast_1d(memory)[_slice(rows)]

    def _checked(self, tensors: Sequence[RawTensor], index: int, count: int, file: str) -> dict[str, Tensor]:
        expected = {
            name: ("F32", shape and [len(rows_of(shape[0], index, count)), *shape[1:]])
            for name, each, _ in self._optimizer.parts()
            if (shape := list(each.live.shape)) or index == 0
        }
        found = {name: (dtype, list(shape)) for name, dtype, shape, _ in tensors}
        for name in (name for name in expected | found if found.get(name) != expected.get(name)):
            raise _core.Corrupt(f"the checkpoint's {file} and this trainer differ in {name}")
        # torch has no read-only tensors.
        with warnings.catch_warnings(action="ignore"):
            return {name: torch.from_numpy(array.view("float32")) for name, _, _, array in tensors}


def _count(shape: Sequence[int]) -> int:
    return shape[0] if shape else 1


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _slice(rows: range) -> slice:
    return slice(rows.start, rows.stop)


def _take(values: Tensor, held: range, wanted: range) -> Tensor:
    return values[wanted.start - held.start : wanted.stop - held.start]
