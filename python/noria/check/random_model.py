"""A model and a LoRA adapter of random weights, written without transformers, which takes seconds to import."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from noria._core import BadInput
from noria.check.shapes import Shape

LORA_RANK = 8


@dataclass(frozen=True)
class RandomModel:
    shape: Shape
    folder: Path

    @property
    def adapter(self) -> Path:
        """Of rank 8 on all linear layers. Neither factor is zero, so both have a gradient."""
        return self.folder / "adapter"

    def tokens(self, rng: random.Random, count: int) -> list[int]:
        return rng.choices(range(self.shape.vocab), k=count)

    def distinct_runs(self, rng: random.Random, runs: int, length: int) -> list[list[int]]:
        """No two start alike, so they share no prefix."""
        return [[first, *self.tokens(rng, length - 1)] for first in rng.sample(range(self.shape.vocab), runs)]


def random_model(folder: Path, shape: Shape, device: str) -> RandomModel:
    """Draws bf16 weights on the device and writes them, unless an earlier call has left this shape in the folder."""
    model, config = RandomModel(shape, folder), folder / "config.json"
    text = json.dumps(shape.config(), indent=2)
    if config.exists() and config.read_text(encoding="utf-8") == text:
        return model
    if folder.exists() and any(folder.iterdir()):
        raise BadInput(f"{folder} holds something other than a random {shape.name}; empty it, or name another folder")
    model.adapter.mkdir(parents=True)
    draw = _Normal(device)
    save_file(_weights(shape, draw), folder / "model.safetensors", {"format": "pt"})
    save_file(_factors(shape, draw), model.adapter / "adapter_model.safetensors", {"format": "pt"})
    lora = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": LORA_RANK, "lora_alpha": 2 * LORA_RANK}
    targets = {"target_modules": [name.partition(".")[2] for name in shape.linears()]}
    (model.adapter / "adapter_config.json").write_text(json.dumps(lora | targets), encoding="utf-8")
    # Last, because it marks the folder as whole.
    config.write_text(text, encoding="utf-8")
    return model


class _Normal:
    def __init__(self, device: str) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def __call__(self, *size: int, std: float, mean: float = 0, dtype: Any = torch.bfloat16) -> Any:
        values = torch.empty(size, device=self._generator.device).normal_(mean, std, generator=self._generator)
        return values.to(dtype).cpu()


def _weights(shape: Shape, draw: _Normal) -> dict[str, Any]:
    """Each product keeps its input's scale. Biases of zero and norms of one would hide mistakes in both."""
    # Sharp attention makes a wrong key show in the output. Over many layers it would blow up rounding errors too.
    sharpness = 2**0.5 if shape.layers <= 4 else 1
    tables = ["model.embed_tokens"] if shape.tied else ["model.embed_tokens", "lm_head"]
    weights = {f"{name}.weight": draw(shape.vocab, shape.hidden, std=shape.hidden**-0.5) for name in tables}
    weights["model.norm.weight"] = draw(shape.hidden, mean=1, std=0.1)
    for layer in (f"model.layers.{index}" for index in range(shape.layers)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{layer}.{norm}.weight"] = draw(shape.hidden, mean=1, std=0.1)
        for name, (outputs, inputs) in shape.linears().items():
            gain = sharpness if name.endswith(("q_proj", "k_proj")) else 1
            weights[f"{layer}.{name}.weight"] = draw(outputs, inputs, std=gain * inputs**-0.5)
            if shape.model_type == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")):
                weights[f"{layer}.{name}.bias"] = draw(outputs, std=0.1)
        if shape.model_type == "qwen3":
            for norm in ("q_norm", "k_norm"):
                weights[f"{layer}.self_attn.{norm}.weight"] = draw(shape.head_dim, mean=sharpness, std=0.1)
    return weights


def _factors(shape: Shape, draw: _Normal) -> dict[str, Any]:
    """The adapter adds about a fifth to each product."""
    factors = {}
    for index in range(shape.layers):
        for name, (outputs, inputs) in shape.linears().items():
            module = f"base_model.model.model.layers.{index}.{name}"
            factors[f"{module}.lora_A.weight"] = draw(LORA_RANK, inputs, std=inputs**-0.5, dtype=torch.float32)
            factors[f"{module}.lora_B.weight"] = draw(outputs, LORA_RANK, std=0.035, dtype=torch.float32)
    return factors
