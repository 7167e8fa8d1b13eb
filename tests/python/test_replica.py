import json
import shutil
import signal

import pytest
import torch
from backends import BACKENDS
from clients import Client, replica, server_process
from tiny import EOS, assert_same, load, logprobs, make_adapter, make_model, make_tokenizer
from waiting import wait_until

PROMPT = list(range(10, 50))


@pytest.fixture(scope="module", params=["vector", "transformers"])
def server(tiny, request):
    with replica(tiny, request.param) as client:
        yield client


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """Its context allows a request that outlasts any test."""
    return make_model(tmp_path_factory.mktemp("slow"), "llama", max_position_embeddings=200_000)


def assert_logprobs_agree(choice, model, temperature=1.0):
    expected = logprobs(model, choice["prompt_token_ids"], choice["token_ids"], temperature)
    assert_same(choice["logprobs"]["token_logprobs"], expected)


@pytest.mark.parametrize("backend", [*BACKENDS, "transformers"])
def test_a_crowded_batch_of_several_adapters_equals_peft(tiny, tmp_path, backend):
    adapters = {
        "a": make_adapter(tiny, tmp_path / "a"),
        "b": make_adapter(tiny, tmp_path / "b", 2, r=9, target_modules=["k_proj"]),
    }
    models = {name: load(tiny, path) for name, path in adapters.items()} | {"base": load(tiny)}
    # Room for about 20 blocks, and steps shorter than a prompt.
    with replica(tiny, backend, kv_cache_gib=1.25e-4, max_num_batched_tokens=24) as server:
        for name, path in adapters.items():
            assert server.load(name, path) == (200, f"Success: LoRA adapter '{name}' added successfully.")
        server.post("/pause")
        requests = [
            (name, server.begin(PROMPT[:n], model=name, n=2, max_tokens=50, temperature=0.8, seed=n))
            for n in (1, 17, 40)
            for name in models
        ]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 18)
        server.post("/resume")
        for name, connection in requests:
            reply = server.finish(connection)
            assert reply["model"] == name
            for choice in reply["choices"]:
                assert_logprobs_agree(choice, models[name], 0.8)
        assert server.metric("vllm:num_preemptions_total") > 0
        assert server.metric("vllm:prefix_cache_hits_total") > 0


def test_greedy_equals_generate(tiny, server):
    expected = load(tiny).generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=30, min_new_tokens=30)
    assert (
        server.choice(PROMPT, temperature=0, max_tokens=30, min_tokens=30, ignore_eos=False)["token_ids"]
        == expected[0, 40:].tolist()
    )


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(server):
    batch = [c["token_ids"] for c in server.finish(server.begin([PROMPT, PROMPT[:5]], n=3, seed=-4))["choices"]]
    assert batch[0] == server.choice(PROMPT, seed=-4)["token_ids"]
    assert batch[4] == server.choice(PROMPT[:5], seed=-3)["token_ids"]
    assert len(set(map(tuple, batch))) == 6
    assert server.choice(PROMPT)["token_ids"] != server.choice(PROMPT)["token_ids"]


def test_samples_that_agree_for_a_while_each_get_what_they_would_alone(server):
    asked = {"top_k": 2, "max_tokens": 30}
    together = server.finish(server.begin(PROMPT, n=12, seed=0, **asked))["choices"]
    for seed, choice in enumerate(together):
        alone = server.choice(PROMPT, seed=seed, **asked)
        assert choice["token_ids"] == alone["token_ids"]
        assert_same(choice["logprobs"]["token_logprobs"], torch.tensor(alone["logprobs"]["token_logprobs"]))
    distinct = [len({tuple(choice["token_ids"][:length]) for choice in together}) for length in (2, 30)]
    assert distinct[0] < distinct[1]


def test_the_reply_has_vllms_form(server):
    tokens = server.choice(PROMPT, seed=1)["token_ids"]
    assert len(tokens) == 16
    reply = server.finish(server.begin(PROMPT, seed=1, stop_token_ids=[tokens[3]], logprobs=3, some_new_field=1))
    choice = reply["choices"][0]
    assert (choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) == (tokens[:4], "stop", tokens[3])
    assert {len(values) for values in choice["logprobs"].values()} == {4}
    assert all(3 <= len(top) <= 4 for top in choice["logprobs"]["top_logprobs"])
    assert choice["token_versions"] == [0] * 4
    assert reply["usage"] == {
        "prompt_tokens": 40,
        "completion_tokens": 4,
        "total_tokens": 44,
        "prompt_tokens_details": {"cached_tokens": 39},
    }
    assert server.finish(server.begin(PROMPT, cache_salt="x"))["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}

    bare = server.post("/v1/completions", {"prompt": PROMPT})[1]["choices"][0]
    assert bare["logprobs"] is bare["token_ids"] is None
    ended = [
        c
        for c in server.finish(server.begin(PROMPT, n=20, max_tokens=400, seed=0, ignore_eos=False))["choices"]
        if c["finish_reason"] == "stop"
    ]
    assert {(c["token_ids"][-1], c["stop_reason"]) for c in ended} == {(EOS, None)}


def test_status_routes(server):
    assert server.get("/health") == ""
    base = server.get("/v1/models")["data"][0]
    assert (base["id"], base["max_model_len"], base["parent"]) == ("base", 512, None)
    config = server.get("/server_info?config_format=json")["vllm_config"]
    assert config["model_config"]["dtype"] == "torch.float32"
    assert config["lora_config"] == {"max_lora_rank": 512, "max_loras": 8}
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert isinstance(server.get("/server_info")["vllm_config"], str)
    assert server.get("/server_info")["engine"] == ("transformers" if server.runner else "builtin")


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"model": "nope"}, 404, "The model `nope` does not exist."),
        ({"min_version": 1}, 404, "min_version"),
        ({"max_tokens": 473}, 400, "maximum context length is 512 tokens"),
        ({"max_tokens": 2**63 - 1}, 400, "maximum context length"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": [1, 259]}, 400, "Token id 259 is out of vocabulary"),
        ({"prompt": [-1]}, 400, "out of vocabulary"),
        ({"prompt": [1, "a"]}, 400, "prompt"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": None}, 400, "prompt"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"top_p": 0}, 400, "top_p"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"n": 10**6}, 400, "n must be at most"),
        ({"stop": ["."]}, 400, "stop is not supported"),
        ("{", 400, "JSON"),
        ('{"a":' * 10**5, 400, "nest"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(server, body, status, message):
    actual, reply = server.post("/v1/completions", body if isinstance(body, str) else {"prompt": PROMPT} | body)
    assert actual == reply["error"]["code"] == status
    assert message in reply["error"]["message"]


def test_bad_adapters(tiny, tmp_path):
    good = make_adapter(tiny, tmp_path / "good")
    hollow, cut = shutil.copytree(good, tmp_path / "hollow"), shutil.copytree(good, tmp_path / "cut")
    (hollow / "adapter_model.safetensors").unlink()
    (cut / "adapter_model.safetensors").write_bytes((good / "adapter_model.safetensors").read_bytes()[:-8])
    cases = [
        ("good", good, 400, "The lora adapter 'good' has already been loaded."),
        ("base", good, 400, "already been loaded"),
        ("", good, 400, "Both 'lora_name' and 'lora_path' must be provided."),
        ("x", tmp_path / "absent", 404, "No adapter found for"),
        ("x", hollow, 500, "doesn't contain tensors"),
        ("x", cut, 500, "adapter_model.safetensors"),
        ("x", make_adapter(tiny, tmp_path / "wide", r=16), 500, "is greater than max_lora_rank"),
        ("x", make_adapter(tiny, tmp_path / "dora", use_dora=True), 500, "use_dora"),
        ("x", make_adapter(tiny, tmp_path / "alpha", alpha_pattern={"q_proj": 1}), 500, "alpha_pattern"),
        (
            "x",
            make_adapter(make_model(tmp_path / "other", "qwen3"), tmp_path / "foreign"),
            500,
            "this model and rank need",
        ),
    ]
    with replica(tiny, max_lora_rank=8) as server:
        assert server.load("good", good)[0] == 200
        for name, path, status, message in cases:
            actual, reply = server.load(name, path)
            assert (actual, message in reply["error"]["message"]) == (status, True), reply
        assert [card["id"] for card in server.get("/v1/models")["data"]] == ["base", "good"]
        assert server.post("/v1/unload_lora_adapter", {"lora_name": "good"})[0] == 200
        assert server.post("/v1/unload_lora_adapter", {"lora_name": "good"})[0] == 404


def test_a_disconnect_cancels_and_the_queue_has_a_limit(slow):
    with replica(slow, max_open_completions=3, max_num_seqs=2) as server:
        connection = server.begin(PROMPT, n=3, max_tokens=190_000)
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > 10)
        assert server.post("/v1/completions", {"prompt": PROMPT})[0] == 503
        connection.close()
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
        assert server.metric("vllm:num_requests_waiting") == 0
        assert server.choice(PROMPT)["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("query", "finish_reason"),
    [("", "abort"), ("?mode=wait", "length"), ("?mode=keep", "length"), ("?mode=keep&clear_cache=false", "length")],
)
def test_pause(slow, query, finish_reason):
    with replica(slow) as server:
        running = server.begin(PROMPT, n=8, max_tokens=1500, seed=0)
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > 0)
        assert server.post("/pause" + query) == (200, {"status": "paused"})
        generated = server.metric("vllm:generation_tokens_total")
        assert (generated == 8 * 1500) == ("wait" in query)
        waiting = server.metric("vllm:num_requests_waiting")
        queued = server.begin(PROMPT)
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == waiting + 1)
        assert server.get("/is_paused") == {"is_paused": True}
        assert server.metric("vllm:generation_tokens_total") == generated
        assert server.post("/resume") == (200, {"status": "resumed"})
        assert server.finish(queued)["choices"][0]["finish_reason"] == "length"
        choice = server.finish(running)["choices"][0]
        assert choice["finish_reason"] == finish_reason
        assert_logprobs_agree(choice, load(slow))


def test_the_command_serves_text_and_streams_whole_characters(tiny):
    tokenizer = make_tokenizer()
    with server_process("serve", tiny) as server:
        whole = server.choice("grüß ab", max_tokens=200, seed=5)
        assert whole["prompt_token_ids"] == tokenizer("grüß ab").input_ids
        assert whole["text"] == tokenizer.decode(whole["token_ids"], skip_special_tokens=True)
        assert any(127 < ord(character) != 0xFFFD for character in whole["text"])

        stream = server.finish(
            server.begin("grüß ab", max_tokens=200, seed=5, stream=True, stream_options={"include_usage": True})
        )
        *events, usage, done = (event.removeprefix("data: ") for event in stream.removesuffix("\n\n").split("\n\n"))
        parts = [json.loads(event)["choices"][0] for event in events]
        assert [token for part in parts for token in part["token_ids"]] == whole["token_ids"]
        assert "".join(part["text"] for part in parts) == whole["text"]
        assert (json.loads(usage)["usage"]["completion_tokens"], done) == (200, "[DONE]")

        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0


def test_the_command_takes_its_key_from_the_environment(tiny, monkeypatch):
    monkeypatch.setenv("NORIA_API_KEY", "open-sesame")
    with server_process("serve", tiny) as stranger:
        assert stranger.get("/health") == stranger.get("/ping") == ""
        assert stranger.post("/noria/nudge", {"version": 1})[0] == 401
        owner = Client(stranger.url, "open-sesame")
        assert [owner.post("/noria/nudge", {"version": version})[0] for version in (1, -1, "1")] == [200, 400, 400]


def test_a_web_page_cannot_control_a_replica(tiny):
    with replica(tiny) as server:
        server.headers["Origin"] = "null"
        for path in ("/pause", "/resume", "/reset_prefix_cache", "/noria/nudge", "/v1/unload_lora_adapter"):
            assert server.post(path, {})[0] == 403, path
        assert not server.get("/is_paused")["is_paused"]
