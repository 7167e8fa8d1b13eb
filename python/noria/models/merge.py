"""Folding an adapter into its base model."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from noria.models.adapters import read_adapter, set_adapter_values
from noria.models.description import quantization_of
from noria.models.loading import load_causal_lm
from noria.store.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles, was_trained_in_4bit


def merge_adapter(base: Path, adapter: Path, dtype: str, trust_remote_code: bool = False) -> None:
    """Replaces the adapter's files by the merged model's, once that is whole."""
    transformers.logging.disable_progress_bar()
    model = _base_as_trained(base, was_trained_in_4bit(adapter), trust_remote_code)
    head = model.get_output_embeddings()
    config, tensors = read_adapter(adapter, model)
    adapted = peft.get_peft_model(model, config)
    # An adapter on one of two tied weights must not change the other.
    changes_one = any(
        hasattr(end, "base_layer") or hasattr(end, "original_module")
        for end in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    set_adapter_values(adapted, tensors, adapter)
    if changes_one:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config(decoder=True).tie_word_embeddings = False
    with tempfile.TemporaryDirectory(prefix=".noria-merge-", dir=adapter) as partial:
        adapted.merge_and_unload().to(getattr(torch, dtype)).save_pretrained(partial)
        tokenizer = ModelFiles("", base, adapter).tokenizer
        transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=trust_remote_code).save_pretrained(
            partial
        )
        for file in Path(partial).iterdir():
            # safetensors lets only the owner read its files.
            shutil.copymode(adapter / ADAPTER_CONFIG, file)
            file.replace(adapter / file.name)
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        (adapter / name).unlink()


def _base_as_trained(base: Path, in_4bit: bool, trust_remote_code: bool) -> Any:
    """In fp32, so that the sum is rounded once."""
    model = load_causal_lm(base, trust_remote_code=trust_remote_code)
    if quantization_of(model.config) == "bitsandbytes":
        return model.dequantize()
    if in_4bit:
        quantized = load_causal_lm(base, load_in_4bit=True, trust_remote_code=trust_remote_code)

        from bitsandbytes.functional import dequantize_4bit

        for name, weight in quantized.named_parameters():
            if state := getattr(weight, "quant_state", None):
                layer, values = model.get_submodule(name.removesuffix(".weight")), dequantize_4bit(weight.data, state)
                layer.weight.copy_(values.T if isinstance(layer, Conv1D) else values)
    return model
