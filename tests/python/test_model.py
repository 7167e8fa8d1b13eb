import json
import shutil

import pytest
import torch
from backends import BACKENDS, choose_backend
from noria.store.hub import model_folder
from safetensors.torch import load_file, save_file
from tiny import ARCHITECTURES, LLAMA3_ROPE, QUICKSTART_MODEL, VOCABULARY, assert_same, load, make_model

import noria
from noria import _core, engine

TOKENS = [(i * i + 7) % VOCABULARY for i in range(150)]


def native(folder, backend="vector", device="cpu"):
    options = _core.ModelOptions()
    options.device = device
    choose_backend(options, backend)
    return engine.Model(folder, options)


def assert_logits_agree(folder, backend="vector"):
    assert_same(native(folder, backend).logits(TOKENS), load(folder)(torch.tensor([TOKENS])).logits[0])


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in remove} | changes))


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_equal_transformers(tmp_path, architecture, dtype, backend):
    folder = make_model(tmp_path, architecture, dtype, shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_logits_agree(folder, backend)


def test_logits_equal_transformers_on_the_quickstart_model():
    assert_logits_agree(model_folder(QUICKSTART_MODEL))


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_the_older_config_spelling(tmp_path, type_key):
    folder = make_model(tmp_path, "llama3")
    expected = load(folder)(torch.tensor([TOKENS])).logits[0]
    scaling = {k: v for k, v in LLAMA3_ROPE.items() if not k.startswith("rope")} | {type_key: "llama3"}
    edit_config(folder, ["rope_parameters", "dtype", "head_dim"], rope_theta=500, rope_scaling=scaling)
    assert_same(native(folder).logits(TOKENS), expected)


@pytest.mark.parametrize("offset", [0, 0.1])
def test_a_tied_model_that_also_stores_its_head(copy, offset):
    weights = load_file(copy / "model.safetensors")
    head = weights["model.embed_tokens.weight"] * (1 + offset)
    save_file(weights | {"lm_head.weight": head}, copy / "model.safetensors", {"format": "pt"})
    assert_logits_agree(copy)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "qwen3_moe", "num_experts": 2}, "num_experts_per_tok"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types is shorter"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"notes": json.loads("[" * 100 + "]" * 100)}, "nests deeper"),
        ({"hidden_size": "big"}, "hidden_size"),
        ({"intermediate_size": 64}, r"gate_proj.weight has the shape \[100, 48\]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "hold model.layers.1"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(copy, changes, named):
    edit_config(copy, **changes)
    with pytest.raises(noria.BadInput, match=named):
        native(copy)


def test_a_cut_file_is_named(copy):
    file = copy / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(noria.Corrupt, match=r"model\.safetensors"):
        native(copy)


def test_an_unusable_device_is_named(tiny):
    with pytest.raises(noria.BadInput, match="cuda:99"):
        native(tiny, device="cuda:99")
