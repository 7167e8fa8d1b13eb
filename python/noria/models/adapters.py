"""Reading a PEFT folder for a model that `load_causal_lm` has loaded."""

from pathlib import Path
from typing import Any

import peft
import safetensors
import safetensors.torch
from torch import Tensor

from noria._core import BadInput
from noria.store.hub import ADAPTER_WEIGHTS

_PREFIX = "base_model.model."
# The others, such as PiSSA, subtract from the base model's weights.
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def read_adapter(folder: Path, model: Any) -> tuple[peft.LoraConfig, dict[str, Tensor]]:
    """Its config and its tensors, under the names that this model has."""
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        tensors = safetensors.torch.load_file(folder / ADAPTER_WEIGHTS)
    except (OSError, ValueError, TypeError, KeyError, safetensors.SafetensorError) as error:
        raise BadInput(f"cannot read the adapter {folder}: {error}") from None
    if config.peft_type != "LORA":
        raise BadInput(f"{folder} holds an adapter of type {config.peft_type.value}, and only LoRA is supported")
    if config.init_lora_weights not in _HARMLESS_STARTS:
        raise BadInput(
            f"the adapter {folder} was made with init_lora_weights = {config.init_lora_weights}, which changes the "
            "base model; save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )
    for key in ("alora_invocation_tokens", "layer_replication"):
        if getattr(config, key, None):
            raise BadInput(f"the adapter {folder} sets {key}, which is not supported")
    return config, keep_text_half(config, tensors, model) or tensors


def set_adapter_values(adapted: peft.PeftModel, tensors: dict[str, Tensor], origin: Path) -> None:
    """Where PEFT would only warn of a tensor too many or too few, this raises BadInput."""
    try:
        result = peft.set_peft_model_state_dict(adapted, tensors)
    except (RuntimeError, KeyError) as error:
        raise BadInput(f"the adapter {origin} does not fit its base model: {error}") from None
    if wrong := [*result.unexpected_keys, *(name for name in result.missing_keys if ".lora_" in name)]:
        raise BadInput(f"the adapter {origin} does not fit its base model, starting with {wrong[0]}")


def keep_text_half(config: Any, tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor] | None:
    """For an adapter of a whole multimodal model, of which transformers has loaded only the text half.

    Changes the config and returns the tensors, both to that half's names. For any other adapter it returns None.
    """
    modules = dict(model.named_modules())
    if not any(".language_model." in name for name in tensors) or any("language_model" in name for name in modules):
        return None
    kept = {}
    for name, values in tensors.items():
        if ".lm_head." in name:
            kept[_PREFIX + name[name.index("lm_head.") :]] = values
        elif inner := name.partition(".language_model.")[2]:
            kept[f"{_PREFIX}model.{inner.removeprefix('model.')}"] = values
    adapted = {name.removeprefix(_PREFIX).partition(".lora_")[0] for name in kept if ".lora_" in name}
    config.target_modules = {name for name in adapted if hasattr(modules.get(name), "weight")}
    return kept
