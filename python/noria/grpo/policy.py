"""The script's model object: making it as TRL does, and giving it the weights that a run has trained."""

import os
import tempfile
from pathlib import Path
from typing import Any

import peft
import safetensors
import safetensors.torch
import torch
import transformers

from noria import _core
from noria._core import BadInput
from noria.grpo.config import GRPOConfig
from noria.models.checkpoint_layout import CheckpointLayout, open_checkpoint
from noria.models.description import auto_class
from noria.store.hub import ADAPTER_WEIGHTS


def load_options(args: GRPOConfig) -> dict[str, Any]:
    given: Any = args.model_init_kwargs or {}
    return {"trust_remote_code": args.trust_remote_code, **given}


def load_policy(name: str | os.PathLike[str], args: GRPOConfig, quantization_config: Any) -> Any:
    options = load_options(args)
    if "torch_dtype" not in options:
        options.setdefault("dtype", torch.float32)
    if quantization_config is not None:
        options["quantization_config"] = quantization_config
    place = {key: options[key] for key in ("revision", "trust_remote_code", "token", "cache_dir") if key in options}
    config = transformers.AutoConfig.from_pretrained(name, **place)
    return auto_class(config, Path(name), options["trust_remote_code"]).from_pretrained(name, **options)


def load_tokenizer(model: Any, args: GRPOConfig) -> Any:
    if not (name := base_of(model).name_or_path):
        raise BadInput("the model was not loaded from a folder or the Hub, so give its tokenizer as processing_class")
    options = load_options(args)
    place = {key: options[key] for key in ("revision", "trust_remote_code", "token", "cache_dir") if key in options}
    return transformers.AutoTokenizer.from_pretrained(name, padding_side="left", truncation_side="left", **place)


def has_adapter(model: Any) -> bool:
    return isinstance(model, peft.PeftModel)


def base_of(model: Any) -> Any:
    return model.get_base_model() if has_adapter(model) else model


def has_own_code(model: Any) -> bool:
    """Whether it was loaded with trust_remote_code."""
    return type(base_of(model)).__module__.startswith("transformers_modules.")


def check_trainable(model: Any) -> None:
    """A run rebuilds the model from its config and weights, and trains all of those or all of one LoRA adapter."""
    base = base_of(model)
    if not isinstance(base, transformers.PreTrainedModel):
        raise BadInput(f"model must be a Hub id, a folder, a transformers model or a PeftModel, not {type(model)}")
    known = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    expected = next((each[type(base.config)] for each in known if type(base.config) in each), None)
    if type(base) is not expected and not has_own_code(model):
        raise BadInput(f"a {type(base).__name__} cannot be trained; load the model with AutoModelForCausalLM")
    if getattr(base, "_hf_peft_config_loaded", False):
        raise BadInput("the model has an adapter of transformers' own kind; load it with peft.AutoPeftModelForCausalLM")
    weights = dict(model.named_parameters())
    if not has_adapter(model):
        if frozen := [name for name, weight in weights.items() if not weight.requires_grad]:
            raise BadInput(
                f"{frozen[0]} is frozen, and without an adapter every weight trains; "
                "pass a peft_config whose target_modules or layers_to_transform name the part to train"
            )
        return
    adapter = model.active_peft_config
    if adapter.peft_type != "LORA" or len(model.active_adapters) != 1:
        raise BadInput(f"only one LoRA adapter can be trained, not {adapter.peft_type.value}; use peft.LoraConfig")
    if any(getattr(module, "merged", False) for module in model.modules()):
        raise BadInput("the adapter is merged into its base; call unmerge_adapter() first")
    for name, weight in weights.items():
        is_adapters = model.active_adapter in name.split(".")
        if weight.requires_grad != is_adapters and (adapter.bias == "none" or not name.endswith(".bias")):
            cure = "load the adapter with is_trainable=True" if is_adapters else "name its module in modules_to_save"
            raise BadInput(f"the whole adapter trains and nothing else, but {name} is set otherwise; {cure}")


def left_out(model: Any, args: GRPOConfig) -> list[str]:
    """What TRL would do for this model of its own accord, and a run does not."""
    config, notes = base_of(model).config.get_text_config(), []
    drops = any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules())
    if drops and not args.disable_dropout:
        notes.append("dropout, lora_dropout included, is off, as with disable_dropout=True")
    if args.router_aux_loss_coef is None and getattr(config, "router_aux_loss_coef", None):
        notes.append("the router's auxiliary loss is left out, as with router_aux_loss_coef=0.0")
    return notes


def take_weights(model: Any, trainer: _core.Trainer, scratch: Path) -> None:
    """The trainer's fp32 values, which keep the updates that a coarser checkpoint rounds away."""
    with tempfile.TemporaryDirectory(prefix="_weights-", dir=scratch) as folder:
        if has_adapter(model):
            trainer.save(Path(folder))
            _set_adapter(model, Path(folder))
            return
        trainer.save_masters(file := Path(folder, "masters.safetensors"))
        with safetensors.safe_open(file, "pt") as masters, torch.no_grad():
            for name in masters.keys():  # noqa: SIM118 (not a dict)
                model.get_parameter(name).copy_(masters.get_tensor(name))


def read_weights(model: Any, folder: Path) -> None:
    """From what this model's `save_pretrained` has written."""
    if has_adapter(model):
        _set_adapter(model, folder if model.active_adapter == "default" else folder / model.active_adapter)
        return
    stored = open_checkpoint(folder)
    layout = CheckpointLayout(model, stored)
    for group in layout.groups:
        model.load_state_dict(layout.to_live(group, stored), strict=False)


def _set_adapter(model: Any, folder: Path) -> None:
    tensors = safetensors.torch.load_file(folder / ADAPTER_WEIGHTS)
    if foreign := peft.set_peft_model_state_dict(model, tensors, model.active_adapter).unexpected_keys:
        raise _core.Error(f"the model has no place for {foreign[0]}")
