"""Which boxes of the checkpoint's tensors a rank holds, as its rows of the live ones. A row may be a whole expert."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from noria.learners.transformers.sharding import rows_of
from noria.models.checkpoint_layout import CheckpointLayout, TensorGroup


@dataclass(frozen=True)
class StoredBox:
    # Of the stored tensor.
    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]
    # Where its elements lie in the rank's rows of this live tensor.
    live: str
    first: int
    strides: tuple[int, ...]

    def within(self, rows: Tensor) -> Tensor:
        return rows.contiguous().view(-1)[self.first :].as_strided(self.size, self.strides)


def boxes_of(
    layout: CheckpointLayout, group: TensorGroup, shapes: Mapping[str, torch.Size], rank: int, ranks: int
) -> list[StoredBox] | None:
    """`shapes` are those of the group's live tensors. None, on every rank alike, if some rank's rows are not boxes."""
    live = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    boxes = []
    for name, view in layout.stored_views(group, live).items():
        source = next((source for source, whole in live.items() if whole is view or whole is view._base), None)
        if source is None or view.dim() == 0 or view.numel() == 0:
            return None
        # The stored tensor is cut where its elements lie furthest apart, into slabs that must each have one owner.
        dim = max(range(view.dim()), key=lambda dim: (view.size(dim) > 1, view.stride(dim)))
        row = live[source].numel() // len(live[source])
        per_rank = row * len(rows_of(len(live[source]), 0, ranks))
        starts = view.storage_offset() + torch.arange(view.size(dim)) * view.stride(dim)
        reach = sum((view.size(other) - 1) * view.stride(other) for other in range(view.dim()) if other != dim)
        if not torch.equal(starts // per_rank, (starts + reach) // per_rank):
            return None
        if own := (starts // per_rank == rank).nonzero().flatten().tolist():
            offset, size = [0] * view.dim(), list(view.shape)
            offset[dim], size[dim] = own[0], len(own)
            first = int(starts[own[0]]) - rank * per_rank
            boxes.append(StoredBox(name, tuple(view.shape), tuple(offset), tuple(size), source, first, view.stride()))
    return boxes
