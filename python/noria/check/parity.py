"""The replica's logprobs and the trainer's gradients, beside those of transformers and PEFT."""

import random
from pathlib import Path

from noria import _core
from noria.check.device import Device
from noria.check.figure import Figure, Figures, worst, worst_of_each
from noria.check.random_model import RandomModel
from noria.check.reference import Reference
from noria.check.roles import ADAPTER, BASE, Completion, Group, make_trainer, serving


def check_replica(model: RandomModel, device: Device, _scratch: Path) -> Figures:
    """Groups of samples, with and without an adapter, on prompts that end inside and at the edge of a cache block."""
    rng = random.Random(0)
    prompts = [model.tokens(rng, length) for length in (3, 48, 150)]
    with serving(model.folder, device) as replica:
        replica.load_adapter(model.adapter)
        base, adapted = (replica.sample(prompts, 40, n=3, model=name) for name in (BASE, ADAPTER))
    cases = [(base, None), (adapted, model.adapter)]
    return worst_of_each([Reference(model.folder, adapter, device).judge_samples(found) for found, adapter in cases])


def check_lora_gradients(model: RandomModel, device: Device, _scratch: Path) -> Figures:
    return _check_trainer(model, model.adapter, device)


def check_full_gradients(model: RandomModel, device: Device, _scratch: Path) -> Figures:
    return _check_trainer(model, None, device)


def _check_trainer(model: RandomModel, adapter: Path | None, device: Device) -> Figures:
    reference = Reference(model.folder, adapter, device)
    groups = _groups(model, reference)
    # Two micro-batches, so that the gradient accumulates.
    trainer = make_trainer(model.folder, adapter, device, token_budget=400)
    kl = trainer.compute_gradients(_core.Batch(groups))["kl"]
    completions = [Completion(prompt, tokens, old) for prompt, samples in groups for tokens, old, _ in samples]
    whole, *tensors = reference.judge_gradients(groups, trainer.gradients())
    return {
        # The samples carry the reference's logprobs, and for small errors the KL is half of their mean square.
        "logprob_error": Figure(abs(2 * kl) ** 0.5, reference.logprob_limit(completions)),
        "gradient_error": whole,
        "worst_tensor_error": worst(tensors),
    }


def _groups(model: RandomModel, reference: Reference) -> list[Group]:
    """A prefix tree with branches after the template, after each prompt and inside the completions."""
    rng = random.Random(0)
    template, groups = model.tokens(rng, 9), []
    for length in (1, 140, 37):
        prompt, start = template + model.tokens(rng, length), model.tokens(rng, 5)
        completions = [start, start + model.tokens(rng, 30), model.tokens(rng, 1), model.tokens(rng, 90)]
        samples = [(tokens, reference.logprobs(prompt, tokens), rng.uniform(-2, 2)) for tokens in completions]
        groups.append((prompt, samples))
    return groups
