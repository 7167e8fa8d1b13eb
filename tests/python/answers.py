"""Asking a replica for many samples at once, and holding each against a plain forward pass."""

import peft
import torch
from families import load_family
from tiny import assert_same, logprobs
from waiting import wait_until

TEMPLATE = list(range(10, 40))
PROMPTS = [[7], TEMPLATE[:5], *([*TEMPLATE, *range(50 + n, 50 + 2 * n)] for n in (9, 12, 21))]


def save_adapter(base, folder, config, seed=1):
    """Every tensor that it trains is moved from its start."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(load_family(base), config)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained(folder)
    return folder


def lora(**options):
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "down_proj"]} | options)


def ask_at_once(server, prompts, names=("base",), **fields):
    """Each choice, with its model's name."""
    server.post("/pause?clear_cache=false")
    fields = {"n": 2, "max_tokens": 4, "seed": 0} | fields
    requests = [(name, server.begin(prompts, model=name, **fields)) for name in names]
    wait_until(lambda: server.metric("vllm:num_requests_waiting") == len(names) * len(prompts) * fields["n"])
    server.post("/resume")
    return [(name, choice) for name, connection in requests for choice in server.finish(connection)["choices"]]


@torch.no_grad()
def assert_exact(answers, models):
    assert answers
    for name, choice in answers:
        expected = logprobs(models[name], choice["prompt_token_ids"], choice["token_ids"])
        assert_same(choice["logprobs"]["token_logprobs"], expected)
