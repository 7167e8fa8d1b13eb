import pytest
import torch
import transformers
from backends import BACKENDS
from clients import replica
from safetensors.torch import load_file
from tiny import ARCHITECTURES, assert_same, load, make_adapter, make_model, next_logprobs
from trainers import assert_gradients_agree, make_groups, make_trainer, reference_loss, trained_parameters

import noria


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return make_adapter(tiny, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def groups(tiny, adapter):
    return make_groups(load(tiny, adapter))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_loss_and_lora_gradients_equal_peft(tmp_path, architecture, backend):
    folder = make_model(tmp_path / "model", architecture, torch.bfloat16)
    adapter = make_adapter(folder, tmp_path / "adapter")
    model, settings = load(folder, adapter), {"temperature": 0.7, "epsilon": 0.15, "epsilon_high": 0.3}
    groups = make_groups(model, temperature=0.7)
    loss = reference_loss(model, groups, **settings)
    loss.backward()

    trainer = make_trainer(folder, adapter, backend, **settings)
    metrics = trainer.compute_gradients(groups)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=2e-6)
    assert min(metrics["clip_ratio/low_mean"], metrics["clip_ratio/high_mean"]) > 0.01
    assert_gradients_agree(trainer, model)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "lora",
    [
        {"r": 1, "target_modules": ["v_proj"]},
        {"r": 37, "use_rslora": True, "target_modules": ["q_proj", "layers.1.mlp.down_proj"]},
        {"r": 3, "target_modules": ["lm_head", "up_proj"]},
    ],
)
def test_any_rank_on_any_layers_round_trips_through_peft(tiny, tmp_path, lora):
    settings = {"lora_r": lora["r"], "lora_target_modules": lora["target_modules"], "learning_rate": 0.01}
    trainer = make_trainer(tiny, use_rslora=lora.get("use_rslora", False), **settings)
    groups = make_groups(load(tiny))
    assert trainer.compute_gradients(groups)["loss"] == pytest.approx(
        reference_loss(load(tiny), groups).item(), abs=2e-6
    )
    trainer.update()
    trainer.save(tmp_path / "ours")

    model = load(tiny, tmp_path / "ours")
    reference_loss(model, groups).backward()
    model.save_pretrained(tmp_path / "theirs")
    for candidate in (trainer, make_trainer(tiny, tmp_path / "theirs")):
        candidate.compute_gradients(groups)
        assert_gradients_agree(candidate, model)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [({"token_budget": 1}, 18), ({"token_budget": 100}, 4), ({}, 1), ({"gradient_checkpointing": True}, 1)],
)
def test_the_gradient_does_not_depend_on_the_layout(tiny, adapter, groups, settings, rows):
    model = load(tiny, adapter)
    reference_loss(model, groups).backward()
    trainer = make_trainer(tiny, adapter, **settings)
    assert trainer.compute_gradients(groups)["batch/microbatches_per_step"] == rows
    assert_gradients_agree(trainer, model)


def test_little_memory_shortens_rows_and_checkpoints_those_that_still_do_not_fit(tiny, adapter, groups):
    model = load(tiny, adapter)
    reference_loss(model, groups).backward()
    trainer = make_trainer(tiny, adapter, activation_memory_gib=200e3 / 2**30)
    metrics = trainer.compute_gradients(groups)
    assert metrics["batch/row_tokens_max"] < 100 and metrics["batch/checkpointed_frac"] > 0
    assert_gradients_agree(trainer, model)
    assert make_trainer(tiny, adapter).compute_gradients(groups)["batch/checkpointed_frac"] == 0


def test_entropy_and_ratio_are_means_over_tokens_with_signal(tiny, adapter, groups):
    model = load(tiny, adapter)
    signal = [(p, tokens, old) for p, samples in groups for tokens, old, advantage in samples if advantage]
    table = torch.cat([next_logprobs(model, prompt, tokens) for prompt, tokens, _ in signal])
    sampled = table[range(len(table)), [token for _, tokens, _ in signal for token in tokens]]
    ratio = (sampled - torch.tensor([value for *_, old in signal for value in old])).exp()
    metrics = make_trainer(tiny, adapter).compute_gradients(groups)
    assert metrics["entropy"] == pytest.approx(-(table * table.exp()).sum(-1).mean().item(), rel=1e-5)
    assert metrics["ratio"] == pytest.approx(ratio.mean().item(), rel=1e-5)
    assert metrics["kl"] == pytest.approx((ratio - 1 - ratio.log()).mean().item(), rel=1e-4)


def test_zero_advantages_cost_nothing_and_leave_finite_weights(tiny, adapter, groups):
    trainer = make_trainer(tiny, adapter)
    for batch in ([(prompt, samples[-1:]) for prompt, samples in groups], [([1, 2], [])]):
        metrics = trainer.compute_gradients(batch) | trainer.update()
        assert metrics["batch/forwarded_tokens_per_step"] == metrics["loss"] == metrics["grad_norm"] == 0
        assert "ratio" not in metrics


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_updates_equal_torch_adamw_with_clipping_and_warm_up(tiny, adapter, groups, tmp_path, schedule):
    model = load(tiny, adapter)
    weights = trained_parameters(model)
    optimizer = torch.optim.AdamW(weights.values(), lr=2e-3, betas=(0.8, 0.95), eps=1e-5, weight_decay=0.5)
    rates = transformers.get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, 2, 6)
    adam = {"learning_rate": 2e-3, "adam_beta1": 0.8, "adam_beta2": 0.95, "adam_epsilon": 1e-5, "weight_decay": 0.5}
    trainer = make_trainer(
        tiny, adapter, lr_scheduler_type=schedule, warmup_steps=2, max_steps=6, max_grad_norm=0.05, **adam
    )
    for _ in range(5):
        optimizer.zero_grad()
        reference_loss(model, groups).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.05).item()
        trainer.compute_gradients(groups)
        assert norm > 0.05
        metrics = trainer.update()
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert metrics["learning_rate"] == pytest.approx(rates.get_last_lr()[0])
        optimizer.step()
        rates.step()

    trainer.save_checkpoint(tmp_path / "checkpoint")
    saved, moments = (
        trained_parameters(load(tiny, tmp_path / "checkpoint")),
        load_file(tmp_path / "checkpoint/optimizer.safetensors"),
    )
    for name, weight in weights.items():
        assert_same(saved[name].detach(), weight)
        for moment in ("exp_avg", "exp_avg_sq"):
            assert_same(moments[f"{name}.{moment}"], optimizer.state[weight][moment], 1e-4)


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.5])
def test_with_equal_weights_every_ratio_is_one(tiny, adapter, temperature):
    prompt = list(range(30))
    with replica(tiny) as server:
        server.load("a", adapter)
        choices = server.finish(server.begin(prompt, model="a", n=8, max_tokens=40, temperature=temperature, seed=1))[
            "choices"
        ]
    samples = [(c["token_ids"], c["logprobs"]["token_logprobs"], (-1.0) ** i) for i, c in enumerate(choices)]
    # Each sample with both signs, so that any one token further than epsilon from 1 would be clipped.
    samples += [(tokens, old, -advantage) for tokens, old, advantage in samples]
    metrics = make_trainer(tiny, adapter, temperature=temperature, epsilon=1e-4).compute_gradients([(prompt, samples)])
    assert metrics["clip_ratio/region_mean"] == 0
    assert metrics["ratio"] == pytest.approx(1, abs=1e-5)


def test_a_gradient_that_is_not_finite_changes_nothing(tiny, adapter, tmp_path):
    trainer = make_trainer(tiny, adapter)
    trainer.compute_gradients([([1], [([2], [-9999.0], -1.0)])])
    with pytest.raises(noria.Error, match="not finite"):
        trainer.update()
    trainer.save(tmp_path)
    after = load_file(tmp_path / "adapter_model.safetensors")
    torch.testing.assert_close(after, load_file(adapter / "adapter_model.safetensors"), rtol=0, atol=0)


def test_bad_targets_and_tokens_are_named(tiny):
    with pytest.raises(noria.BadInput, match="c_attn"):
        make_trainer(tiny, lora_target_modules=["q_proj", "c_attn"])
    with pytest.raises(noria.BadInput, match="token id 5000"):
        make_trainer(tiny).compute_gradients([([1], [([5000], [0.0], 1.0)])])
