"""Puts a model together for training: loads it, adapts or unfreezes it, shards it, and probes it."""

from dataclasses import dataclass

import torch

from noria._core import BadInput
from noria.config.settings import Config
from noria.learners.transformers.adapter import Adapter
from noria.learners.transformers.base_weights import BaseWeights
from noria.learners.transformers.network import Network
from noria.learners.transformers.probe import Abilities, probe
from noria.learners.transformers.ranks import Ranks
from noria.learners.transformers.sharding import shard
from noria.learners.transformers.trained import Trainables
from noria.models.description import describe
from noria.models.loading import compute_dtype, empty_causal_lm, load_causal_lm
from noria.store.hub import ModelFiles


@dataclass(frozen=True)
class Parts:
    network: Network
    abilities: Abilities
    trainables: Trainables
    # One of the two.
    adapter: Adapter | None
    full: BaseWeights | None


def assemble(files: ModelFiles, config: Config, device: torch.device, ranks: Ranks) -> Parts:
    description = describe(files.folder, config.trust_remote_code)
    quantization = description.quantization
    dtype = compute_dtype(device.type, config.bf16)
    # FSDP cannot cut bitsandbytes' codes from their scales, so every rank holds all of a 4-bit base.
    group = None if config.load_in_4bit or quantization == "bitsandbytes" else ranks.group
    starts_empty = group is not None and not quantization
    if starts_empty:
        model = empty_causal_lm(files.folder, dtype, config.trust_remote_code)
    else:
        model = load_causal_lm(
            files.folder,
            device="cpu" if group else str(device),
            bf16=dtype == torch.bfloat16,
            load_in_4bit=config.load_in_4bit,
            trust_remote_code=config.trust_remote_code,
        )

    base = BaseWeights(model, files.folder) if starts_empty or not config.use_peft else None
    adapter = Adapter(model, files, config) if config.use_peft else None
    full = None if adapter else base
    if full:
        full.unfreeze()
    network = Network(model, device, dtype)
    if group:
        # An adapter is small, and rank 0 can save it alone. FSDP takes no scalars, and one type of trained tensor.
        whole = {
            weight
            for weight in model.parameters()
            if weight.dim() == 0 or (weight.requires_grad and (adapter or weight.dtype != dtype))
        }
        shard(network, group, whole)
    if base and starts_empty:
        base.fill()

    tensors = adapter.load(dtype) if adapter else full.make_masters(keep_host_copy=not ranks.group) if full else []
    trainables = Trainables(tensors, ranks, keep_start=config.beta != 0)
    abilities = probe(network, description.max_positions)
    network.release()
    if not trainables.is_fresh():
        raise BadInput(f"{type(model).__name__} changes its own weights as it runs, so they cannot be trained")
    # Rounding must not let the ranks disagree on it.
    return Parts(network, ranks.from_leader(abilities), trainables, adapter, full)
