"""Where a model's own `load_weights` puts each element of a checkpoint, learnt by watching it copy empty tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from noria._core import Error

# The shape and type of each tensor of a checkpoint.
Layout = Mapping[str, tuple[Sequence[int], torch.dtype]]
# An offset and a size.
Box = tuple[tuple[int, ...], tuple[int, ...]]


class NotPlain(Error):
    """The engine's weights are more than a rearrangement of the checkpoint's."""


@dataclass(frozen=True)
class Placement:
    """A box of a checkpoint's tensor. Its element `offset + i` lies at `start + i · strides` in `target`'s storage."""

    offset: tuple[int, ...]
    size: tuple[int, ...]
    target: torch.Tensor
    start: int
    strides: tuple[int, ...]

    def within(self, offset: Sequence[int], size: Sequence[int]) -> "Placement | None":
        """The part that lies in another box."""
        first = tuple(map(max, self.offset, offset))
        ends = [min(a + n, b + m) for a, n, b, m in zip(self.offset, self.size, offset, size, strict=True)]
        common = tuple(end - at for at, end in zip(first, ends, strict=True))
        if any(length <= 0 for length in common):
            return None
        skipped = sum((at - own) * stride for at, own, stride in zip(first, self.offset, self.strides, strict=True))
        return Placement(first, common, self.target, self.start + skipped, self.strides)

    def slices(self, origin: Sequence[int]) -> tuple[slice, ...]:
        """The box in an array whose first element is the tensor's `origin`."""
        return tuple(slice(at - o, at - o + n) for at, n, o in zip(self.offset, self.size, origin, strict=True))


def trace(model: Any, layout: Layout) -> dict[str, list[Placement]]:
    """Writes nothing, so the model may be serving. A tensor that it does not load is left out."""
    # On the meta device they take no memory, and a loader that looks at a value fails.
    sources = {name: torch.empty(tuple(shape), dtype=dtype, device="meta") for name, (shape, dtype) in layout.items()}
    recorder = _Recorder(sources, [*model.parameters(), *model.buffers()])
    try:
        with torch.no_grad(), recorder:
            model.load_weights(iter(sorted(sources.items())))
    except NotPlain:
        raise
    except Exception as error:
        raise NotPlain(f"its loaders could not be followed: {error!r}") from error
    return recorder.placements


def bounds(placements: Iterable[Placement]) -> Box:
    """The smallest box around them all."""
    corners = [(p.offset, [at + n for at, n in zip(p.offset, p.size, strict=True)]) for p in placements]
    offset = tuple(map(min, zip(*(first for first, _ in corners), strict=True)))
    ends = map(max, zip(*(last for _, last in corners), strict=True))
    return offset, tuple(end - at for at, end in zip(offset, ends, strict=True))


def filled_by(placements: Mapping[str, Iterable[Placement]]) -> set[int]:
    return {storage_of(box.target) for boxes in placements.values() for box in boxes}


def storage_of(tensor: torch.Tensor) -> int:
    """The same for all views of a tensor, also on the meta device, where no tensor has an address."""
    return int(tensor.untyped_storage()._cdata)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, sources: Mapping[str, torch.Tensor], targets: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._sources = {storage_of(tensor): (name, tensor) for name, tensor in sources.items()}
        self._targets = {storage_of(tensor): tensor for tensor in targets}
        self.placements: dict[str, list[Placement]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **kwargs or {})
        storages = [storage_of(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        sources = [self._sources[storage] for storage in storages if storage in self._sources]
        if func is torch.ops.aten.copy_.default and sources and storages[0] in self._targets:
            self._record(*sources[0], part=args[1], destination=args[0])
            return args[0]
        if sources:
            raise NotPlain(f"its loaders compute with {sources[0][0]} ({func})")
        if func._schema.is_mutable and any(storage in self._targets for storage in storages):
            # Padding is filled with a constant, and has that already.
            if func not in (torch.ops.aten.fill_.Scalar, torch.ops.aten.zero_.default):
                raise NotPlain(f"its loaders change a weight after copying it ({func})")
            return args[0]
        return func(*args, **kwargs or {})

    def _record(self, name: str, whole: torch.Tensor, part: torch.Tensor, destination: torch.Tensor) -> None:
        if part.numel() == 0:
            return
        refusal = NotPlain(f"its loaders do more than copy slices of {name}")
        if part.dtype != whole.dtype or part.numel() != destination.numel():
            raise refusal
        offset = tuple(part.storage_offset() // whole.stride(dim) % length for dim, length in enumerate(whole.shape))
        size, strides = [1] * whole.ndim, [0] * whole.ndim
        # Each axis of the copy runs along a different one of the whole tensor, which its stride identifies.
        axes = {whole.stride(dim): dim for dim, length in enumerate(whole.shape) if length > 1}
        part, place = part.squeeze(), destination.squeeze()
        for length, stride, target_stride in zip(part.shape, part.stride(), place.stride(), strict=True):
            dim = axes.pop(stride, None)
            if dim is None or offset[dim] + length > whole.shape[dim]:
                raise refusal
            size[dim], strides[dim] = length, target_stride
        target = self._targets[storage_of(destination)]
        placement = Placement(offset, tuple(size), target, int(destination.storage_offset()), tuple(strides))
        self.placements.setdefault(name, []).append(placement)
