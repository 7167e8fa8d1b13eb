"""A rank's part of a sharded model's weights, under the checkpoint's names and in its shapes and types."""

from collections.abc import Iterator

import torch
from torch import Tensor

from noria import _core
from noria.learners.transformers.base_weights import BaseWeights
from noria.learners.transformers.ranks import Ranks
from noria.learners.transformers.sharding import gathered, is_sharded, rows_of
from noria.learners.transformers.stored_boxes import StoredBox, boxes_of
from noria.learners.transformers.trained import Trained
from noria.models.checkpoint_layout import TensorGroup
from noria.sync.shards import Shard
from noria.sync.tensors import RawTensor, to_raw


class OwnWeights:
    def __init__(self, base: BaseWeights, ranks: Ranks) -> None:
        self._base, self._ranks = base, ranks
        self._boxes: dict[TensorGroup, list[StoredBox] | None] = {}
        for group, trained in base.trained_groups():
            shapes = {name: each.live.shape for name, each in trained.items()}
            self._boxes[group] = boxes_of(base.layout, group, shapes, ranks.rank, ranks.count)
        self._irregular: dict[str, Tensor] = {}
        self._gathered: list[RawTensor] = []

    @property
    def has_irregular(self) -> bool:
        """Whether the checkpoint shuffles some tensor's rows, so that only one rank with all of it can publish it."""
        return None in self._boxes.values()

    def gather_irregular(self) -> None:
        """Every rank calls it before `trained`, if it `has_irregular`."""
        for group, trained in self._base.trained_groups():
            if self._boxes[group] is None:
                self._irregular |= {name: values.cpu() for name, values in self._whole(group, trained).items()}

    def trained(self) -> Iterator[tuple[str, Shard]]:
        """One live tensor at a time is rounded."""
        for group, trained in self._base.trained_groups():
            boxes = self._boxes[group] or []
            rows = {name: self._rows(trained[name]) for name in {box.live for box in boxes}}
            for box in boxes:
                values = box.within(rows[box.live]).to(self._base.layout.stored_dtype(box.name))
                yield box.name, Shard(values, box.shape, box.offset)
        while self._irregular:
            name, values = self._irregular.popitem()
            yield name, Shard(values, values.shape, (0,) * values.dim())

    def untrained(self) -> Iterator[tuple[str, Shard]]:
        for name, values in self._base.untrained().items():
            if rows := rows_of(len(torch.atleast_1d(values)), self._ranks.rank, self._ranks.count):
                own = values[rows.start : rows.stop] if values.dim() else values
                yield name, Shard(own, values.shape, [rows.start, *[0] * values.dim()][: values.dim()])

    def gather(self) -> list[RawTensor] | _core.Error:
        """Every rank calls it. Rank 0 gets the whole checkpoint in a scratch file, which stays until `forget_gathered`.

        If that cannot be written it gets the error, so that the ranks stay in step.
        """
        file, failure = _core.ScratchWeights(), None
        for tensors in self._each_whole():
            try:
                for name, values in tensors.items() if failure is None else ():
                    file.add(to_raw(name, values))
            except _core.Error as error:
                failure = error
        if failure:
            return failure
        self._gathered = file.tensors() if self._ranks.rank == 0 else []
        return self._gathered

    def forget_gathered(self) -> None:
        self._gathered = []

    def _each_whole(self) -> Iterator[dict[str, Tensor]]:
        yield from (self._whole(group, trained) for group, trained in self._base.trained_groups())
        if self._ranks.rank == 0:
            yield self._base.untrained()

    def _whole(self, group: TensorGroup, trained: dict[str, Trained]) -> dict[str, Tensor]:
        """Every rank calls it, and all but rank 0 get nothing."""
        whole = {name: gathered(each.live, each.master.to(each.published_as)) for name, each in trained.items()}
        return self._base.layout.to_stored(group, whole) if self._ranks.rank == 0 else {}

    def _rows(self, each: Trained) -> Tensor:
        rows = rows_of(len(each.live), self._ranks.rank, self._ranks.count)
        return (each.master if is_sharded(each.live) else each.master[rows.start : rows.stop]).to(each.published_as)
