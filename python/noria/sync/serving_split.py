"""How vLLM and its like spread a checkpoint's tensors over their workers.

A split decides only how little a worker can fetch. Each worker asks for what it really holds, so a cut that is missing
or mistaken costs bytes and never changes the weights.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from noria._core import BadInput
from noria.sync.shards import Cut

_BY_OUTPUT = {"q_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "w1", "w3"}
_BY_INPUT = {"o_proj", "down_proj", "w2"}
# A block's scale lies with the block.
_MATRICES = {"weight", "weight_scale_inv"}
# vLLM pads the vocabulary to a multiple of this before it divides it.
_VOCABULARY_PADDING = 64
OTHER_TOWER = re.compile(r"vision|visual|audio")
_ONE_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_GRANITE_STACKS = {"block_sparse_moe.input_linear.weight": "gate_up_proj"}
_GRANITE_STACKS |= {"block_sparse_moe.output_linear.weight": "down_proj"}
_STACKED_EXPERTS = re.compile(r"\.experts\.((?:gate_up|down)_proj\w*)(?:\.weight)?$")


def serving_split(
    config: Mapping[str, Any], tensor_parallel: int, expert_parallel: bool = False
) -> Callable[[str, Sequence[int]], Cut | None]:
    """The `serving_split` of a `Publisher`, for servers with that many workers.

    Args:
        config: The content of the model's config.json.
        tensor_parallel: As vLLM's `--tensor-parallel-size`.
        expert_parallel: As `--enable-expert-parallel`: each worker holds whole experts, and no slices of the others.
    """
    if type(tensor_parallel) is not int or tensor_parallel < 1:
        raise BadInput(f"tensor_parallel must be an integer of 1 or more, and is {tensor_parallel!r}")
    return _Split(config.get("text_config") or config, tensor_parallel, expert_parallel)


class _Split:
    def __init__(self, config: Mapping[str, Any], workers: int, expert_parallel: bool) -> None:
        def first_of(*keys: str) -> int:
            return next((config[key] for key in keys if type(config.get(key)) is int), 0)

        self._workers, self._expert_parallel = workers, expert_parallel
        self._width = first_of("hidden_size")
        self._kv_heads = first_of("num_key_value_heads", "num_attention_heads")
        self._experts = first_of("num_experts", "num_local_experts", "n_routed_experts")

    def __call__(self, name: str, shape: Sequence[int]) -> Cut | None:
        if self._workers == 1 or OTHER_TOWER.search(name):
            return None
        if stacked := _STACKED_EXPERTS.search(name):
            return self._stacked(stacked[1], shape)
        if stack := _GRANITE_STACKS.get(".".join(name.split(".")[-3:])):
            return self._stacked(stack, shape)
        if self._expert_parallel and (expert := _ONE_EXPERT.search(name)):
            return self._owner(int(expert[1]))
        module, kind = ["", *name.split(".")][-2:]
        if kind in _MATRICES and len(shape) == 2:
            if module in _BY_INPUT:
                return _slices(shape, 1, self._workers)
        elif kind != "bias" or len(shape) != 1:
            return None
        return _slices(shape, 0, self._parts_of_output(module, shape[0]))

    def _parts_of_output(self, module: str, rows: int) -> int:
        if module in ("k_proj", "v_proj"):
            # With more workers than heads, several hold the same one.
            fewer, more = sorted((self._kv_heads, self._workers))
            return fewer if fewer and more % fewer == 0 else 1
        if module in ("embed_tokens", "lm_head"):
            return self._workers if rows % _VOCABULARY_PADDING == 0 else 1
        if module == "gate_up_proj":
            # A worker holds a slice of each half.
            return 2 * self._workers
        return self._workers if module in _BY_OUTPUT else 1

    def _owner(self, expert: int) -> Cut | None:
        if expert >= self._experts:
            return None
        # Each worker has a run of experts, and the first ones have one more if they do not divide evenly.
        each, longer = divmod(self._experts, self._workers)
        index = expert // (each + 1) if expert < longer * (each + 1) else (expert - longer) // each
        return Cut(self._workers, index=index)

    def _stacked(self, kind: str, shape: Sequence[int]) -> Cut | None:
        if self._expert_parallel:
            return _slices(shape, 0, self._workers) if shape else None
        # Some families store them transposed, which only the place of the model's width can show.
        if len(shape) != 3 or shape[1] == shape[2]:
            return None
        if kind == "gate_up_proj" and shape[2] == self._width:
            return _slices(shape, 1, 2 * self._workers)
        if kind == "down_proj" and self._width in shape[1:]:
            return _slices(shape, 2 if shape[1] == self._width else 1, self._workers)
        return None


def _slices(shape: Sequence[int], dim: int, parts: int) -> Cut | None:
    return Cut(parts, dim=dim) if parts > 1 and shape[dim] and shape[dim] % parts == 0 else None
