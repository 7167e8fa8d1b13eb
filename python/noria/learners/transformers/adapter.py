"""The LoRA adapter that a learner trains through PEFT: a new one, or the one that it starts from."""

import json
import warnings
from collections.abc import Iterable
from typing import Any

import peft
import safetensors.torch
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from noria._core import BadInput
from noria.config.settings import Config
from noria.learners.transformers.trained import Trained
from noria.models.adapters import read_adapter, set_adapter_values
from noria.models.structure import fused_experts, inner_linear_layers, linear_layers
from noria.store.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, TRAINED_IN_4BIT, ModelFiles

_EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


class Adapter:
    """Making it changes the model's modules. `load` then gives it its values, once the model has memory."""

    def __init__(self, model: Any, files: ModelFiles, config: Config) -> None:
        self._origin, self._seed = files.adapter, config.seed
        self._metadata = TRAINED_IN_4BIT if config.load_in_4bit else {"format": "pt"}
        self._targets: list[str] = []
        if files.adapter:
            lora, self._start = read_adapter(files.adapter, model)
        else:
            self._targets = _choose_targets(model, config.lora_target_modules)
            self._settings = _new_settings(model, self._targets, config)
            lora, self._start = peft.LoraConfig(**self._settings), {}
        lora.inference_mode, lora.lora_dropout = False, 0.0
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                self._peft = peft.get_peft_model(model, lora).eval()
        except (ValueError, TypeError) as error:
            raise BadInput(f"PEFT cannot put this adapter on {files.name}: {error}") from None
        if files.adapter:
            self._settings = self._peft.peft_config["default"].to_dict()
        self._settings |= {"base_model_name_or_path": files.name, "inference_mode": True}
        # PEFT's own export shows which tensor goes under which name in the file.
        tensors = self._peft.state_dict(keep_vars=True)
        self._saved = peft.get_peft_model_state_dict(self._peft, tensors, save_embedding_layers=False)
        self._values: dict[str, Tensor] = {}

    def load(self, dtype: torch.dtype) -> list[Trained]:
        """The forward pass reads the adapter in that type."""
        if self._origin:
            set_adapter_values(self._peft, self._start, self._origin)
        else:
            self._draw()
        trained: dict[int, Trained] = {}
        for name, live in self._saved.items():
            if live.requires_grad and id(live) not in trained:
                trained[id(live)] = Trained(name, live, live.detach().to(torch.float32, copy=True), torch.float32)
                live.data = live.data.to(dtype)
            self._values[name] = trained[id(live)].master if live.requires_grad else live
        # An adapter may also bring values for the model's own embeddings.
        self._values |= {name: x for name, x in self._start.items() if name not in self._saved and "lora_" not in name}
        return list(trained.values())

    def files(self) -> dict[str, bytes]:
        tensors = {name: values.to("cpu", copy=True).contiguous() for name, values in self._values.items()}
        return {
            ADAPTER_CONFIG: (json.dumps(self._settings, indent=2, sort_keys=True, default=sorted) + "\n").encode(),
            ADAPTER_WEIGHTS: safetensors.torch.save(tensors, self._metadata),
        }

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _draw(self) -> None:
        """As PEFT does, but from the seed alone, and with the numbers that the native learner draws."""
        order = {f"base_model.model.{target}.lora_A.weight": i for i, target in enumerate(self._targets)}
        generator = torch.Generator().manual_seed(self._seed)
        for name in sorted(self._saved, key=lambda name: order.get(name, len(order))):
            live = self._saved[name]
            if ".lora_A." in name:
                bound = live.shape[1] ** -0.5
                live.copy_(torch.empty(live.shape).uniform_(-bound, bound, generator=generator))
            else:
                live.zero_()


def _choose_targets(model: Any, wanted: str | list[str]) -> list[str]:
    """The full names of linear layers and of fused experts."""
    inner, candidates = inner_linear_layers(model), [*linear_layers(model), *fused_experts(model)]
    chosen = []
    for ending in [wanted] if isinstance(wanted, str) else wanted:
        if ending == "all-linear":
            kinds = dict.fromkeys(name.rpartition(".")[2] for name in inner)
            matches = [name for kind in kinds for name in inner if _ends(name, kind)]
        else:
            matches = [name for name in candidates if _ends(name, ending)]
        if not matches:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in candidates))
            raise BadInput(f'lora_target_modules has "{ending}", which names no linear layer of this model: {known}')
        chosen += matches
    if not chosen:
        raise BadInput("lora_target_modules is empty, so nothing would be trained")
    return list(dict.fromkeys(chosen))


def _new_settings(model: Any, targets: list[str], config: Config) -> dict[str, Any]:
    modules = dict(model.named_modules())
    # PEFT takes these endings for the fused experts too, whose layers had such names in transformers 4.
    former = {f"{name.rpartition('.')[0]}.{layer}" for name in fused_experts(model) for layer in _EXPERT_LAYERS}
    others = {*modules, *former, *(name for name, _ in model.named_parameters())} - set(targets)
    taken = {ending for name in others for ending in _endings(name)}

    def shortest(names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(next((end for end in _endings(name) if end not in taken), name) for name in names))

    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": config.lora_r,
        "lora_alpha": config.lora_alpha,
        "use_rslora": config.use_rslora,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": shortest(name for name in targets if name in modules),
        "fan_in_fan_out": any(isinstance(modules.get(name), Conv1D) for name in targets),
    }
    parameters = shortest(name for name in targets if name not in modules)
    return settings | ({"target_parameters": parameters} if parameters else {})


def _endings(name: str) -> list[str]:
    """The shortest first."""
    parts = name.split(".")
    return [".".join(parts[first:]) for first in reversed(range(len(parts)))]


def _ends(name: str, ending: str) -> bool:
    return name == ending or name.endswith(f".{ending}")
