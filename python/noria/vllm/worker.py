"""What runs in vLLM's worker processes. vLLM's own loaders do the fusing, sharding and packing."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_logger = logging.getLogger("vllm.noria")

# Their loaders only copy slices, and nothing is derived from their weights. These are the checkpoint's names: the class
# that runs them depends on vLLM's release and on --model-impl.
_PLAIN_MODELS = {"LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}


class WorkerExtension:
    """vLLM mixes this into its worker class, and the middleware calls it through `collective_rpc`."""

    def noria_attach(self: Any, server_pid: int) -> dict[str, str | None]:
        """Ties the worker's life to the server's, and says what keeps it from taking only the changed values."""
        if Path(f"/proc/{server_pid}").exists():
            threading.Thread(target=_end_with, args=[server_pid], daemon=True).start()
        return {"reloads_because": _why_not_sparse(self.get_model(), self.vllm_config)}

    def noria_load(self: Any, weights_path: str) -> None:
        self.reload_weights(weights_iterator=_tensors(weights_path))
        _repack_head(self.get_model())

    def noria_patch(self: Any, weights_path: str, changes_path: str) -> None:
        """The changes name a tensor's positions and values, or have no positions if it is to be taken whole."""
        try:
            _patch(self.get_model(), self.device, weights_path, changes_path)
            _repack_head(self.get_model())
        except Exception:
            _logger.exception("Could not write the changes alone, so every weight is loaded.")
            self.noria_load(weights_path)


def _why_not_sparse(model: Any, config: Any) -> str | None:
    architectures = config.model_config.architectures
    if not architectures or not _PLAIN_MODELS.issuperset(architectures):
        return f"the model is a {', '.join(architectures)}"
    if config.quant_config:
        return "its weights are quantized"
    if config.lora_config:
        return "it has slots for adapters (--max-loras 0 turns them off)"
    # A backend that repacks a weight leaves an empty tensor in its place.
    if not all(parameter.numel() for parameter in model.parameters()):
        return "its backend has repacked the weights"
    return None


def _repack_head(model: Any) -> None:
    """The CPU backend multiplies by a packed copy of the head. vLLM leaves that stale if the head is tied."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for module in model.modules():
        if isinstance(module, ParallelLMHead) and hasattr(module, "cpu_linear"):
            module.quant_method.process_weights_after_loading(module)


def _tensors(path: str) -> Iterator[tuple[str, Any]]:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        # In this order a layer's parts come together, so vLLM holds few unfinished layers.
        for name in sorted(file.keys()):
            yield name, file.get_tensor(name)


def _patch(model: Any, device: Any, weights_path: str, changes_path: str) -> None:
    import torch
    from safetensors import safe_open
    from vllm.model_executor.model_loader.checkpoint_weight_patch import (
        CheckpointWeightPatch,
        load_checkpoint_weight_patches,
    )

    with safe_open(weights_path, "pt") as weights:
        for name, change in torch.load(changes_path, mmap=True, weights_only=True).items():
            positions, values = (part.to(device) for part in change) if change else (None, weights.get_tensor(name))
            shape = tuple(weights.get_slice(name).get_shape())
            patch = CheckpointWeightPatch(name, shape, values.dtype, values.flatten(), positions)
            load_checkpoint_weight_patches(model, [patch], validate_unique_indices=False)


def _end_with(pid: int) -> None:
    """vLLM's engine outlives a server that is killed, and would keep the device's memory."""
    import psutil

    server = psutil.Process(pid)
    try:
        while server.is_running() and server.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    finally:
        os._exit(1)
