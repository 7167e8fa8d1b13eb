"""Each loss against TRL's GRPOTrainer, whose autograd gives the gradient."""

import datasets
import pytest
import torch
import trl
from backends import BACKENDS
from noria.config.file import make_config
from runs import ROWS, lower_half, read_metrics, settings
from tiny import load, logprobs, make_adapter, make_tokenizer
from torch.nn.utils.rnn import pad_sequence
from trainers import LOSSES, assert_gradients_agree, make_groups, make_trainer

import noria

COMMON = {"temperature": 0.8, "max_completion_length": 50}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return make_adapter(tiny, tmp_path_factory.mktemp("adapter"), lora_alpha=1)


def trl_loss(model, base, groups, folder, **loss):
    samples = [(prompt, *sample) for prompt, group in groups for sample in group]
    prompts, completions, old, advantages = zip(*samples, strict=True)
    reference = [logprobs(base, *pair, loss["temperature"]).tolist() for pair in zip(prompts, completions, strict=True)]

    def padded(rows, side="right"):
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)

    inputs = {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(row) for row in prompts], "left"),
        "completion_ids": padded(completions),
        "completion_mask": padded([[1] * len(row) for row in completions]),
        "advantages": torch.tensor(advantages),
        "old_per_token_logps": padded(old),
        "ref_per_token_logps": padded(reference),
        "num_items_in_batch": torch.tensor(float(sum(map(len, completions)))),
    }
    config = trl.GRPOConfig(folder, use_cpu=True, bf16=False, report_to="none", **loss)
    rows, tokenizer = datasets.Dataset.from_list(ROWS), make_tokenizer()
    trainer = trl.GRPOTrainer(model, lower_half, config, train_dataset=rows, processing_class=tokenizer)
    trainer.model.eval()
    return trainer._compute_loss(trainer.model, inputs), trainer._metrics["eval"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradient_equal_trl(tiny, adapter, tmp_path, name, backend):
    model, loss = load(tiny, adapter), COMMON | LOSSES[name]
    groups = make_groups(model, temperature=loss["temperature"])
    expected, theirs = trl_loss(model, load(tiny), groups, tmp_path, **loss)
    expected.backward()

    trainer = make_trainer(tiny, adapter, backend, token_budget=100, **loss)
    ours = trainer.compute_gradients(groups)
    assert ours["loss"] == pytest.approx(expected.item(), rel=2e-5, abs=2e-6)
    assert ours["clip_ratio/region_mean"] > 0
    assert ours.get("reference_kl") == (pytest.approx(theirs["kl"][0], rel=1e-4) if "beta" in loss else None)
    assert_gradients_agree(trainer, model)


@pytest.mark.parametrize("name", ["dapo", "grpo"])
def test_a_masked_sample_counts_as_in_trl(tiny, adapter, tmp_path, name):
    model, loss = load(tiny, adapter), COMMON | LOSSES[name] | {"beta": 0.3}
    groups = make_groups(model, temperature=loss["temperature"])
    groups[0][1][4] = ([], [], 0.0)
    trl_loss(model, load(tiny), groups, tmp_path, **loss)[0].backward()
    trainer = make_trainer(tiny, adapter, **loss)
    trainer.compute_gradients(groups)
    assert_gradients_agree(trainer, model)


def test_a_full_run_keeps_the_starting_weights_as_its_reference(tiny, tmp_path):
    loss = COMMON | {"beta": 0.5}
    trainer = make_trainer(tiny, use_peft=False, learning_rate=0.01, **loss)
    groups = make_groups(load(tiny))
    assert trainer.compute_gradients(groups)["reference_kl"] == pytest.approx(0, abs=1e-9)
    trainer.update()
    trainer.save(tmp_path / "moved")

    model = load(tmp_path / "moved")
    trl_loss(model, load(tiny), groups, tmp_path, **loss)[0].backward()
    assert trainer.compute_gradients(groups)["reference_kl"] > 0.01
    assert_gradients_agree(trainer, model)


def test_a_sequences_ratio_spans_the_heads_chunks(tiny, adapter, tmp_path):
    model, loss = load(tiny, adapter), COMMON | LOSSES["gspo"]
    groups = [group for seed in range(3) for group in make_groups(model, seed, loss["temperature"])]
    trl_loss(model, load(tiny), groups, tmp_path, **loss)[0].backward()
    trainer = make_trainer(tiny, adapter, **loss)
    assert trainer.compute_gradients(groups)["batch/row_tokens_max"] > 2 * 384
    assert_gradients_agree(trainer, model)


def test_unscaled_advantages_follow_the_rewards_size(tiny, tmp_path):
    def first_norm(scale, **changes):
        def reward(**columns):
            return [scale * value for value in lower_half(**columns)]

        config = settings(tiny, tmp_path / f"{scale}-{len(changes)}", max_steps=1, **changes)
        return read_metrics(noria.train(config, dataset=ROWS, reward_funcs=reward).parent)[0]["grad_norm"]

    unscaled = first_norm(1, scale_rewards="none")
    assert first_norm(10, scale_rewards=False) == pytest.approx(10 * unscaled, rel=1e-3)
    assert first_norm(10) < 8 * unscaled


def test_cispo_needs_a_cap_that_leaves_a_ratio_of_one_alone():
    with pytest.raises(noria.BadInput, match="epsilon_high"):
        make_config(settings("model", "out", loss_type="cispo"))
