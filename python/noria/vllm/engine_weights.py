"""One vLLM worker's weights, and the cheapest way to change them that is known to be right."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from noria.store.hub import model_folder
from noria.sync.held_shares import Changes
from noria.vllm import packing, reloading
from noria.vllm.placements import Box, Layout, NotPlain, bounds, filled_by, storage_of, trace
from noria.vllm.scatter import Scatter, Update

_logger = logging.getLogger("vllm.noria")

# They compute with their parameters, and keep no copy that is derived from them, which no check could see. These are
# the checkpoint's names: the class that runs them depends on vLLM's release and on --model-impl.
_PLAIN_MODELS = {f"{family}ForCausalLM" for family in ("Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Mixtral", "DeepseekV3")}


class EngineWeights:
    """Only `write` changes them, and it is for the worker's own thread. The rest may run beside it on another."""

    def __init__(self, worker: Any) -> None:
        """For a worker that holds what it loaded at its start."""
        self._worker, self._model = worker, worker.get_model()
        self.base = model_folder(worker.vllm_config.model_config.model)
        self._scatter: Scatter | None = None
        self._pending: Update | Callable[[], Iterable[Changes]] = Update()
        self.reloads_because: str | None = None
        try:
            _require_plain(self._model, worker.vllm_config)
            self._orders = packing.expert_orders(self._model)
            self._check_against_base()
        except NotPlain as reason:
            self.reloads_because = str(reason)

    def expect(self, layout: Layout) -> None:
        """Gets ready for a run with these tensors."""
        self._layout, self._scatter = layout, None
        if not self.reloads_because:
            try:
                self._placements = trace(self._model, layout)
                self._scatter = Scatter(self._placements, self._orders)
            except NotPlain as reason:
                self.reloads_because = str(reason)

    def wanted(self) -> dict[str, Box] | None:
        """What it needs of the run's tensors, or None for everything."""
        if not self._scatter:
            return reloading.parts_read(self._model, self._layout)
        return {name: bounds(boxes) for name, boxes in self._placements.items()}

    def prepare(self, changes: Sequence[Changes] | None, everything: Callable[[], Iterable[Changes]]) -> bool:
        """Does all that can come before `write`, and says whether there is anything to write.

        `changes` are those since the last write, or None if they are not known. `everything` gives all that is held.
        """
        if not self._scatter:
            self._pending = everything
            return changes is None or len(changes) > 0
        try:
            self._pending = self._scatter.prepare(everything() if changes is None else changes)
        except (MemoryError, torch.OutOfMemoryError):
            _logger.warning("There is no memory to hold the changes alone, so every weight is written.")
            self._pending = self._scatter.prepare(everything())
        return self._pending.size > 0

    def write(self) -> int | None:
        """Returns the number of values written, or None if vLLM has loaded every weight again."""
        pending, self._pending = self._pending, Update()
        if not isinstance(pending, Update):
            reloading.reload(self._worker, pending())
        elif self._scatter:
            self._scatter.write(pending)
        packing.repack_head(self._model)
        if self._worker.device.type != "cpu":
            torch.accelerator.synchronize()
        return pending.size if isinstance(pending, Update) else None

    def _check_against_base(self) -> None:
        """What was learnt of the loaders and the packing must lead to the very weights that vLLM has loaded."""
        files = sorted(self.base.glob("model*.safetensors")) or sorted(self.base.glob("*.safetensors"))
        base = {name: tensor for file in files for name, tensor in read_tensors(file)}
        placements = trace(self._model, layout_of(base.items()))
        filled, scatter = filled_by(placements), Scatter(placements, self._orders)
        for name, parameter in self._model.named_parameters():
            if storage_of(parameter) not in filled:
                raise NotPlain(f"its backend derives {name} from the weights")
        for name in placements:
            scatter.check(name, base[name])


def read_tensors(path: Path | str) -> Iterator[tuple[str, torch.Tensor]]:
    """Views of the file, which is read only as they are."""
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            yield name, file.get_tensor(name)


def layout_of(tensors: Iterable[tuple[str, torch.Tensor]]) -> Layout:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors}


def _require_plain(model: Any, config: Any) -> None:
    architectures, offload = config.model_config.architectures, config.offload_config
    if not architectures or not _PLAIN_MODELS.issuperset(architectures):
        raise NotPlain(f"the model is a {', '.join(architectures)}")
    if config.quant_config:
        raise NotPlain("its weights are quantized")
    if config.lora_config:
        raise NotPlain("it has slots for adapters (--max-loras 0 turns them off)")
    if config.parallel_config.enable_eplb:
        raise NotPlain("its experts move between workers (--enable-eplb)")
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise NotPlain("its weights are offloaded")
    # A backend that repacks a weight leaves an empty tensor in its place. ROCm's may split a router's into three.
    is_split = any(name.endswith("_bf16x3_weight") for name, _ in model.named_buffers())
    if is_split or not all(parameter.numel() for parameter in model.parameters()):
        raise NotPlain("its backend has repacked the weights")
