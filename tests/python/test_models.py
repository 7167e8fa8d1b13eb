"""Describing and loading any causal language model, and finding its tensors in its checkpoint."""

import json
import shutil

import bitsandbytes.functional as bnb
import pytest
import torch
import transformers
from families import change_config, make_family, quantize_to_fp8
from noria._core import BadInput
from noria.models.checkpoint_layout import CheckpointLayout, open_checkpoint
from noria.models.description import describe
from noria.models.loading import load_causal_lm
from safetensors.torch import save_file
from tiny import EOS, VOCABULARY, assert_same, make_model
from weights import assert_same_bits

TOKENS = torch.arange(3, 23)[None]
OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({witness!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_description_needs_no_weights_and_reads_the_text_half(tmp_path):
    make_family(tmp_path, "gemma3_multimodal")
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 0]}')
    found = describe(tmp_path)
    assert (found.model_type, found.max_positions, found.vocab_size) == ("gemma3", 512, VOCABULARY)
    assert found.eos_tokens == [EOS, 7]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "t5"}, "is an encoder-decoder"),
        ({"model_type": "whisper"}, "is an encoder-decoder"),
        ({"model_type": "bert"}, "is an encoder, whose tokens see later ones"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "is an encoder, whose tokens see later"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "clip"}, "not a causal language model"),
        ({"model_type": "zebra"}, "does not know the model_type 'zebra'"),
        ({"model_type": "llama", "hidden_size": "wide"}, "cannot read"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ([], "does not hold a JSON object"),
    ],
)
def test_what_cannot_work_is_refused_by_its_config(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BadInput, match=reason):
        describe(tmp_path)


def test_a_repositorys_code_runs_only_when_trusted(tiny, tmp_path, monkeypatch):
    folder, witness = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(witness=str(witness)))
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked"))
    change_config(folder, auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"})
    assert type(load_causal_lm(folder)) is transformers.LlamaForCausalLM

    change_config(folder, model_type="own")
    for attempt in (describe, load_causal_lm):
        with pytest.raises(BadInput, match="trust_remote_code = true"):
            attempt(folder)
    assert not witness.exists()
    assert type(load_causal_lm(folder, trust_remote_code=True)).__name__ == "OwnForCausalLM"
    assert witness.exists()


def test_a_missing_weight_is_not_made_up(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tensors = open_checkpoint(tiny)
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(BadInput, match=r"lacks model\.layers\.1\.mlp\.up_proj\.weight"):
        load_causal_lm(folder)


@pytest.mark.parametrize("family", ["gpt_neox", "qwen3_moe", "mixtral", "granitemoe", "gemma3_multimodal"])
def test_the_layout_maps_both_ways_as_transformers_does(tmp_path, family):
    folder = make_family(tmp_path, family, torch.bfloat16)
    model, stored = load_causal_lm(folder), open_checkpoint(folder)
    layout, live = CheckpointLayout(model, stored), model.state_dict()
    assert stored.keys() - live.keys()
    layout.check_reversible()
    loaded = {name: x.float() for group in layout.groups for name, x in layout.to_live(group, stored).items()}
    assert loaded.keys() >= dict(model.named_parameters()).keys()
    assert_same_bits(loaded, {name: live[name] for name in loaded})
    assert_same_bits({k: x for group in layout.groups for k, x in layout.to_stored(group, live).items()}, stored)


def test_a_4bit_base_is_what_bitsandbytes_makes_of_each_tensor_with_any_number_of_threads(tmp_path):
    # Enough scales that torch would sum them on several threads.
    folder = make_model(tmp_path, "llama", torch.bfloat16, hidden_size=256, intermediate_size=8448, num_hidden_layers=1)
    name, threads = "model.layers.0.mlp.up_proj", torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        model = load_causal_lm(folder, load_in_4bit=True)
        torch.set_num_threads(1)
        stored = open_checkpoint(folder)[f"{name}.weight"]
        codes, state = bnb.quantize_4bit(stored, compress_statistics=True, quant_type="nf4")
    finally:
        torch.set_num_threads(threads)
    weight = model.get_submodule(name).weight
    assert weight.equal(codes)
    assert weight.quant_state.absmax.equal(state.absmax)
    assert weight.quant_state.offset.equal(state.offset)
    assert model.lm_head.weight.dtype == torch.float32


def test_mxfp4_experts_are_widened(tmp_path):
    folder = make_family(tmp_path / "plain", "gpt_oss")
    packed, plain = open_checkpoint(folder), open_checkpoint(folder)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        packed[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        packed[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
        plain[name] = (values[codes] / 16).flatten(2).transpose(1, 2).contiguous()
    for kind, tensors in (("packed", packed), ("widened", plain)):
        save_file(tensors, shutil.copytree(folder, tmp_path / kind) / "model.safetensors", {"format": "pt"})
    change_config(tmp_path / "packed", quantization_config={"quant_method": "mxfp4"})
    assert describe(tmp_path / "packed").quantization == "mxfp4"
    assert_same(*(load_causal_lm(tmp_path / kind)(TOKENS).logits for kind in ("packed", "widened")))


def test_fp8_weights_are_widened(tmp_path):
    widened = quantize_to_fp8(make_family(tmp_path, "mistral"))
    assert_same_bits(load_causal_lm(tmp_path).state_dict(), widened)
