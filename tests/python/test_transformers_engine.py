"""The replica's transformers engine, against a plain forward pass over each sequence alone."""

import contextlib
import gc
import shutil
import weakref

import peft
import pytest
import torch
import transformers
from answers import PROMPTS, TEMPLATE, ask_at_once, assert_exact, lora, save_adapter
from clients import replica
from families import FAMILIES, SIZES, load_family, make_family
from noria.replica.batches import Padding, PassLimits, Span, batches
from noria.store.buckets import open_bucket
from noria.sync.publisher import Publisher
from safetensors.torch import load_file, save_file
from tiny import assert_same, logprobs, make_model, make_tokenizer
from waiting import wait_until

from noria import _core


def engine(folder, **settings):
    return replica(folder, "transformers", **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_batched_and_exact_also_after_a_delta(family, tmp_path):
    folder = make_family(tmp_path / "model", family)
    before = (folder / "model.safetensors").read_bytes()
    weights, changed = load_file(folder / "model.safetensors"), shutil.copytree(folder, tmp_path / "changed")
    with (
        Publisher(tmp_path / "bucket", base=folder) as publisher,
        engine(folder, max_num_batched_tokens=24, bucket=str(tmp_path / "bucket")) as server,
    ):
        assert server.runner.method.cache and server.runner.method.padding.contexts
        assert_exact(ask_at_once(server, PROMPTS), {"base": load_family(folder)})
        assert server.metric("vllm:prefix_cache_hits_total") > 4 * len(TEMPLATE)

        publisher.publish(weights)
        weights = {name: weight + 0.05 * torch.randn_like(weight) for name, weight in weights.items()}
        save_file(weights, changed / "model.safetensors", {"format": "pt"})
        publisher.publish(weights)
        wait_until(lambda: 1 in server.versions())
        assert_exact(ask_at_once(server, PROMPTS[2:4], n=1), {"base": load_family(changed)})
    assert (folder / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "falcon_h1"])
def test_versions_in_flight_are_exact_after_preemption_within_the_cache(family, tmp_path):
    folder, bucket = make_family(tmp_path / "model", family), str(tmp_path / "bucket")
    with engine(folder) as server:
        sizes = server.runner.footprint()
    # With recurrent state, half of it is for that.
    cache_bytes = 8 * sizes["state_bytes"] + 160 * sizes["slot_bytes"]
    models = {"base": load_family(folder)}
    with engine(folder, kv_cache_gib=cache_bytes / 2**30, max_num_seqs=4, bucket=bucket) as server:
        published, by_path = (save_adapter(folder, tmp_path / str(seed), lora(), seed) for seed in (1, 2))
        _core.publish_adapter(open_bucket(bucket), 1, published)
        server.load("by-path", by_path)
        models[wait_until(lambda: server.versions().get(1))] = load_family(folder, published)
        models["by-path"] = load_family(folder, by_path)
        assert_exact(ask_at_once(server, PROMPTS[2:3], models, max_tokens=60), models)
        assert server.metric("vllm:num_preemptions_total") > 0
        store = server.runner._cached.store
        tables = [*store._states.values(), *(table for pair in store._slots.values() for table in pair)]
        assert cache_bytes / 2 < sum(table.nbytes for table in tables) <= cache_bytes


@pytest.mark.parametrize(("family", "templates"), [("granitemoe", 1), ("bamba", 2)])
def test_a_group_computes_its_prompt_once_and_prompts_share_their_template(family, templates, tmp_path):
    prompts = [[*TEMPLATE, *[100 + n] * 12] for n in range(6)]
    with engine(make_family(tmp_path, family)) as server:
        passes = []
        embedding = server.runner._model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].shape))
        ask_at_once(server, prompts, n=8, max_tokens=3)
        prefilled = templates * len(TEMPLATE) + 6 * (12 + 7)
        assert server.metric("vllm:prefix_cache_hits_total") == 48 * 42 - prefilled
        # Without a recurrent state, a group's samples also share the prompt's last token, and theirs while they agree.
        most = prefilled + 48 * 2 - (6 * 7 if family == "granitemoe" else 0)
        least = most - (6 * 7 * 2 if family == "granitemoe" else 0)
        assert least <= sum(rows * length for rows, length in passes) < 1.5 * most
        assert len(passes) < 16


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_adapters_with_any_options_are_in_flight_together(tmp_path):
    folder = make_model(tmp_path / "model", "llama3")
    configs = {
        "dora": lora(use_dora=True, lora_dropout=0.5),
        "patterns": lora(use_rslora=True, rank_pattern={"q_proj": 7}, alpha_pattern={"down_proj": 3}),
        "biases": lora(bias="all"),
        "saved": lora(modules_to_save=["lm_head", "norm"]),
        "embedding": lora(target_modules=["embed_tokens", "lm_head"]),
        "tokens": lora(trainable_token_indices=[10, 11]),
        "pissa": lora(init_lora_weights="pissa"),
        "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
        "layers": lora(layer_replication=[(0, 2), (1, 2)]),
        "activated": lora(alora_invocation_tokens=[12, 13]),
    }
    models = {"base": load_family(folder)}
    with engine(folder, max_loras=len(configs)) as server:
        for name, config in configs.items():
            adapter = save_adapter(folder, tmp_path / name, config)
            assert server.load(name, adapter)[0] == 200, name
            models[name] = load_family(folder, adapter)
        assert_exact(ask_at_once(server, PROMPTS[1:4:2], models), models)


def test_an_adapter_on_fused_experts(tmp_path):
    folder = make_family(tmp_path / "model", "qwen3_moe")
    config = lora(target_modules=["q_proj"], target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])
    models = {"base": load_family(folder)}
    with engine(folder) as server:
        for seed, name in enumerate("ab"):
            assert server.load(name, save_adapter(folder, tmp_path / name, config, seed))[0] == 200
            models[name] = load_family(folder, tmp_path / name)
        assert_exact(ask_at_once(server, PROMPTS[2:4], models), models)


@pytest.mark.parametrize("family", ["gemma3_multimodal", "qwen3_5_multimodal"])
def test_an_adapter_that_was_trained_on_a_whole_multimodal_model(family, tmp_path):
    folder = make_family(tmp_path / "model", family)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    adapted = peft.get_peft_model(whole, lora(target_modules=["q_proj", "down_proj", "qkv"], init_lora_weights=False))
    adapted.eval().save_pretrained(tmp_path / "adapter")
    with engine(folder) as server:
        assert server.load("a", tmp_path / "adapter")[0] == 200
        assert_exact(ask_at_once(server, PROMPTS[2:4], ["a"]), {"a": adapted})


def test_bad_adapters_are_refused_and_dropped_ones_are_freed(tiny, tmp_path):
    good = save_adapter(tiny, tmp_path / "good", lora(rank_pattern={"q_proj": 8}))
    partial, cut = shutil.copytree(good, tmp_path / "partial"), shutil.copytree(good, tmp_path / "cut")
    save_file(dict([*load_file(good / "adapter_model.safetensors").items()][1:]), partial / "adapter_model.safetensors")
    (cut / "adapter_model.safetensors").write_bytes(b"short")
    cases = {
        partial: "missing adapter keys",
        cut: "PEFT cannot load",
        save_adapter(tiny, tmp_path / "wide", lora(rank_pattern={"q_proj": 9})): "greater than max_lora_rank",
        save_adapter(make_model(tmp_path / "other", "qwen3"), tmp_path / "foreign", lora()): "size mismatch",
    }
    with engine(tiny, max_lora_rank=8) as server:
        for path, message in cases.items():
            status, reply = server.load("x", path)
            assert (status, message in reply["error"]["message"]) == (500, True), reply
        files = {file.name: file.read_bytes() for file in good.iterdir()}
        with contextlib.ExitStack() as afterwards:
            gc.disable()
            afterwards.callback(gc.enable)
            adapter = server.runner.load_adapter(files)
            factor = weakref.ref(next(w for name, w in adapter.model.named_parameters() if "lora_A" in name))
            del adapter
            assert factor() is None


def test_a_4bit_base_equals_that_of_bitsandbytes_and_takes_no_full_weights(tmp_path):
    folder = make_family(tmp_path / "model", "olmo2", hidden_size=64, intermediate_size=128)
    adapter = save_adapter(folder, tmp_path / "adapter", lora())
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4).dequantize(torch.float32)
    with (
        Publisher(tmp_path / "bucket", base=folder) as publisher,
        engine(folder, load_in_4bit=True, bucket=str(tmp_path / "bucket")) as server,
    ):
        assert server.runner.method.padding == Padding(contexts=True, tokens=True)
        assert_exact(ask_at_once(server, PROMPTS), {"base": base})
        assert server.load("a", adapter)[0] == 200
        assert_exact(ask_at_once(server, PROMPTS, ["a"]), {"a": peft.PeftModel.from_pretrained(base, adapter)})
        publisher.publish(load_file(folder / "model.safetensors"))
        wait_until(lambda: server.get("/server_info")["follower"]["incompatible"])
        settings = server.get("/server_info?config_format=json")["vllm_config"]
        assert settings["model_config"]["quantization"] == "bitsandbytes"


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
# What the probe must notice in each, and the method that is left.
ODD_MODELS = {
    # It takes no positions, so padding would move them.
    "bart": ({"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "encoder_layers": 2}, "equal length"),
    # A position's distance from the start of the batch changes its attention.
    "llama4_text": ({"floor_scale": 32, "no_rope_layers": [1, 0], "head_dim": 8, "moe_layers": []}, "equal length"),
    # Its state is not a cache of transformers' kind.
    "rwkv": ({"attention_hidden_size": 32}, "no cache"),
    "mamba": ({"state_size": 4}, "a cache"),
}


@pytest.mark.parametrize("model_type", ODD_MODELS)
def test_the_probe_falls_back_to_what_is_exact(model_type, tmp_path):
    settings, method = ODD_MODELS[model_type]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.15)
    model.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    with engine(tmp_path, max_num_batched_tokens=24) as server:
        assert method in str(server.runner.method)
        assert_exact(ask_at_once(server, PROMPTS), {"base": load_family(tmp_path)})
        caches = server.get("/server_info?config_format=json")["vllm_config"]["cache_config"]["enable_prefix_caching"]
        assert caches == (server.metric("vllm:prefix_cache_hits_total") > 0) == (method != "no cache")


def test_longrope_is_cached_only_where_its_rotation_is_steady(tmp_path):
    folder = make_family(tmp_path, "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=40)
    with engine(folder) as server:
        assert server.get("/v1/models")["data"][0]["max_model_len"] == 40
    with engine(folder, max_model_len=100) as server:
        assert_exact(ask_at_once(server, [PROMPTS[1], PROMPTS[3]]), {"base": load_family(folder)})


def test_bf16_is_batched_too(tmp_path):
    folder = make_family(tmp_path, "gemma3", torch.bfloat16)
    with engine(folder, bf16=True) as server:
        assert server.runner.method.padding == Padding(contexts=True, tokens=True)
        choice = server.choice(PROMPTS[2], seed=0)
        expected = logprobs(load_family(folder), PROMPTS[2], choice["token_ids"])
        assert_same(choice["logprobs"]["token_logprobs"], expected, tolerance=0.02)


def test_a_step_that_fails_ends_its_requests_and_no_others(tiny):
    with engine(tiny) as server:
        with server.runner._model.register_forward_pre_hook(lambda *_: 1 / 0):
            status, reply = server.post("/v1/completions", {"prompt": PROMPTS[2]})
        assert (status, "ZeroDivisionError: division by zero" in reply["error"]["message"]) == (500, True)
        assert_exact(ask_at_once(server, PROMPTS[2:3]), {"base": load_family(tiny)})


def test_it_closes_while_its_threads_decode_tokenize_and_load(tiny, tmp_path):
    adapter = save_adapter(tiny, tmp_path, lora())
    with contextlib.ExitStack() as connections, engine(tiny, text=True) as server:
        server.load("a", adapter)
        for name in ("a", "base"):
            stream = server.begin("ab", model=name, n=8, max_tokens=500, stream=True, stop=["never ever"])
            connections.callback(stream.close)
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > 16)
        loading = server.send("POST", "/v1/load_lora_adapter", {"lora_name": "b", "lora_path": str(adapter)})
        connections.callback(loading.close)
        runner = weakref.ref(server.__dict__.pop("runner"))
    gc.collect()
    assert runner() is None


def test_passes_weigh_padding_against_their_number_and_keep_their_limits():
    def split(shapes, width=1000, area=10**6):
        spans = [Span([0] * tokens, [0] * (context + tokens)) for context, tokens in shapes]
        found = batches(spans, Padding(contexts=True, tokens=True), PassLimits(width, area, 48), recurrent=False)
        return sorted(map(sorted, found))

    assert split([(70, 1)] * 3 + [(60, 12), (60, 9)]) == [[0, 1, 2, 3, 4]]
    assert split([(70, 1)] * 3 + [(60, 30), (60, 25)]) == [[0, 1, 2], [3, 4]]
    assert split([(99, 1), (0, 5)], width=100) == [[0], [1]]
    assert split([(9, 1), (899, 1), (19, 1)], area=1000) == [[0, 2], [1]]
