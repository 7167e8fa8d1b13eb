"""Writes changes of a checkpoint's tensors straight into an engine's fused, sharded and packed parameters."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from noria.sync.held_shares import Changes
from noria.sync.tensors import bits
from noria.vllm.placements import NotPlain, Placement, storage_of

Positions = NDArray[np.int64]
# By a parameter's storage, for a backend that rearranges each of its experts after loading: where each element goes.
Orders = Mapping[int, torch.Tensor]


@dataclass
class Update:
    """All that is left for the pause."""

    # A parameter's bits, places in them, and the new bits. All three are on its device.
    scatters: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = field(default_factory=list)
    # Whole boxes, which stay on the host until they are written.
    boxes: list[tuple[Placement, torch.Tensor]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(len(places) for _, places, _ in self.scatters) + sum(values.numel() for _, values in self.boxes)


class Scatter:
    def __init__(self, placements: Mapping[str, Sequence[Placement]], orders: Orders) -> None:
        self._placements, self._orders = placements, orders

    def prepare(self, changes: Iterable[Changes]) -> Update:
        """Leaves the parameters as they are. Changes outside the placements are dropped."""
        update = Update()
        by_target: dict[torch.Tensor, list[tuple[Positions, torch.Tensor]]] = defaultdict(list)
        for change in changes:
            placements = self._placements.get(change.name, ())
            if change.positions is None:
                for placement in placements:
                    if part := placement.within(change.offset, change.values.shape):
                        update.boxes.append((part, change.values[part.slices(change.offset)]))
            elif placements:
                for placement in placements:
                    chosen, places = _locate(change.positions.numpy(), change.shape, placement)
                    new = bits(change.values[chosen].to(placement.target.dtype))
                    by_target[placement.target].append((self._packed(placement.target, places), new))
        while by_target:
            target, parts = by_target.popitem()
            all_places = torch.from_numpy(np.concatenate([places for places, _ in parts])).to(target.device)
            all_values = torch.cat([new for _, new in parts]).to(target.device)
            update.scatters.append((bits(_flat(target)), all_places, all_values))
        return update

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def write(self, update: Update) -> None:
        for placement, values in update.boxes:
            region, places = self._region(placement)
            if places is None:
                region.copy_(values)
            else:
                region[places] = values.to(region.device, region.dtype)
        for target, places, values in update.scatters:
            target.scatter_(0, places, values)

    def check(self, name: str, whole: torch.Tensor) -> None:
        """Raises unless the parameters hold this tensor, bit for bit, wherever a write would put it."""
        for placement in self._placements.get(name, ()):
            region, places = self._region(placement)
            held = (region if places is None else region[places]).cpu()
            if not torch.equal(bits(held), bits(whole[placement.slices([0] * whole.ndim)].to(held.dtype))):
                raise NotPlain(f"it holds {name} otherwise than the model's files do")

    def _packed(self, target: torch.Tensor, places: Positions) -> Positions:
        if (order := self._orders.get(storage_of(target))) is None:
            return places
        starts = places // len(order) * len(order)
        packed: Positions = starts + order.numpy()[places - starts]
        return packed

    def _region(self, placement: Placement) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A view of the box, or else its packed expert and the places of its elements there."""
        flat, order = _flat(placement.target), self._orders.get(storage_of(placement.target))
        if order is None:
            return flat.as_strided(placement.size, placement.strides, placement.start), None
        expert, start = divmod(placement.start, len(order))
        places = order.as_strided(placement.size, placement.strides, start)
        return flat[expert * len(order) : (expert + 1) * len(order)], places.to(flat.device)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage."""
    return tensor.data.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _locate(positions: Positions, shape: Sequence[int], box: Placement) -> tuple[slice | torch.Tensor, Positions]:
    """Which of a tensor's rising positions lie in the box, and their places in its target."""
    steps = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    first = sum(at * step for at, step in zip(box.offset, steps, strict=True))
    span = 1 + sum((length - 1) * step for length, step in zip(box.size, steps, strict=True))
    low, high = np.searchsorted(positions, [first, first + span]).tolist()
    rest = positions[low:high] - first
    axes = [axis for axis in zip(box.size, steps, box.strides, strict=True) if axis[0] > 1]
    if span == math.prod(box.size) and all(step == stride for _, step, stride in axes):
        return slice(low, high), rest + box.start
    places, inside = np.full_like(rest, box.start), np.ones(len(rest), bool)
    for length, step, stride in axes:
        index = rest // step
        rest -= index * step
        inside &= index < length
        places += index * stride
    inside &= rest == 0
    if inside.all():
        return slice(low, high), places
    return torch.from_numpy(low + np.flatnonzero(inside)), places[inside]
