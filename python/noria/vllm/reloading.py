"""Has vLLM load every weight again, from only the parts of the checkpoint that this worker's loaders read."""

import logging
from collections.abc import Iterable
from typing import Any

import torch

from noria.sync.held_shares import Changes
from noria.vllm import packing
from noria.vllm.placements import Box, Layout, NotPlain, bounds, filled_by, storage_of, trace

_logger = logging.getLogger("vllm.noria")


def parts_read(model: Any, layout: Layout) -> dict[str, Box] | None:
    """None if that cannot be told."""
    try:
        twin = _unloaded_twin(model, {})
        placements = trace(twin, layout)
        filled = filled_by(placements)
        # This leaves out a tied head, which has no tensor of its own.
        own_names = {name for name, _ in model.named_parameters()}
        for name, parameter in twin.named_parameters():
            if name in own_names and parameter.is_meta and parameter.ndim > 1 and storage_of(parameter) not in filled:
                raise NotPlain(f"no loader was seen to fill {name}")
    except NotPlain as reason:
        _logger.warning("This worker fetches the whole model, because %s.", reason)
        return None
    # A loader may also keep a tensor without copying it. That of the experts does not.
    unseen = {name: ((0,) * len(shape), tuple(shape)) for name, (shape, _) in layout.items() if ".experts." not in name}
    return unseen | {name: bounds(boxes) for name, boxes in placements.items()}


def reload(worker: Any, held: Iterable[Changes]) -> None:
    packing.pack_experts_on_reload(worker.get_model())
    # In this order a layer's parts come together, so vLLM holds few unfinished layers.
    boxes = sorted(held, key=lambda box: box.name)
    worker.reload_weights(weights_iterator=((box.name, _at_full_size(box)) for box in boxes))


def _at_full_size(box: Changes) -> torch.Tensor:
    if box.values.shape == box.shape:
        return box.values
    whole = torch.empty(box.shape, dtype=box.values.dtype)
    whole[tuple(slice(at, at + n) for at, n in zip(box.offset, box.values.shape, strict=True))] = box.values
    return whole


def _unloaded_twin(module: Any, twins: dict[Any, Any]) -> Any:
    """A model as vLLM's reloading first restores it: with empty parameters that are neither quantized nor packed."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
    from vllm.model_executor.model_loader.reload.meta import to_meta_tensor
    from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

    if module is not None and module not in twins:
        twins[module] = twin = object.__new__(type(module))
        parameters, buffers = (
            {name: restore_layer_refs(to_meta_tensor(tensor), module) for name, tensor in recorded.items()}
            for recorded in get_layerwise_info(module).restore_metadata
        )
        vars(twin).update(vars(module), _parameters=module._parameters | parameters, _buffers=module._buffers | buffers)
        vars(twin)["_modules"] = {name: _unloaded_twin(child, twins) for name, child in module._modules.items()}
    return twins.get(module)
