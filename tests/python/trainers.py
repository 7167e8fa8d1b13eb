"""The native trainer on its own, and the formula that it must agree with."""

import random

import torch
from backends import choose_backend
from noria.config.file import make_config
from noria.config.options import trainer_options
from tiny import VOCABULARY, assert_same, load, logprobs

from noria import _core, engine

BATCH = [([1, 2, 3], [([4, 5], [-5.0, -5.0], 1.0), ([6], [-5.0], -1.0)])]
LOSSES = {
    "dapo": {"epsilon_high": 0.28},
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.2},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05},
    "sequence ratios over tokens": {"importance_sampling_level": "sequence", "epsilon": 0.05},
    "kl": {"beta": 0.3},
    "gspo with plain kl": {"importance_sampling_level": "sequence", "beta": 0.3, "use_bias_correction_kl": False},
}


def make_trainer(folder, adapter=None, backend="vector", process_group="", **settings):
    usual = {"model": str(folder), "output_dir": "unused", "max_steps": 10, "device": "cpu"}
    options = trainer_options(make_config(usual | settings))
    choose_backend(options.model, backend, settings.get("bf16", False))
    return _core.Trainer(engine.NativeLearner(folder, options, adapter, process_group=process_group), folder)


def make_groups(model, seed=0, temperature=1.0, noise=0.3):
    """Groups with a common template, repeated samples, a zero advantage, and ratios on both sides of the clip."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(VOCABULARY) for _ in range(count)]

    template, groups = tokens(9), []
    for length in (1, 40, 13):
        prompt, start = template + tokens(length), tokens(3)
        completions = [tokens(1), start, start, start + tokens(5), tokens(45), tokens(20), tokens(7)]
        advantages = [rng.uniform(-2, 2) for _ in completions[1:]] + [0.0]
        samples = []
        for completion, advantage in zip(completions, advantages, strict=True):
            exact = logprobs(model, prompt, completion, temperature).tolist()
            samples.append((completion, [value + rng.gauss(0, noise) for value in exact], advantage))
        groups.append((prompt, samples))
    return groups


def reference_loss(model, groups, temperature=1.0, epsilon=0.2, epsilon_high=0.2):
    """Each sample alone through transformers, then one mean over all tokens."""
    losses = []
    for prompt, samples in groups:
        for completion, old, advantage in samples:
            ratio = (logprobs(model, prompt, completion, temperature) - torch.tensor(old)).exp()
            losses.append(-torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon_high) * advantage))
    return torch.cat(losses).mean()


def trained_parameters(model):
    return {name.replace(".default", ""): weight for name, weight in model.named_parameters() if weight.requires_grad}


def assert_gradients_agree(trainer, model):
    gradients, expected = trainer.gradients(), trained_parameters(model)
    assert gradients.keys() == expected.keys()
    for name, weight in expected.items():
        assert_same(gradients[name], weight.grad)


def error_of(gradients, exact):
    return torch.cat([(torch.as_tensor(gradients[name]) - exact[name]).flatten() for name in exact]).norm()


def assert_bf16_gradients_are_near(folder, adapter, backend, **settings):
    """As near to those of fp32 as transformers' own in bf16 are."""
    groups = make_groups(load(folder, adapter))
    # Unclipped, because a rounding error that moves a token across the clip changes its whole gradient.
    loss = {"epsilon": 1.0, "epsilon_high": 100.0}

    def gradients(model):
        reference_loss(model, groups, **loss).backward()
        return {name: weight.grad.float() for name, weight in trained_parameters(model).items()}

    exact, theirs = gradients(load(folder, adapter)), gradients(load(folder, adapter).bfloat16())
    trainer = make_trainer(folder, adapter, backend, bf16=True, use_peft=bool(adapter), **loss, **settings)
    trainer.compute_gradients(groups)
    assert 0.1 * error_of(theirs, exact) < error_of(trainer.gradients(), exact) < 1.5 * error_of(theirs, exact)


def publish_next(trainer):
    trainer.compute_gradients(BATCH)
    trainer.update()
    trainer.publish(trainer.steps)
    trainer.flush()
    return trainer.steps
