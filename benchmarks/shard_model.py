"""A mixture of experts of two billion weights, its versions, and the two ways in which it is split."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

import noria

HIDDEN, INNER, EXPERTS, VOCABULARY = 2048, 768, 128, 49152
# Every tensor is a stretch of one pool, which a file holds for each version. No codec here looks across tensors.
POOL = 1 << 27
# A step of this size changes 0.3% of the weights.
STEP = 6e-8


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    start: int
    # The dimension that tensor parallelism cuts.
    served_along: int | None
    expert: int | None


def tensors_of(layers: int) -> dict[str, Tensor]:
    """Qwen3-30B-A3B's layers, with a smaller vocabulary."""
    rows = [("embed_tokens", (VOCABULARY, HIDDEN), 0, None), ("lm_head", (VOCABULARY, HIDDEN), 0, None)]
    for layer in range(layers):
        shared = {"q_proj": ((4096, HIDDEN), 0), "o_proj": ((HIDDEN, 4096), 1), "gate": ((EXPERTS, HIDDEN), None)}
        shared |= dict.fromkeys(["k_proj", "v_proj"], ((512, HIDDEN), 0))
        shared |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], ((HIDDEN,), None))
        rows += [(f"layers.{layer}.{name}", shape, dim, None) for name, (shape, dim) in shared.items()]
        own = {"gate_proj": ((INNER, HIDDEN), 0), "up_proj": ((INNER, HIDDEN), 0), "down_proj": ((HIDDEN, INNER), 1)}
        for expert in range(EXPERTS):
            rows += [(f"layers.{layer}.experts.{expert}.{name}", *how, expert) for name, how in own.items()]
    return {
        name: Tensor(shape, index * 7_654_321 % (POOL - math.prod(shape)), dim, expert)
        for index, (name, shape, dim, expert) in enumerate(rows)
    }


def write_versions(folder: Path, tensors: dict[str, Tensor], steps: int) -> float:
    """Writes the pools and the base model. Returns the share of the weights that a step changes."""
    torch.manual_seed(0)
    master, before, density = torch.randn(POOL) * 0.02, None, 0.0
    for version in range(steps + 1):
        pool = master.bfloat16()
        pool.view(torch.int16).numpy().tofile(folder / f"pool-{version}")
        density += 0 if before is None else (pool != before).sum().item() / POOL / steps
        before = pool
        master += STEP * torch.randn(POOL)
    (folder / "base").mkdir()
    pool = open_pool(folder, 0)
    save_file(
        {name: values(pool, tensor).clone() for name, tensor in tensors.items()}, folder / "base/model.safetensors"
    )
    return density


def open_pool(folder: Path, version: int) -> torch.Tensor:
    return torch.from_file(str(folder / f"pool-{version}"), shared=True, size=POOL, dtype=torch.bfloat16)


def values(pool: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    return pool[tensor.start : tensor.start + math.prod(tensor.shape)].view(tensor.shape)


def part_of(pool: torch.Tensor, tensors: dict[str, Tensor], role: str, rank: int, ranks: int) -> dict[str, noria.Shard]:
    """Views into the pool. Publishers hold whole experts, and rows of the rest. Followers are tensor-parallel."""
    part = {}
    for name, tensor in tensors.items():
        local, offset = values(pool, tensor), [0] * len(tensor.shape)
        dim = tensor.served_along if role == "follower" else 0
        if role == "publisher" and tensor.expert is not None:
            if tensor.expert * ranks // EXPERTS != rank:
                continue
        elif dim is not None:
            local = local.chunk(ranks, dim)[rank]
            offset[dim] = rank * local.shape[dim]
        part[name] = noria.Shard(local, tensor.shape, offset)
    return part
