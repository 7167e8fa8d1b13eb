"""Torch tensors as the core takes them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from noria._core import BadInput
from noria.sync.shards import Shard, as_shard, is_sharded

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

NamedTensors: TypeAlias = "Mapping[str, Tensor | Shard] | Iterable[tuple[str, Tensor | Shard]]"
RawTensor: TypeAlias = "tuple[str, str, list[int], NDArray[np.uint8]]"
# A name, a dtype, the whole shape, and the offset and size of a box.
Part: TypeAlias = tuple[str, str, list[int], tuple[list[int], list[int]]]
Positions: TypeAlias = "NDArray[np.int64]"

_DTYPES = {
    "torch.bool": "BOOL",
    "torch.uint8": "U8",
    "torch.int8": "I8",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e8m0fnu": "F8_E8M0",
    "torch.float8_e4m3fnuz": "F8_E4M3FNUZ",
    "torch.float8_e5m2fnuz": "F8_E5M2FNUZ",
    "torch.int16": "I16",
    "torch.uint16": "U16",
    "torch.float16": "F16",
    "torch.bfloat16": "BF16",
    "torch.int32": "I32",
    "torch.uint32": "U32",
    "torch.float32": "F32",
    "torch.complex64": "C64",
    "torch.float64": "F64",
    "torch.int64": "I64",
    "torch.uint64": "U64",
}


class Held:
    """Iterates over what this process holds of some tensors, and notes whether any was a DTensor or a `Shard`.

    It leaves out a state dict's second name for a tied tensor, as a checkpoint and `named_parameters()` do, and
    tensors that lie with other ranks.
    """

    def __init__(self, named_tensors: NamedTensors) -> None:
        self._named = named_tensors
        self.sharded = False

    def __iter__(self) -> Iterator[tuple[str, Shard]]:
        # A generator may fill one buffer again and again, so only in a mapping is the same address the same tensor.
        is_mapping = isinstance(self._named, Mapping)
        seen = set()
        for name, tensor in self._named.items() if isinstance(self._named, Mapping) else self._named:
            self.sharded |= is_sharded(tensor)
            shard = as_shard(name, tensor)
            if str(shard.local.dtype) not in _DTYPES:
                raise BadInput(f"tensor {name} has the unsupported dtype {shard.local.dtype}")
            if shard.local.numel() == 0 < math.prod(shard.shape) or identity(shard.local) in seen:
                continue
            if is_mapping and shard.local.numel() > 0:
                seen.add(identity(shard.local))
            yield name, shard


def to_part(name: str, shard: Shard) -> Part:
    return name, _DTYPES[str(shard.local.dtype)], list(shard.shape), (list(shard.offset), list(shard.local.shape))


def identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def describe(part: Part) -> str:
    _, dtype, shape, (offset, size) = part
    return f"{dtype} {shape}" if size == shape else f"{size} at {offset} of {dtype} {shape}"


def is_on_host(tensor: Tensor) -> bool:
    return bool(tensor.is_cpu)


def bits(tensor: Tensor) -> Tensor:
    """A flat view as integers, in which NaNs and signed zeros compare by their bits. It copies a strided tensor."""
    import torch

    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(integers[tensor.element_size()])


def host_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """The tensor's own memory if it is contiguous and on the host, and a copy otherwise."""
    array: NDArray[np.uint8] = bits(tensor).cpu().numpy().view("uint8")
    return array


def to_raw(name: str, tensor: Tensor) -> RawTensor:
    return name, _DTYPES[str(tensor.dtype)], list(tensor.shape), host_bytes(tensor)


def torch_dtype(safetensors_name: str) -> Any:
    import torch

    name = next(name for name, known in _DTYPES.items() if known == safetensors_name)
    return getattr(torch, name.removeprefix("torch."))
