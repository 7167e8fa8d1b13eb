"""What vLLM's backends do to weights after loading them."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from noria.vllm.placements import NotPlain, storage_of

# Every type of 16 bits or more holds the numbers below this exactly.
_RADIX = 256


def expert_orders(model: Any) -> dict[int, torch.Tensor]:
    """The `Orders` of a scatter, found by letting the backend pack an expert whose values are their own positions."""
    known: dict[tuple[Any, ...], list[torch.Tensor | None]] = {}
    orders: dict[int, torch.Tensor] = {}
    for layer in _expert_layers(model):
        weights = [layer.w13_weight, layer.w2_weight]
        kind = (layer.quant_method.experts_cls, *((weight.shape[1:], weight.dtype) for weight in weights))
        if kind not in known:
            try:
                known[kind] = _probe(layer, weights)
            except Exception as error:
                raise NotPlain(f"the packing of its experts could not be followed: {error!r}") from error
        orders |= {storage_of(w): order for w, order in zip(weights, known[kind], strict=True) if order is not None}
    return orders


def pack_experts_on_reload(model: Any) -> None:
    """The CPU backend packs experts only while it makes their kernel, and would compute nonsense with reloaded ones."""
    for layer in _expert_layers(model):
        if _is_on_cpu_backend(layer):
            layer.quant_method.moe_kernel = None


def repack_head(model: Any) -> None:
    """The CPU backend multiplies by a packed copy of the head. vLLM leaves that stale if the head is tied."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for module in model.modules():
        if isinstance(module, ParallelLMHead) and hasattr(module, "cpu_linear"):
            module.quant_method.process_weights_after_loading(module)


def _expert_layers(model: Any) -> Iterator[Any]:
    for module in model.modules():
        if "w13_weight" in module._parameters and hasattr(module.quant_method, "unquantized_backend"):
            yield module


def _is_on_cpu_backend(layer: Any) -> bool:
    return bool(layer.quant_method.unquantized_backend.name == "CPU")


def _pack(layer: Any, w13: torch.Tensor, w2: torch.Tensor) -> list[torch.Tensor]:
    from vllm._custom_ops import cpu_prepack_moe_weight
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import convert_to_unquantized_kernel_format

    method = layer.quant_method
    if _is_on_cpu_backend(layer):
        return [cpu_prepack_moe_weight(weight, method.experts_cls.isa) for weight in (w13, w2)]
    return list(convert_to_unquantized_kernel_format(method.unquantized_backend, copy.copy(layer.moe_config), w13, w2))


def _probe(layer: Any, weights: list[torch.Tensor]) -> list[torch.Tensor | None]:
    counts = [torch.arange(weight[0].numel(), dtype=torch.int32) for weight in weights]
    origins = [torch.zeros_like(count) for count in counts]
    unit = 1
    while unit < max(map(len, counts)):
        digits = [
            (count // unit % _RADIX).to(weight.device, weight.dtype).view(1, *weight.shape[1:])
            for count, weight in zip(counts, weights, strict=True)
        ]
        for origin, packed in zip(origins, _pack(layer, *digits), strict=True):
            origin += packed.flatten().to("cpu", torch.int32) * unit
        unit *= _RADIX
    return [_inverse(origin, count) for origin, count in zip(origins, counts, strict=True)]


def _inverse(origin: torch.Tensor, count: torch.Tensor) -> torch.Tensor | None:
    if torch.equal(origin, count):
        return None
    order = torch.full_like(count, -1)
    order[origin] = count
    if (order < 0).any():
        raise ValueError("it drops elements")
    return order
