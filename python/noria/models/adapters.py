"""Reading a PEFT folder for a model that `load_causal_lm` has loaded."""

from pathlib import Path
from typing import Any

import peft
import safetensors
import safetensors.torch
from torch import Tensor

from noria._core import BadInput

ADAPTER_WEIGHTS = "adapter_model.safetensors"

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
    modules = {name for name, _ in model.named_modules()}
    if any(".language_model." in name for name in tensors) and not any("language_model" in name for name in modules):
        # It was trained on the whole of a multimodal model, of which transformers has loaded only the text half.
        renamed = {name.replace(".language_model.", "."): values for name, values in tensors.items()}
        tensors = {name: values for name, values in renamed.items() if _in_text_half(name, modules)}
        adapted = {name.removeprefix(_PREFIX).partition(".lora_")[0] for name in tensors if ".lora_" in name}
        config.target_modules = {name for name in adapted if hasattr(_module(model, name, modules), "weight")}
    return config, tensors


def set_adapter_values(adapted: peft.PeftModel, tensors: dict[str, Tensor], origin: Path) -> None:
    """Where PEFT would only warn of a tensor too many or too few, this raises BadInput."""
    try:
        result = peft.set_peft_model_state_dict(adapted, tensors)
    except (RuntimeError, KeyError) as error:
        raise BadInput(f"the adapter {origin} does not fit its base model: {error}") from None
    if wrong := [*result.unexpected_keys, *(name for name in result.missing_keys if ".lora_" in name)]:
        raise BadInput(f"the adapter {origin} does not fit its base model, starting with {wrong[0]}")


def four_bit_mark() -> dict[str, str]:
    """The metadata of the weights of an adapter that was trained on a 4-bit base.

    It stands alone, since safetensors writes two keys in any order, and a version must always have the same bytes.
    """
    return {"noria_base": "nf4"}


def was_trained_in_4bit(folder: Path) -> bool:
    with safetensors.safe_open(folder / ADAPTER_WEIGHTS, "pt") as weights:
        return bool(four_bit_mark().items() <= (weights.metadata() or {}).items())


def _in_text_half(tensor_name: str, modules: set[str]) -> bool:
    outer, inner, *_ = tensor_name.removeprefix(_PREFIX).split(".")
    return outer != "model" or f"{outer}.{inner}" in modules


def _module(model: Any, name: str, modules: set[str]) -> object:
    return model.get_submodule(name) if name in modules else None
