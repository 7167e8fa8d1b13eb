"""top_p, top_k and min_p, against transformers' logits warpers and autograd through a masked softmax."""

import json
import random

import pytest
import torch
import transformers
from backends import BACKENDS
from clients import replica
from learners import assert_all_same, make_learner
from runs import ROWS, lower_half, read_metrics, settings
from tiny import VOCABULARY, load, make_adapter, make_tokenizer, next_logprobs
from trainers import make_groups, make_trainer, trained_parameters

import noria
from noria import _core

PROMPT = [5, 9, 200, 31]
SAMPLINGS = [
    {"top_p": 0.9, "top_k": 20},
    {"top_p": 0.8, "top_k": 1024, "temperature": 0.6},
    {"min_p": 0.2, "top_k": 1024, "temperature": 1.3},
    {"min_p": 0.15, "top_k": 12, "top_p": 0.7, "temperature": 0.8},
    {"top_k": 1},
]


def warped(scores, top_k, top_p=1.0, min_p=0.0):
    """In vLLM's order."""
    warpers = transformers.MinPLogitsWarper(min_p), transformers.TopKLogitsWarper(top_k)
    for warper in (*warpers, transformers.TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    return scores.log_softmax(-1)


def generate(server, **sampling):
    usual = {"max_tokens": 12, "ignore_eos": True, "logprobs": 0, "seed": 1}
    return server.send("POST", "/inference/v1/generate", {"token_ids": PROMPT, "sampling_params": usual | sampling})


@pytest.mark.parametrize("backend", [*BACKENDS, "transformers"])
def test_a_replica_returns_the_candidates_and_logprobs_of_the_warpers(tiny, backend):
    model = load(tiny)
    with replica(tiny, backend) as server:
        # In one batch, with rows that have no candidates.
        server.post("/pause?mode=keep")
        requests = [generate(server, **sampling) for sampling in [*SAMPLINGS, {}, {"top_p": 0.9}, {"top_k": 1025}]]
        server.post("/resume")
        choices = [server.finish(request)["choices"][0] for request in requests]
        # Only the host reports the likeliest tokens.
        on_host = server.finish(generate(server, **SAMPLINGS[0], logprobs=1))["choices"][0]
    assert on_host["token_ids"] == choices[0]["token_ids"]
    assert [choice.get("sampling_mask") for choice in choices[len(SAMPLINGS) :]] == [None] * 3
    for sampling, choice in zip(map(dict, SAMPLINGS), choices, strict=False):
        tokens = choice["token_ids"]
        expected = warped(next_logprobs(model, PROMPT, tokens, sampling.pop("temperature", 1.0)), **sampling)
        assert choice["sampling_mask"] == [row.isfinite().nonzero().flatten().tolist() for row in expected]
        found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert found == pytest.approx(expected[range(12), tokens].tolist(), abs=2e-5)


def masked_logprobs(model, prompt, completion, sets, temperature):
    """Of every token, at each position of the completion."""
    outside = torch.ones(len(completion), VOCABULARY, dtype=torch.bool)
    for row, candidates in zip(outside, sets, strict=True):
        row[candidates] = False
    return next_logprobs(model, prompt, completion, temperature).masked_fill(outside, -torch.inf).log_softmax(-1)


@pytest.fixture(scope="module")
def truncated_step(tiny, tmp_path_factory):
    """An adapter, groups whose samples have different sets at the positions that they share, and what they give."""
    adapter = make_adapter(tiny, tmp_path_factory.mktemp("adapter"), lora_alpha=1)
    model, base, rng = load(tiny, adapter), load(tiny), random.Random(0)
    groups, losses, entropies, kls = [], [], [], []
    # More positions than one chunk of the native head has.
    for prompt, samples in [group for seed in range(2) for group in make_groups(model, seed)]:
        groups.append((prompt, []))
        for tokens, _, advantage in samples:
            sets = [list({token, *rng.sample(range(VOCABULARY), rng.choice([0, 1, 5, 40]))}) for token in tokens]
            own = range(len(tokens)), tokens
            table = masked_logprobs(model, prompt, tokens, sets, 0.7)
            old = table[own].detach() + torch.tensor([rng.gauss(0, 0.2) for _ in tokens])
            gap = masked_logprobs(base, prompt, tokens, sets, 0.7)[own].detach() - table[own]
            ratio = (table[own] - old).exp()
            kls.append((gap.exp() - gap - 1) * ratio)
            losses.append(0.3 * kls[-1] - torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
            entropies.append(torch.special.entr(table.exp()).sum(-1))
            groups[-1][1].append((tokens, old.tolist(), advantage, [], sets))
    torch.cat(losses).mean().backward()
    columns = {"loss": losses, "entropy": entropies, "reference_kl": kls}
    metrics = {name: torch.cat(values).mean().item() for name, values in columns.items()}
    return adapter, groups, metrics, {name: weight.grad for name, weight in trained_parameters(model).items()}


def learner_on(backend, folder, adapter=None, **changes):
    if backend == "transformers":
        return make_learner(folder, adapter, **changes)
    return make_trainer(folder, adapter, backend, **changes)


@pytest.mark.parametrize("backend", [*BACKENDS, "transformers"])
def test_the_gradient_is_that_of_a_masked_softmax(tiny, truncated_step, backend, tmp_path, monkeypatch):
    adapter, groups, metrics, gradients = truncated_step
    monkeypatch.setattr("noria.learners.transformers.head.chunk_positions", lambda _: 100)
    loss = {"temperature": 0.7, "beta": 0.3, "token_budget": 2000}
    learner = learner_on(backend, tiny, adapter, **loss)
    if backend == "transformers":
        # Its reference is the adapter that it starts from, so it starts from one that changes nothing.
        state = learner.state()
        learner = make_learner(tiny, make_adapter(tiny, tmp_path, lora_alpha=1, init_lora_weights=True), **loss)
        learner.restore(0, state)
    record = learner.compute_gradients(_core.Batch(groups))
    assert {name: record[name] for name in metrics} == pytest.approx(metrics, rel=1e-4)
    assert record["clip_ratio/region_mean"] > 0
    assert_all_same(learner.gradients(), gradients)


@pytest.mark.parametrize("backend", ["vector", "transformers"])
def test_a_candidate_outside_the_vocabulary_is_refused(tiny, backend):
    batch = _core.Batch([(PROMPT, [([4], [-1.0], 1.0, [], [[4, VOCABULARY]])])])
    with pytest.raises(noria.BadInput, match=f"token id {VOCABULARY} is outside"):
        learner_on(backend, tiny).compute_gradients(batch)


def assert_on_policy(output_dir, steps):
    records = read_metrics(output_dir)
    assert [record["ratio"] for record in records] == pytest.approx([1] * steps, abs=1e-5)
    # Errors in both directions would leave the mean alone.
    assert max(record["kl"] for record in records) < 1e-9
    assert min(record["grad_norm"] for record in records) > 0


@pytest.mark.parametrize(
    ("trainer", "engine", "sampling"),
    [
        ("native", "builtin", {"top_p": 0.9, "top_k": 20}),
        ("native", "transformers", {"top_p": 0.9, "min_p": 0.05, "temperature": 0.7}),
        ("transformers", "builtin", {"top_p": 0.9, "top_k": 20, "min_p": 0.05, "temperature": 1.3}),
    ],
)
def test_on_policy_ratios_are_one(tiny, tmp_path, capsys, trainer, engine, sampling):
    config = settings(tiny, tmp_path, max_steps=3, max_staleness=0, trainer=trainer, replica_engine=engine, **sampling)
    noria.train(config, dataset=ROWS, eval_dataset=ROWS[:4], reward_funcs=lower_half)
    assert_on_policy(tmp_path, 3)
    assert ("sampling with top_k = 1024" in capsys.readouterr().out) == ("top_k" not in sampling)
    # An evaluation is still greedy.
    tokenizer, answer = make_tokenizer(), json.loads((tmp_path / "eval.jsonl").read_text().split("\n")[0])
    prompt = tokenizer(answer["prompt"], return_tensors="pt").input_ids
    greedy = load(tiny).generate(prompt, do_sample=False, max_new_tokens=4)[0, prompt.shape[1] :]
    assert answer["completion"] == tokenizer.decode(greedy, skip_special_tokens=True)


def test_so_are_those_of_every_turn_of_an_episode(tiny, tmp_path):
    class Echo:
        def reset(self, letter, **_):
            self.heard = []
            return letter

        def say(self, text):
            self.heard.append(text)
            return f"turn {len(self.heard)}"

        def get_reward(self):
            return sum(map(ord, "".join(self.heard))) % 7

    run = {"max_steps": 2, "max_staleness": 0, "reply_tool": "say", "max_tool_calling_iterations": 2}
    config = settings(tiny, tmp_path, top_p=0.9, top_k=20, **run)
    noria.train(config, dataset=[{"letter": letter} for letter in "xyzw"], environment_factory=Echo)
    assert_on_policy(tmp_path, 2)
    assert read_metrics(tmp_path)[0]["rollout/turns_mean"] > 1
