"""vLLM's `prompt_logprobs`, beside transformers' logits."""

import dataclasses
import random

import pytest
from clients import replica, server_process
from families import load_family, make_family
from noria.replica import probe
from noria.replica.batches import Padding
from tiny import assert_same, load, make_adapter, next_logprobs

PROMPT = random.Random(0).choices(range(3, 250), k=50)
PROMPTS = [PROMPT, PROMPT[:37], PROMPT[:20] + PROMPT[:25], PROMPT[:2]]
# Prompts are read in chunks, and fewer logits fit a step than tokens do.
TIGHT = {"max_num_batched_tokens": 24, "max_num_seqs": 7}


def check(model, prompt, places, first=1):
    assert places[:first] == [None] * min(first, len(prompt)) and len(places) == len(prompt)
    if first < len(prompt):
        expected = next_logprobs(model, prompt[:first], prompt[first:])
        found = [place[str(token)] for place, token in zip(places[first:], prompt[first:], strict=True)]
        own = expected[range(len(found)), prompt[first:]]
        assert_same([entry["logprob"] for entry in found], own)
        assert [entry["rank"] for entry in found] == pytest.approx((expected >= own[:, None]).sum(1).tolist(), abs=1)


def check_server(server, model, /, **fields):
    plain = server.finish(server.begin(PROMPTS, max_tokens=3, temperature=0, **fields))["choices"]
    assert plain[0]["prompt_logprobs"] is None
    for first in (1, 36):
        asked = {"prompt_logprobs": 0, "prompt_logprobs_from": first, "temperature": 0}
        reply = server.finish(server.begin(PROMPTS, max_tokens=3, **asked, **fields))
        for prompt, choice, other in zip(PROMPTS, reply["choices"], plain, strict=True):
            check(model, prompt, choice["prompt_logprobs"], first)
            assert choice["token_ids"] == other["token_ids"]
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("backend", ["vector", "portable", "transformers"])
def test_they_are_exact_with_a_warm_cache_chunks_and_an_adapter(tiny, tmp_path, backend):
    adapter = make_adapter(tiny, tmp_path)
    with replica(tiny, backend, **TIGHT) as server:
        assert check_server(server, load(tiny)) >= 2 * 35
        assert server.load("adapter", adapter)[0] == 200
        check_server(server, load(tiny, adapter), model="adapter")


@pytest.mark.parametrize("backend", ["vector", "transformers"])
def test_they_are_exact_for_a_model_with_recurrent_state(tmp_path, backend):
    folder = make_family(tmp_path, "qwen3_5")
    with replica(folder, backend, **TIGHT) as server:
        check_server(server, load_family(folder))


@pytest.mark.parametrize("slower", [{"cache": None}, {"chunked": False}])
def test_they_are_exact_by_the_slower_methods_of_the_transformers_engine(tiny, monkeypatch, slower):
    def find_method(*arguments):
        method = probe.find_method(*arguments)
        return dataclasses.replace(method, padding=Padding(contexts=False, tokens=True), **slower)

    monkeypatch.setattr("noria.replica.runner.find_method", find_method)
    with replica(tiny, "transformers", **TIGHT) as server:
        check_server(server, load(tiny))


def test_a_router_passes_them_on_in_vllms_form_whatever_the_sampling(tiny):
    model = load(tiny)
    with replica(tiny, text=True) as server, server_process("route", "--upstream", server.url) as router:
        places = router.choice("cdef", prompt_logprobs=2, temperature=0.3, top_k=2, max_tokens=1)
        prompt, places = places["prompt_token_ids"], places["prompt_logprobs"]
        check(model, prompt, places)
        assert places[1][str(prompt[1])]["decoded_token"] == "d"
        ranked = {entry["rank"]: int(token) for token, entry in places[1].items()}
        assert [ranked[1], ranked[2]] == next_logprobs(model, prompt[:1], prompt[1:2])[0].topk(2).indices.tolist()

        chat = {"messages": [{"role": "user", "content": "cd"}], "max_tokens": 1, "return_token_ids": True}
        _, reply = router.post("/v1/chat/completions", chat | {"prompt_logprobs": 0})
        check(model, reply["prompt_token_ids"], reply["prompt_logprobs"])
        for wrong in ({"prompt_logprobs": 21}, {"stream": True}, {"prompt_logprobs_from": 0}):
            status, error = router.post("/v1/completions", {"prompt": "cd", "prompt_logprobs": 0} | wrong)
            assert status == 400 and "prompt_logprobs" in error["error"]["message"]
