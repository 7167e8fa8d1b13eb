"""The parts of a transformers model, found by their form and not by its family."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D


def text_modules(model: Any) -> dict[str, nn.Module]:
    """By name. Of a multimodal model they leave out the towers and their projectors."""
    text = model.config.get_text_config(decoder=True)
    if text is model.config:
        return dict(model.named_modules())
    halves = [module for module in model.modules() if type(getattr(module, "config", None)) is type(text)]
    members = {id(module) for part in (*halves, model.get_output_embeddings()) for module in part.modules()}
    return {name: module for name, module in model.named_modules() if id(module) in members}


def linear_layers(model: Any) -> dict[str, nn.Module]:
    """Those of the text half that the model calls as layers, with the head. An adapter can change only these."""
    modules = text_modules(model)
    # Mamba's kernels read these two weights directly, past any adapter.
    bypassed = {
        f"{name}.{child}"
        for name, module in modules.items()
        if hasattr(module, "A_log") and hasattr(module, "D")
        for child in ("out_proj", "dt_proj")
    }
    return {
        name: module
        for name, module in modules.items()
        if isinstance(module, nn.Linear | Conv1D) and name not in bypassed and "Router" not in type(module).__name__
    }


def inner_linear_layers(model: Any) -> list[str]:
    """What `all-linear` adapts and `load_in_4bit` quantizes: neither the head nor the routers of experts."""
    head = model.get_output_embeddings()
    return [
        name
        for name, module in linear_layers(model).items()
        if module is not head and not name.endswith(".gate") and "router" not in name.split(".")
    ]


def fused_experts(model: Any) -> list[str]:
    """The parameters that each hold one matrix of every expert of a layer."""
    return [
        f"{name}.{key}"
        for name, module in text_modules(model).items()
        for key, weight in module.named_parameters(recurse=False)
        if weight.dim() == 3 and "experts" in name
    ]


def layers(module: nn.Module) -> list[nn.Module]:
    """The blocks in the outermost lists, which are the units of checkpointing and of sharding."""
    found: list[nn.Module] = []
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        found += [child] if is_block and any(child.children()) else layers(child)
    return list(dict.fromkeys(found))
