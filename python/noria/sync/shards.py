"""Tensors that are spread over trainer ranks and serving workers."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from noria._core import BadInput

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """The box that starts at `offset` in a tensor of this `shape`. `local` has its values."""

    local: Tensor
    shape: Sequence[int]
    offset: Sequence[int]


@dataclass(frozen=True)
class Cut:
    """How `parts` serving workers hold a tensor: in equal slices along `dim`, or else all of it in worker `index`."""

    parts: int
    dim: int | None = None
    index: int = 0

    def checked(self, name: str, shape: Sequence[int]) -> tuple[int, int | None, int]:
        """As the core takes it, which checks the rest."""
        if self.parts < 1 or self.index < 0 or not -len(shape) <= (self.dim or 0) <= len(shape):
            raise BadInput(f"tensor {name}, of shape {list(shape)}, cannot have {self}")
        dim = self.dim + len(shape) if self.dim is not None and self.dim < 0 else self.dim
        return (self.parts, dim, self.index) if self.parts > 1 else (1, None, self.index)


# From a tensor's name and whole shape. None means that every worker holds all of it.
ServingSplit: TypeAlias = Callable[[str, tuple[int, ...]], Cut | None]


def is_sharded(tensor: object) -> bool:
    # The module takes a second to import, and whoever has a DTensor has done that.
    dtensors = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, Shard) or (dtensors is not None and isinstance(tensor, dtensors.DTensor))


def as_shard(name: str, tensor: Any) -> Shard:
    """What this process holds of a `Shard`, a DTensor or a plain tensor."""
    if isinstance(tensor, Shard):
        if not tensor.local.dim() == len(tensor.shape) == len(tensor.offset):
            raise BadInput(f"the local tensor, the shape and the offset of {name} differ in their dimensions")
        return Shard(tensor.local.detach(), tuple(tensor.shape), tuple(tensor.offset))
    if not is_sharded(tensor):
        return Shard(tensor.detach(), tuple(tensor.shape), (0,) * tensor.dim())
    return Shard(tensor.detach().to_local(), tuple(tensor.shape), _offset_of(name, tensor))


def _offset_of(name: str, tensor: Any) -> tuple[int, ...]:
    """Each mesh dimension cuts what the ones before it have left, as `torch.chunk` does."""
    place, offset, size = tensor.device_mesh.get_coordinate(), [0] * tensor.dim(), list(tensor.shape)
    if place is None:
        raise BadInput(f"this rank is not in the mesh of tensor {name}; leave the tensor out here")
    # Under FSDP2 with tensor parallelism, a strided shard cuts what the later dimensions have left.
    for axis, placement in sorted(enumerate(tensor.placements), key=lambda pair: hasattr(pair[1], "split_factor")):
        if placement.is_replicate():
            continue
        dim = getattr(placement, "dim", None)
        later = [
            tensor.device_mesh.size(i) for i, other in enumerate(tensor.placements) if i > axis and other.is_shard(dim)
        ]
        if dim is None or getattr(placement, "split_factor", math.prod(later)) != math.prod(later):
            raise BadInput(f"tensor {name} has the placement {placement!r}, so what a rank holds of it is not one box")
        chunk = -(-size[dim] // tensor.device_mesh.size(axis))
        start = min(place[axis] * chunk, size[dim])
        offset[dim] += start
        size[dim] = min(chunk, size[dim] - start)
    if math.prod(size) > 0 and tuple(size) != tensor.to_local().shape:
        raise BadInput(
            f"this rank holds {list(tensor.to_local().shape)} of tensor {name}, where its placements give {size}"
        )
    return tuple(offset)
