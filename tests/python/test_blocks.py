"""Each family of the C++ engine against transformers and PEFT, which take every sample alone."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from answers import PROMPTS, TEMPLATE, ask_at_once, assert_exact, lora, save_adapter
from backends import BACKENDS
from blocks import NATIVE, YARN, make_native
from clients import replica
from families import load_family
from learners import assert_all_same, make_learner
from noria.config.file import make_config
from noria.fleet.engines import choose_engine
from noria.learners import choice
from noria.models import native
from noria.models.native import why_not_native
from noria.store.buckets import open_bucket
from noria.store.hub import ModelFiles
from safetensors.torch import load, load_file, save_file
from tiny import VOCABULARY, assert_same
from trainers import (
    assert_bf16_gradients_are_near,
    make_groups,
    make_trainer,
    publish_next,
    reference_loss,
    trained_parameters,
)
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe
from waiting import wait_until

from noria import _core, engine

TOKENS = [(i * i + 7) % VOCABULARY for i in range(150)]


@pytest.fixture(scope="module", params=NATIVE)
def folder(request, tmp_path_factory):
    return make_native(tmp_path_factory.mktemp("model"), request.param, torch.bfloat16)


@pytest.fixture
def token_by_token(monkeypatch):
    """transformers' chunked delta rule subtracts long sums of decays, and is 7e-5 off the gradients of fp64."""
    for module in (modeling_qwen3_5, modeling_qwen3_5_moe):
        monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", module.torch_recurrent_gated_delta_rule)


def assert_logits_agree(folder, model=None):
    with torch.no_grad():
        expected = (model or load_family(folder))(torch.tensor([TOKENS])).logits[0]
    assert_same(engine.Model(folder, _core.ModelOptions()).logits(TOKENS), expected)


def as_transformers_reads(stored, folder, scratch):
    """Tensors under a checkpoint's names, as the parameters that transformers would make of them."""
    shutil.copytree(folder, scratch)
    zeros = {name: values.float() * 0 for name, values in load_file(folder / "model.safetensors").items()}
    tensors = zeros | {name: torch.as_tensor(values) for name, values in stored.items()}
    save_file(tensors, scratch / "model.safetensors", {"format": "pt"})
    return {name: values.detach() for name, values in load_family(scratch).named_parameters()}


def each_layout(folder, adapter=None, **settings):
    for backend in ["vector", "portable", *["cuda"] * torch.cuda.is_available()]:
        yield make_trainer(folder, adapter, backend, **settings)
    for layout in ({"gradient_checkpointing": True}, {"token_budget": 1}):
        yield make_trainer(folder, adapter, **settings, **layout)


def test_logits(folder):
    assert_logits_agree(folder)


@pytest.mark.usefixtures("token_by_token")
def test_every_gradient_of_a_tree_is_that_of_its_samples(folder, tmp_path):
    model = load_family(folder)
    groups = make_groups(model)
    # With the padding token, whose embedding gets no gradient where it is read.
    groups.append(([7, 7, 3], [([7, 9], [-5.0, -6.0], 0.1)]))
    loss = reference_loss(model, groups)
    loss.backward()
    expected = {name: x.grad if x.grad is not None else torch.zeros_like(x) for name, x in model.named_parameters()}
    for i, trainer in enumerate(each_layout(folder, use_peft=False)):
        assert trainer.compute_gradients(groups)["loss"] == pytest.approx(loss.item(), abs=5e-6)
        assert_all_same(as_transformers_reads(trainer.gradients(), folder, tmp_path / str(i)), expected, 5e-5)


@pytest.mark.filterwarnings("error:Found .* adapter keys")
def test_an_adapter_starts_as_the_other_learners_and_has_pefts_gradients(folder, tmp_path):
    trainer = make_trainer(folder, learning_rate=0.02, warmup_steps=0)
    trainer.save(tmp_path / "start")
    theirs = load(make_learner(folder, learning_rate=0.02).adapter_files()["adapter_model.safetensors"])
    torch.testing.assert_close(load_file(tmp_path / "start/adapter_model.safetensors"), theirs, rtol=0, atol=0)

    trainer.compute_gradients(make_groups(load_family(folder)))
    trainer.update()
    trainer.save(tmp_path / "adapter")
    model = load_family(folder, tmp_path / "adapter")
    groups = make_groups(model)
    reference_loss(model, groups).backward()
    for candidate in each_layout(folder, tmp_path / "adapter"):
        candidate.compute_gradients(groups)
        assert_all_same(candidate.gradients(), {name: x.grad for name, x in trained_parameters(model).items()}, 5e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_cached_decoding_is_exact_also_after_preemption_and_a_delta(folder, tmp_path, backend):
    trainer, bucket = make_trainer(folder, use_peft=False, learning_rate=3e-3, warmup_steps=0), str(tmp_path / "bucket")
    trainer.connect(open_bucket(bucket), str(folder), 8)
    with replica(folder, backend, bucket=bucket, max_num_batched_tokens=45) as server:
        models = {"base": load_family(folder)}
        assert_exact(ask_at_once(server, PROMPTS), models)
        assert server.metric("vllm:prefix_cache_hits_total") > 4 * len(TEMPLATE)
        publish_next(trainer)
        trainer.save(tmp_path / "trained")
        wait_until(lambda: 1 in server.versions())
        assert_exact(ask_at_once(server, PROMPTS[2:4], n=1), {"base": load_family(tmp_path / "trained")})

    adapter = save_adapter(
        folder, tmp_path / "adapter", lora(target_modules=r"model\.(language_model\.)?layers.*[qo]_proj")
    )
    models["a"] = load_family(folder, adapter)
    sizes = engine.Model(folder, _core.ModelOptions())
    cache_bytes = 6 * sizes.cell_bytes + 160 * sizes.slot_bytes
    with replica(folder, backend, kv_cache_gib=cache_bytes / 2**30, max_num_seqs=3) as server:
        assert server.load("a", adapter)[0] == 200
        assert_exact(ask_at_once(server, PROMPTS[2:3], models, max_tokens=50), models)
        assert server.metric("vllm:num_preemptions_total") > 0


@pytest.mark.usefixtures("token_by_token")
def test_delta_net_heads_that_are_wider_than_the_kernels_blocks(tmp_path):
    folder = make_native(tmp_path / "model", "qwen3_5", linear_key_head_dim=40, linear_value_head_dim=136)
    test_every_gradient_of_a_tree_is_that_of_its_samples(folder, tmp_path)
    with replica(folder) as server:
        assert_exact(ask_at_once(server, PROMPTS), {"base": load_family(folder)})


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_bf16_gradients_are_as_near_as_transformers(family, tmp_path):
    assert_bf16_gradients_are_near(make_native(tmp_path, family, torch.bfloat16), None, "portable")


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gemma3_multimodal", "qwen3_5_moe_multimodal"])
def test_checkpoints_with_the_names_of_transformers_modules(family, tmp_path):
    make_native(tmp_path, family, saving={"save_original_format": False}, norm_topk_prob=True)
    assert_logits_agree(tmp_path)


def test_a_tensor_that_predicts_a_second_token_is_carried_unused(tmp_path):
    model = load_family(make_native(tmp_path, "qwen3_5_multimodal"))
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.ones(3, 3)}, tmp_path / "longer", {"format": "pt"})
    (tmp_path / "longer").replace(file)
    assert_logits_agree(tmp_path, model)


SPELLINGS = [
    ("qwen3_yarn", {"rope_theta": 300, "rope_scaling": {"type": "yarn", "factor": 2}}),
    ("qwen3_yarn", {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}}),
    ("qwen3_yarn", {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 2.0}}),
    ("qwen3_yarn", {"rope_parameters": YARN | {"attention_factor": 0.8, "factor": None}}),
    ("qwen3_yarn", {"rope_parameters": YARN, "original_max_position_embeddings": 16}),
    ("qwen3_yarn", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}),
    ("qwen2_windows", {"use_sliding_window": False}),
    ("qwen2_windows", {"attention_dropout": 0.5, "hidden_act": "gelu_new"}),
    ("mistral", {"sliding_window": None}),
    ("mistral", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
    ("smollm3", {"no_rope_layers": None}),
    ("gemma3", {"rope_theta": 50, "rope_local_base_freq": 7, "sliding_window_pattern": 3}),
    ("gemma3", {"rope_scaling": YARN | {"truncate": False}, "attn_logit_softcapping": 0.5}),
    ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4, "num_experts": 7}),
    ("qwen3_5", {"full_attention_interval": 2}),
    ("qwen3_5", {"full_attention_interval": 2, "partial_rotary_factor": 0.5, "rope_scaling": YARN}),
]


@pytest.mark.parametrize(("family", "keys"), SPELLINGS)
def test_a_config_means_what_it_means_in_transformers(family, keys, tmp_path):
    """Without the keys that transformers works out from others, as in older and hand-written configs."""
    file = make_native(tmp_path, family) / "config.json"
    derived = ("rope_parameters", "layer_types", "partial_rotary_factor", "_sliding_window_pattern")
    file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k not in derived} | keys))
    assert_logits_agree(tmp_path)


@pytest.mark.parametrize("model_type", sorted({model_type for model_type, _ in NATIVE.values()}))
def test_keys_that_are_left_out_have_transformers_defaults(model_type, tmp_path):
    whole = transformers.AutoConfig.for_model(model_type)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    config, text = engine.read_model_config(tmp_path), whole.get_text_config()
    assert (config.vocab_size, config.max_positions) == (text.vocab_size, text.max_position_embeddings)
    assert f".layers.{text.num_hidden_layers - 1}." in config.linear_layers[-2]


def test_an_adapter_that_was_trained_on_a_whole_multimodal_model(tmp_path):
    folder = make_native(tmp_path / "model", "qwen3_5_multimodal")
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    adapted = peft.get_peft_model(
        whole, lora(target_modules=["in_proj_a", "down_proj", "qkv"], init_lora_weights=False)
    )
    adapted.eval().save_pretrained(tmp_path / "adapter")
    assert why_not_native(ModelFiles("", folder, tmp_path / "adapter"), False) is None
    with replica(folder) as server:
        assert server.load("a", tmp_path / "adapter")[0] == 200
        assert_exact(ask_at_once(server, PROMPTS[2:4], ["a"]), {"a": adapted})


def test_adapters_on_experts_and_on_towers_are_left_to_transformers(tmp_path):
    mixture = ModelFiles("", make_native(tmp_path / "mixture", "granitemoe"))
    assert why_not_native(mixture, False, ["all-linear", "lm_head", "layers.1.self_attn.o_proj"]) is None
    assert "experts.down_proj" in why_not_native(mixture, False, ["q_proj", "experts.down_proj"])
    folder = make_native(tmp_path / "gemma", "gemma3_multimodal")
    assert "vision_tower" in why_not_native(ModelFiles("", folder, save_adapter(folder, tmp_path / "a", lora())), False)


@pytest.mark.parametrize(("family", "fast"), [("smollm3", True), ("qwen3_yarn", True), ("qwen3_5", False)])
def test_on_a_gpu_blocks_without_fast_kernels_go_to_transformers(family, fast, tmp_path, monkeypatch):
    files = ModelFiles("", make_native(tmp_path, family, use_sliding_window=False))
    for check in ("_missing_kernels", "_misfit"):
        monkeypatch.setattr(choice, check, lambda *_: None)
    config = make_config({"model": str(tmp_path), "output_dir": "unused", "max_steps": 1, "device": "cuda"})
    assert choice.choose_learner(config, files, 1)[0] == ("native" if fast else "transformers")
    engines = [
        choose_engine("auto", files, [], device=on, load_in_4bit=False, trust_remote_code=False)[0]
        for on in ("cpu", "cuda")
    ]
    monkeypatch.setattr(native, "choose_device", lambda _: "cpu")
    assert native.why_slow_on("auto", files) is None
    assert engines == ["builtin", "builtin" if fast else "transformers"]
