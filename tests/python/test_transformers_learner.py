"""The transformers learner, against the native one and against autograd through transformers and PEFT."""

import json
import re

import peft
import pytest
import torch
import transformers
from families import FAMILIES, load_family, make_family
from learners import assert_all_same, make_learner, save_adapter, tensors_of, train
from noria.models.checkpoint_layout import open_checkpoint
from noria.models.loading import load_causal_lm
from noria.models.merge import merge_adapter
from noria.replica.adapters import load_adapter
from noria.vllm.adapter_names import name_as_in_checkpoint
from safetensors.torch import load_file, save_file
from tiny import VOCABULARY, assert_same, load, logprobs, make_adapter, make_model, make_tokenizer
from trainers import BATCH, LOSSES, error_of, make_groups, make_trainer, reference_loss, trained_parameters
from weights import assert_same_bits

from noria import _core

# With so large an epsilon, Adam does not blow a gradient's rounding up to a whole step.
SMOOTH = {"learning_rate": 3e-3, "adam_epsilon": 1e-3}
WITHOUT_SHARING = {"bloom", "qwen3_5", "qwen3_5_multimodal", "lfm2", "bamba", "falcon_h1"}


@pytest.fixture(scope="module")
def groups(tiny):
    return make_groups(load(tiny), temperature=0.8)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("noria.learners.transformers.head.chunk_positions", lambda _: 50)


def unshared_tokens(groups):
    return sum(len(prompt) + len(tokens) - 1 for prompt, samples in groups for tokens, _, signal in samples if signal)


def assert_gradients_are_autograds(learner, model, groups):
    record = learner.compute_gradients(_core.Batch(groups))
    loss = reference_loss(model, groups)
    loss.backward()
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=2e-6)
    expected = {
        re.sub(r"\.modules_to_save|(?<=magnitude_vector)\.weight", "", name): weight.grad
        for name, weight in trained_parameters(model).items()
        if weight.grad is not None
    }
    assert_all_same(learner.gradients(), expected, 1e-4)
    return record


def assert_learners_agree(tiny, groups, **settings):
    """In the second step, where the adapter is not zero and the model is not its reference."""
    native, ours = make_trainer(tiny, **settings), make_learner(tiny, **settings)
    native.compute_gradients(groups)
    assert train(ours, groups)["grad_norm"] == pytest.approx(native.update()["grad_norm"], rel=1e-5)
    expected, found = native.compute_gradients(groups), ours.compute_gradients(_core.Batch(groups))
    assert found.keys() == expected.keys() - {"perf/fwd_bwd_s"}
    for key in (key for key in found if not key.startswith("perf/")):
        assert found[key] == pytest.approx(expected[key], rel=1e-4, abs=2e-6), key
    assert_all_same(ours.gradients(), native.gradients())


@pytest.mark.parametrize("use_peft", [True, False])
@pytest.mark.parametrize("loss", LOSSES)
def test_both_learners_give_the_same_gradient_and_metrics(tiny, groups, loss, use_peft):
    common = {"temperature": 0.8, "max_completion_length": 50, "token_budget": 200, "use_peft": use_peft}
    assert_learners_agree(tiny, groups, **common, **SMOOTH, **LOSSES[loss])


@pytest.mark.parametrize("use_peft", [True, False])
def test_they_do_for_episodes_and_masked_samples(tiny, use_peft):
    def episode(tokens, advantage, *insertions):
        return tokens, [-5.5] * len(tokens), advantage, list(insertions)

    samples = [
        episode([4, 5, 6, 7, 8], 1.0, (2, [20, 21, 22]), (4, [23])),
        episode([4, 5, 6, 9], -0.5, (2, [20, 21, 22])),
        episode([4, 5, 6], 0.7, (2, [30] * 150)),
        episode([], 0.0),
    ]
    assert_learners_agree(tiny, [([1, 2, 3], samples)], use_peft=use_peft, loss_type="grpo", beta=0.1, **SMOOTH)


@pytest.mark.parametrize("use_peft", [True, False])
def test_their_optimizers_agree_and_name_their_state_alike(tiny, groups, tmp_path, use_peft):
    settings = SMOOTH | {"use_peft": use_peft, "weight_decay": 0.5, "max_grad_norm": 0.05, "warmup_steps": 1}
    native, ours = make_trainer(tiny, **settings), make_learner(tiny, **settings)
    for _ in range(3):
        native.compute_gradients(groups)
        expected = native.update()
        assert expected["grad_norm"] > 0.05
        assert train(ours, groups)["learning_rate"] == expected["learning_rate"]
    native.save_checkpoint(tmp_path / "saved")
    saved = {name: x for file in (tmp_path / "saved").glob("*.safetensors") for name, x in load_file(file).items()}
    state = tensors_of(ours.state())
    assert state.keys() == saved.keys()
    for name, values in saved.items():
        assert_same(state[name], values, 1e-4)


@pytest.mark.filterwarnings("error:Found .* adapter keys")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_the_gradient_of_its_own_forward_pass(tmp_path, family):
    folder = make_family(tmp_path / "model", family)
    with torch.no_grad():
        groups = make_groups(load_family(folder))[1:]
    record = assert_gradients_are_autograds(make_learner(folder, use_peft=False), load_family(folder), groups)
    assert (record["batch/forwarded_tokens_per_step"] == unshared_tokens(groups)) == (family in WITHOUT_SHARING)

    learner = make_learner(folder, gradient_checkpointing=True, learning_rate=0.01)
    train(learner, groups)
    assert not [name for name in learner.gradients() if re.search(r"\.experts\.|vision|visual|lm_head", name)]
    model = load_family(folder, save_adapter(learner, tmp_path / "adapter"))
    assert assert_gradients_are_autograds(learner, model, groups)["perf/recompute_s"] > 0


def test_the_logits_never_exist_whole(tiny, groups):
    learner, rows = make_learner(tiny, beta=0.1, importance_sampling_level="sequence"), []

    def note(_, __, output):
        if isinstance(output, torch.Tensor) and output.shape[-1:] == (VOCABULARY,):
            rows.append(output.numel() // VOCABULARY)

    with torch.nn.modules.module.register_module_forward_hook(note):
        assert train(learner, groups)["batch/microbatches_per_step"] == 1
    assert max(rows) <= 50 < sum(rows) / 3


def test_samples_past_a_rope_limit_do_not_change_the_others(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
    folder = make_family(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=70)
    learner, groups = make_learner(folder, use_peft=False), make_groups(load_family(folder))
    assert assert_gradients_are_autograds(learner, load_family(folder), groups)["batch/samples_per_row"] == 1
    assert assert_gradients_are_autograds(learner, load_family(folder), groups[:1])["batch/samples_per_row"] > 1


def test_odd_sizes_and_a_short_table_of_positions_work(tmp_path):
    for family, changes in (("mixtral", {"intermediate_size": 37}), ("gpt2", {"max_position_embeddings": 16})):
        learner = make_learner(make_family(tmp_path / family, family, **changes), use_peft=False)
        assert train(learner, BATCH)["batch/forwarded_tokens_per_step"] == 4


def test_a_model_that_looks_ahead_is_refused_though_its_config_hides_it(tmp_path):
    config = transformers.XLNetConfig(vocab_size=VOCABULARY, d_model=16, n_layer=1, n_head=2, d_inner=16)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(_core.BadInput, match="see later ones"):
        make_learner(tmp_path, use_peft=False)


def test_memory_decides_the_budget_and_checkpointing_but_not_the_gradient(tiny, groups):
    roomy, tight = (make_learner(tiny, use_peft=False, activation_memory_gib=gib) for gib in (1, 8e-4))
    first, second = (learner.compute_gradients(_core.Batch(groups)) for learner in (roomy, tight))
    assert (first["batch/microbatches_per_step"], first["batch/checkpointed_frac"]) == (1, 0)
    assert second["batch/microbatches_per_step"] > 1
    assert second["batch/checkpointed_frac"] > 0
    assert_all_same(tight.gradients(), roomy.gradients())


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "lora_dropout": 0.5},
        {"modules_to_save": ["lm_head", "norm"], "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 1}},
        {"target_modules": ["embed_tokens", "q_proj"]},
    ],
)
def test_an_adapter_trains_on_with_its_options_and_is_the_reference(tmp_path, options):
    folder = make_model(tmp_path / "model", "qwen2")
    start = make_adapter(folder, tmp_path / "start", **options)
    groups = make_groups(load_family(folder, start))
    assert_gradients_are_autograds(make_learner(folder, start), load_family(folder, start), groups)

    learner = make_learner(folder, start, beta=0.1, use_bias_correction_kl=False, learning_rate=0.01)
    assert train(learner, groups)["reference_kl"] == pytest.approx(0, abs=1e-9)
    result = save_adapter(learner, tmp_path / "result")
    assert open_checkpoint(result).keys() == open_checkpoint(start).keys()
    before, after = load_family(folder, start), load_family(folder, result)
    pairs = [(prompt, tokens) for prompt, samples in groups for tokens, *_ in samples]
    gap = torch.cat([logprobs(before, *pair) - logprobs(after, *pair) for pair in pairs])
    assert train(learner, groups)["reference_kl"] == pytest.approx((gap.expm1() - gap).mean().item(), rel=1e-3)


def test_an_adapter_of_a_whole_multimodal_model_trains_on_in_its_text_half(tmp_path):
    folder = make_family(tmp_path / "model", "qwen3_5_multimodal")
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    adapted = peft.get_peft_model(whole, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "start")
    result = save_adapter(make_learner(folder, tmp_path / "start"), tmp_path / "result")
    expected = logprobs(adapted, [1, 2], [3, 4])
    assert_same(logprobs(load_family(folder, result), [1, 2], [3, 4]), expected)
    served = load_adapter(load_causal_lm(folder), {x.name: x.read_bytes() for x in (tmp_path / "start").iterdir()})
    assert_same(logprobs(served.model, [1, 2], [3, 4]), expected)

    name_as_in_checkpoint(result / "adapter_model.safetensors", folder)
    layers = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in open_checkpoint(result)}
    assert {f"{layer}.weight" for layer in layers} < open_checkpoint(folder).keys()


@pytest.mark.filterwarnings("error:Found .* adapter keys")
@pytest.mark.parametrize(("family", "layers"), [("qwen3_moe", 2), ("gpt_oss", 2), ("deepseek_v3", 1)])
def test_fused_experts_get_an_adapter_when_they_are_named(tmp_path, family, layers):
    folder = make_family(tmp_path / "model", family)
    targets = ["all-linear", "experts.gate_up_proj", "experts.down_proj"]
    learner = make_learner(folder, lora_target_modules=targets, learning_rate=0.01)
    groups = make_groups(load_family(folder))[:1]
    train(learner, groups)
    assert sum(".experts." in name for name in learner.gradients()) == 4 * layers
    assert_gradients_are_autograds(learner, load_family(folder, save_adapter(learner, tmp_path / "adapter")), groups)


def test_a_4bit_base_gives_the_gradient_of_qlora(tiny, groups, tmp_path):
    learner = make_learner(tiny, load_in_4bit=True, learning_rate=0.01)
    train(learner, groups)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny, quantization_config=nf4, device_map="cpu")
    model = peft.PeftModel.from_pretrained(base, save_adapter(learner, tmp_path / "adapter"), is_trainable=True)
    assert_gradients_are_autograds(learner, model.train(), groups)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"load_in_4bit": True}),
        ("qwen3_5_multimodal", {"load_in_4bit": True}),
        ("qwen3_moe", {"lora_target_modules": ["q_proj", "gate_up_proj"]}),
        ("gemma3_multimodal", {"lora_target_modules": ["all-linear", "lm_head"]}),
    ],
)
def test_a_merged_adapter_answers_as_it_did_in_training(tmp_path, family, changes):
    folder = make_family(tmp_path / "model", family)
    learner = make_learner(folder, learning_rate=0.01, **changes)
    train(learner, BATCH, 2)
    merge_adapter(folder, save_adapter(learner, tmp_path / "merged"), "float32")
    sampled = logprobs(load_family(tmp_path / "merged"), [1, 2, 3], [4, 5, 6, 7]).tolist()
    assert train(learner, [([1, 2, 3], [([4, 5, 6, 7], sampled, 1.0)])])["kl"] < 1e-9


def test_a_checkpoint_in_4bit_trains_and_merges_as_one_quantized_at_loading(tiny, groups, tmp_path):
    load_causal_lm(tiny, load_in_4bit=True).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    merged = []
    for name, folder, changes in (("stored", tmp_path / "model", {}), ("loaded", tiny, {"load_in_4bit": True})):
        learner = make_learner(folder, **SMOOTH, **changes)
        train(learner, groups)
        merge_adapter(folder, save_adapter(learner, tmp_path / name), "float32")
        merged.append(load(tmp_path / name).state_dict())
    assert_all_same(*merged)


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3_multimodal", "qwen3_5_multimodal"])
def test_the_forward_pass_has_exactly_the_published_weights(tmp_path, family):
    folder = make_family(tmp_path, family, torch.bfloat16)
    learner, base = make_learner(folder, use_peft=False, learning_rate=1e-3), open_checkpoint(folder)
    host, groups = learner.weights(), make_groups(load_family(folder))[:1]
    assert_same_bits(tensors_of(host), base)
    train(learner, groups, 2)
    published = tensors_of(host)
    towers = {name for name in base if re.search("vision|visual|projector", name)}
    assert_same_bits({name: published[name] for name in towers}, {name: base[name] for name in towers})
    assert all(not published[name].equal(base[name]) for name in base.keys() - towers if "attn.q_proj" in name)

    save_file(published, folder / "next.safetensors", {"format": "pt"})
    (folder / "next.safetensors").replace(folder / "model.safetensors")
    assert_gradients_are_autograds(learner, load_family(folder), groups)


@pytest.mark.parametrize("use_peft", [True, False])
def test_bf16_is_as_near_to_fp32_as_in_transformers(tiny, tmp_path, use_peft):
    adapter = make_adapter(tiny, tmp_path) if use_peft else None
    groups, unclipped = make_groups(load(tiny, adapter)), {"epsilon": 1.0, "epsilon_high": 100.0}

    def gradients(model):
        reference_loss(model, groups, **unclipped).backward()
        return {name: weight.grad.float() for name, weight in trained_parameters(model).items()}

    exact, theirs = gradients(load(tiny, adapter)), gradients(load(tiny, adapter).bfloat16())
    learner = make_learner(tiny, adapter, bf16=True, use_peft=use_peft, **unclipped)
    assert learner.compute_gradients(_core.Batch(groups))["batch/forwarded_tokens_per_step"] < unshared_tokens(groups)
    assert 0.1 * error_of(theirs, exact) < error_of(learner.gradients(), exact) < 1.5 * error_of(theirs, exact)


@pytest.mark.parametrize("use_peft", [True, False])
def test_a_restored_learner_goes_on_bit_for_bit(groups, tmp_path, use_peft):
    folder = make_model(tmp_path, "llama", torch.bfloat16)
    first, second = (make_learner(folder, use_peft=use_peft, beta=0.1, learning_rate=1e-3) for _ in range(2))
    train(first, groups, 2)
    with pytest.raises(_core.Corrupt, match="lacks"):
        second.restore(2, [("other", *first.state()[0][1:]), *first.state()[1:]])
    second.restore(2, first.state())
    assert_same_bits(tensors_of(second.weights()), tensors_of(first.weights()))
    assert train(second, groups)["reference_kl"] == train(first, groups)["reference_kl"]
    assert (second.steps(), second.adapter_files()) == (3, first.adapter_files())
    assert_same_bits(tensors_of(second.state()), tensors_of(first.state()))


def test_a_gradient_that_is_not_finite_changes_nothing(tiny):
    learner = make_learner(tiny, use_peft=False)
    before = tensors_of(learner.state())
    with pytest.raises(_core.NotFinite):
        train(learner, [([1], [([2], [-9999.0], -1.0)])])
    assert learner.steps() == 0
    assert_same_bits(tensors_of(learner.state()), before)
    assert train(learner, BATCH)["grad_norm"] > 0


def test_a_batch_without_signal_has_no_passes(tiny):
    record = train(make_learner(tiny), [([1], [([2], [-1.0], 0.0)])])
    assert (record["loss"], record["grad_norm"], record["batch/microbatches_per_step"]) == (0, 0, 0)


def test_bad_input_is_named(tiny, tmp_path):
    with pytest.raises(_core.BadInput, match=f"token id {VOCABULARY} is outside"):
        train(make_learner(tiny), [([1], [([VOCABULARY], [-1.0], 1.0)])])
    with pytest.raises(_core.BadInput, match=r'"c_attn", which names no linear layer.*q_proj'):
        make_learner(tiny, lora_target_modules=["c_attn"])

    adapter = make_adapter(make_model(tmp_path / "deeper", "llama", num_hidden_layers=3), tmp_path / "adapter")
    with pytest.raises(_core.BadInput, match=r"does not fit its base model.*layers\.2"):
        make_learner(tiny, adapter)
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    with pytest.raises(_core.BadInput, match="changes the base model"):
        make_learner(tiny, adapter)
