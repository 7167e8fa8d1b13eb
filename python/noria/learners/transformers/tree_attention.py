"""Attention over a prefix tree, made of a model's own attention function and its own masks.

transformers tells a mask builder which positions a layer may see, so windows and chunks need no code here. The
tree is cut into blocks of queries, and each block attends only to its ancestors, so that the cost is the sum over
samples and not the square of the row.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# transformers' name for each attention function that can be wrapped, and the wrapper's.
IMPLEMENTATIONS = {"sdpa": "noria_tree_dot_product", "eager": "noria_tree_eager"}


@dataclass(frozen=True)
class Tree:
    """Its tokens are in depth-first order, so token i sees token j exactly if j <= i < ends[j]."""

    # Each token's place in its own sequence.
    positions: Tensor
    ends: Tensor

    @staticmethod
    def of(spans: Sequence[tuple[int, int, Sequence[int]]]) -> "Tree":
        """From (first_query, queries, slots), as in model/layout.h."""
        positions, ends = np.zeros((2, sum(queries for _, queries, _ in spans)), np.int64)
        for first, queries, slots in spans:
            positions[first : first + queries] = np.arange(len(slots) - queries, len(slots))
            ends[slots] = first + queries
        return Tree(torch.from_numpy(positions), torch.from_numpy(ends))


@dataclass(frozen=True)
class _Blocks:
    """What a layer gets in place of a mask. A model that looks inside its mask fails on it, and shares no prefixes."""

    queries: int
    # The tokens that each block sees, back to back.
    keys: Tensor
    masks: list[Tensor]

    def __getitem__(self, index: tuple[object, ...]) -> "_Blocks":
        """Gemma 4 cuts its mask to the queries that are wanted, which here are all."""
        if any(part not in (..., slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("a tree's mask cannot be cut")
        return self


_tree: ContextVar[Tree] = ContextVar("tree")


@contextlib.contextmanager
def attending_to(tree: Tree) -> Iterator[None]:
    """For the forward pass of a model that has been set to one of `IMPLEMENTATIONS`."""
    token = _tree.set(tree)
    try:
        yield
    finally:
        _tree.reset(token)


def _blocks(mask_function: Callable[..., Tensor], dtype: torch.dtype, device: torch.device, **_: object) -> _Blocks:
    tree = _tree.get()
    positions, ends = tree.positions.to(device), tree.ends.to(device)
    # Each block has a copy of its keys, so a long sequence is cut into only a few.
    size = max(128 if positions.is_cpu else 1024, int(tree.positions.max()) // 4 + 1)
    zero = positions.new_zeros(())
    keys, masks = [], []
    for first in range(0, len(positions), size):
        end = min(first + size, len(positions))
        query = torch.arange(first, end, device=device)[:, None]
        key = (ends[:end] > first).nonzero()[:, 0]
        visible = (key <= query) & (query < ends[key]) & mask_function(zero, zero, positions[query], positions[key])
        seen = visible.any(0)
        keys.append(key[seen])
        visible = visible[None, None, :, seen]
        masks.append(
            torch.zeros(visible.shape, dtype=dtype, device=device).masked_fill_(~visible, torch.finfo(dtype).min)
        )
    return _Blocks(size, torch.cat(keys), masks)


def _in_blocks(attend: Callable[..., Any]) -> Callable[..., tuple[Tensor, None]]:
    def attend_tree(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Blocks, **options: Any
    ) -> tuple[Tensor, None]:
        if any(isinstance(option, Tensor) and option.dim() > 2 for option in options.values()):
            raise NotImplementedError("a bias for each query and key follows the row, and not the tree")
        blocks = attention_mask
        sizes = [mask.shape[-1] for mask in blocks.masks]
        keys, values = (x.index_select(2, blocks.keys).split(sizes, 2) for x in (key, value))
        parts = zip(query.split(blocks.queries, 2), keys, values, blocks.masks, strict=True)
        return torch.cat([attend(module, *part, **options)[0] for part in parts], 1), None

    return attend_tree


def _eager(module: Any, *arguments: Tensor, **options: Any) -> Any:
    """Each family has its own, with its sinks or its soft cap."""
    return sys.modules[type(module).forward.__module__].eager_attention_forward(module, *arguments, **options)


for _name, _attend in (("sdpa", sdpa_attention_forward), ("eager", _eager)):
    AttentionInterface.register(IMPLEMENTATIONS[_name], _in_blocks(_attend))
    AttentionMaskInterface.register(IMPLEMENTATIONS[_name], _blocks)
