"""PEFT adapters that share one base model's weights.

Each gets its own copy of the modules. So loading one disturbs no step, none can change what another computes, and one
that is dropped leaves nothing behind.
"""

import copy
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
from torch import Tensor, nn

from noria._core import BadInput
from noria.models.adapters import keep_text_half
from noria.store.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS


@dataclass(frozen=True)
class Adapter:
    model: Any
    rank: int
    # False if it does more than change layers, such as adding tokens. Each sequence is then computed from its start.
    shares_prefixes: bool


def without_weights(model: Any) -> Any:
    """A copy whose tensors are new objects on the same memory."""
    shared: dict[int, Tensor] = {id(buffer): buffer.detach() for buffer in model.buffers()}
    for weight in model.parameters():
        # A quantized weight has attributes of its own, and PEFT does not write to it.
        shared[id(weight)] = nn.Parameter(weight.data, requires_grad=False) if type(weight) is nn.Parameter else weight
    return copy.deepcopy(model, shared)


def load_adapter(base: Any, files: Mapping[str, bytes]) -> Adapter:
    """No pass may be running on `base`, which stays as it is."""
    model = without_weights(base)
    with tempfile.TemporaryDirectory(prefix="noria-") as folder, model.register_load_state_dict_pre_hook(_unshare):
        try:
            config = peft.PeftConfig.from_peft_type(**json.loads(files[ADAPTER_CONFIG]))
            tensors = safetensors.torch.load(files[ADAPTER_WEIGHTS])
            tensors = keep_text_half(config, tensors, base) or tensors
            # PEFT checks that nothing is missing or left over only when it reads a folder.
            safetensors.torch.save_file(tensors, Path(folder, ADAPTER_WEIGHTS))
            adapted = peft.PeftModel.from_pretrained(
                model, folder, config=config, torch_device=str(base.device), strict_adapter_check="error"
            )
        # Each of PEFT's methods checks its own options, and raises what it likes.
        except Exception as error:
            raise BadInput(f"PEFT cannot load this adapter on the model: {str(error)[:500]}") from None
    adapted.eval().requires_grad_(False)
    rank = max([getattr(config, "r", None) or 0, *(getattr(config, "rank_pattern", None) or {}).values()])
    only_changes_layers = isinstance(adapted.base_model, peft.tuners.tuners_utils.BaseTuner) and not any(
        getattr(config, option, None) for option in ("alora_invocation_tokens", "layer_replication")
    )
    return Adapter(model if only_changes_layers else adapted, rank, only_changes_layers)


def _unshare(model: nn.Module, incoming: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    """An adapter may bring values for the base's own tensors, such as biases."""
    for name, tensor in model.state_dict(prefix=prefix, keep_vars=True).items():
        if name in incoming:
            tensor.data = tensor.data.clone()
