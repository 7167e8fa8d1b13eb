"""A real vLLM on the CPU. `make interop` installs it and runs these."""

import json
import os
import shutil
import subprocess

import conftest  # noqa: F401 (it turns telemetry off)
import psutil
import pytest
import torch
import xxhash
from clients import Client, server_process
from commands import succeed
from runs import ROWS, lower_half, read_metrics, settings
from tiny import assert_same, load, logprobs, make_model
from vllm_servers import BIN, PROMPT, environment, fingerprint, follower, nudge_every_tensor, vllm, written  # noqa: F401
from waiting import wait_until

import noria

pytestmark = pytest.mark.timeout(1800)


def tiny_model(folder, architecture="llama", dtype=torch.float32, **sizes):
    """vLLM's attention needs heads of at least 32, and Qwen2 derives their size from the model's width."""
    width = 128 if architecture == "qwen2" else 64
    return make_model(folder, architecture, dtype, hidden_size=width, head_dim=32, intermediate_size=128, **sizes)


def train(model, folder, rows=ROWS[:60], **changes):
    config = settings(model, folder, server_timeout=900.0, **changes)
    return noria.train(config, dataset=rows, eval_dataset=ROWS[60:], reward_funcs=lower_half)


def outlive_an_adapter(server, bucket, scratch):
    """A request waits while its adapter loses its name and its place in vLLM's memory."""
    name = server.versions()[80]
    expected = server.choice(PROMPT[:9], model=name, temperature=0)
    server.post("/pause?mode=keep")
    waiting = server.begin(PROMPT[:9], model=name, temperature=0)
    manifest = json.loads((bucket / "manifests/0000000080.json").read_text())
    for version in range(81, 86):
        copy = manifest | {"version": version, "name": name.replace("v80", f"v{version}")}
        shutil.copytree(bucket / "objects" / name, bucket / "objects" / copy["name"])
        blank = json.dumps(copy | {"checksum": "0" * 32})
        copy["checksum"] = xxhash.xxh3_128_hexdigest(blank.encode())
        (bucket / f"manifests/{version:010}.json").write_text(json.dumps(copy))
        assert server.post("/noria/nudge", {"version": version})[0] == 200
        wait_until(lambda version=version: version in server.versions(), pause_s=0.1)
    assert server.post("/v1/completions", {"prompt": PROMPT, "model": name})[0] == 404
    wait_until(lambda: not list(scratch.glob("noria-*/v81-*")))
    server.post("/resume")
    assert server.finish(waiting)["choices"][0]["token_ids"] == expected["token_ids"]


def test_a_lora_run_learns(tmp_path, tmp_path_factory, monkeypatch):
    model = tiny_model(tmp_path / "model")
    monkeypatch.setenv("NORIA_UPSTREAM_TOKEN", "key")
    scratch = tmp_path_factory.mktemp("s")
    flags = ["--max-loras=4", "--max-lora-rank=12", "--", "--dtype=float32"]
    with follower(tmp_path, model, *flags, key="key", NORIA_API_KEY="key", TMPDIR=str(scratch)) as server:
        assert Client(server.url).post("/pause")[0] == 401
        assert Client(server.url).get("/health") == ""
        run = {"max_steps": 80, "max_staleness": 2, "learning_rate": 0.002, "per_device_train_batch_size": 64}
        adapter = train(model, tmp_path, replicas=[server.url], lora_r=8, **run)
        before, after = (record["eval/reward"] for record in read_metrics(tmp_path, "eval/reward"))
        print(f"held-out reward: {before:.3f} before, {after:.3f} after")
        assert after > before + 0.25

        assert len(server.versions()) == 1 + 4
        choice = server.choice(PROMPT, model=server.versions()[80], min_version=80)
        assert choice["token_versions"] == [80] * 16
        expected = logprobs(load(model, adapter), PROMPT, choice["token_ids"])
        assert_same(choice["logprobs"]["token_logprobs"], expected, 1e-4)
        assert server.post("/v1/completions", {"prompt": PROMPT, "min_version": 1})[0] == 404
        outlive_an_adapter(server, tmp_path / "bucket", scratch)
        wait_until(lambda: len(list(scratch.glob("noria-*/v*"))) == 4)

        # The engine's processes must not outlive a server that is killed.
        engine = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        wait_until(lambda: not [p for p in psutil.wait_procs(engine, 1)[1] if p.status() != psutil.STATUS_ZOMBIE])


def test_a_stock_server_is_checked_and_then_given_adapters_by_path(tmp_path):
    model = tiny_model(tmp_path / "model")
    # The server takes these for any field that a request leaves out.
    sampling = {"top_k": 5, "repetition_penalty": 1.5, "presence_penalty": 1.5, "frequency_penalty": 1.5}
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True} | sampling))
    command = ["vllm", "serve", model, "--dtype=float32", "--enable-lora", "--max-loras=2", "--max-lora-rank=8"]
    command.append('--override-generation-config={"max_new_tokens": 8}')
    with vllm(tmp_path / "log", *command, VLLM_SERVER_DEV_MODE="1", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as server:
        with pytest.raises(noria.BadInput, match=r"processed_logprobs.*at 8 tokens.*--max-lora-rank 16.*--max-loras 6"):
            train(
                model, tmp_path / "refused", replicas=[server.url], temperature=0.7, lora_r=16, max_completion_length=9
            )
        with pytest.raises(noria.BadInput, match="add --return-sampling-mask --enable-scale-out"):
            train(model, tmp_path / "truncated", replicas=[server.url], max_staleness=0, lora_r=8, top_p=0.9)
        # Where the checks look for quantization, which few CPUs can run.
        shown = server.get("/server_info?config_format=json")["vllm_config"]
        assert shown["model_config"]["return_sampling_mask"] is False
        assert server.post("/inference/v1/generate", {})[0] == 403
        assert (shown["model_config"]["quantization"], shown["cache_config"]["cache_dtype"]) == (None, "auto")
        train(model, tmp_path / "run", replicas=[server.url], max_steps=6, max_staleness=0, lora_r=8)
        assert [record["ratio"] for record in read_metrics(tmp_path / "run")] == pytest.approx([1] * 6, abs=1e-4)
        assert len(server.get("/v1/models")["data"]) == 1


def test_a_full_run_starts_its_own_vllm_and_is_on_policy(tmp_path, monkeypatch, capsys):
    """The cache is far too small for the model's context, and for one of the prompts."""
    model = tiny_model(tmp_path / "base", max_position_embeddings=32768)
    wrapper = tmp_path / "vllm"
    wrapper.write_text(f'#!/bin/sh\nexec "{BIN}/vllm" "$@" --enforce-eager --dtype=float32\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    run = {"use_peft": False, "max_steps": 6, "max_staleness": 0, "temperature": 0.7, "kv_cache_gib": 0.008}
    rows = [{"prompt": "long " * 4000, "letter": "x"}, *ROWS[:7]]
    train(model, tmp_path, rows, replica_engine="vllm", **run)
    assert "do not fit the replicas' context" in capsys.readouterr().out
    assert [record["ratio"] for record in read_metrics(tmp_path)] == pytest.approx([1] * 6, abs=1e-4)


def test_a_run_with_top_p_and_top_k_replays_the_sampling_masks(tmp_path):
    probe = "from vllm.triton_utils import HAS_TRITON; raise SystemExit(not HAS_TRITON)"
    if subprocess.run([BIN / "python", "-c", probe], check=False).returncode:
        pytest.skip("vLLM returns sampling masks only with Triton, which on a CPU is triton-cpu")
    model = tiny_model(tmp_path / "model")
    with follower(tmp_path, model, "--return-sampling-mask", "--", "--dtype=float32") as server:
        run = {"replicas": [server.url], "max_steps": 4, "max_staleness": 0, "lora_r": 8}
        with pytest.raises(noria.BadInput, match="without --return-sampling-mask"):
            train(model, tmp_path / "refused", **run)
        train(model, tmp_path, top_p=0.9, top_k=20, temperature=0.7, **run)
    assert [record["ratio"] for record in read_metrics(tmp_path)] == pytest.approx([1] * 4, abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "backend", "shards", "dtype", "slots", "method"),
    [
        ("qwen2", "vllm", 2, torch.bfloat16, 0, "writing"),
        # Later releases run these two through transformers by default.
        ("qwen2", "transformers", 2, torch.bfloat16, 0, "writing"),
        ("llama", "transformers", 1, torch.bfloat16, 0, "writing"),
        ("llama", "vllm", 2, torch.float32, 2, "loading every weight"),
    ],
)
def test_after_a_chain_of_deltas_the_shards_equal_a_fresh_load(
    tmp_path, architecture, backend, shards, dtype, slots, method
):
    base = tiny_model(tmp_path / "base", architecture, dtype)
    model = load(base).to(dtype)
    flags = [
        f"--tensor-parallel-size={shards}",
        f"--model-impl={backend}",
        "--enable-prompt-tokens-details",
        f"--dtype={str(dtype).removeprefix('torch.')}",
    ]
    with (
        follower(tmp_path, base, f"--max-loras={slots}", "--", *flags) as server,
        server_process("route", "--upstream", server.url) as router,
        noria.Publisher(tmp_path / "bucket", base=base) as publisher,
    ):

        def cached_tokens():
            return router.finish(router.begin(PROMPT, max_tokens=1))["usage"]["prompt_tokens_details"]["cached_tokens"]

        def publish(step):
            nudge_every_tensor(model.parameters(), step)
            assert publisher.publish(model.named_parameters()) == step
            wait_until(lambda: step in server.versions(), 300, pause_s=0.1)

        publisher.publish(model.named_parameters())
        original = fingerprint(router)
        for step in range(1, 7):
            cached_tokens()
            assert cached_tokens() > 0
            publish(step)
            assert cached_tokens() == 0

        # A request spans an update, and a client's pause outlasts one.
        spanning = router.begin(PROMPT[:9], max_tokens=500, stream=True)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1, pause_s=0.05)
        assert router.post("/pause?mode=keep&clear_cache=false")[0] == 200
        preemptions = server.metric("vllm:num_preemptions_total")
        publish(7)
        assert server.get("/is_paused") == {"is_paused": True}
        assert router.post("/resume")[0] == 200
        events = [json.loads(event[6:]) for event in router.finish(spanning).split("\n\n")[:-2]]
        assert [version for event in events for version in event["choices"][0]["token_versions"]] == [6] * 500
        assert server.metric("vllm:num_preemptions_total") == preemptions

        # After a route that is given no salt, each version empties the cache instead.
        def cached_without_salt():
            reply = server.post("/invocations", {"prompt": PROMPT, "max_tokens": 1})[1]
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert cached_without_salt() == 0 < cached_without_salt()
        publish(8)
        assert cached_without_salt() == 0
        followed = fingerprint(router)
        if method == "writing":
            assert 0 < max(written(server)) < 0.02 * model.num_parameters()

    log = (tmp_path / "follower.log").read_text()
    assert log.count(f" s, {method}") == 8
    assert ("TransformersForCausalLM" in log) == (backend == "transformers")
    assert ("will load every weight, because it has slots" in log) == (method == "loading every weight")
    succeed("pull", tmp_path / "bucket", "-o", tmp_path / "pulled")
    flags += ["--logprobs-mode=processed_logprobs", *(["--enable-lora", f"--max-loras={slots}"] if slots else [])]
    with vllm(tmp_path / "fresh.log", "vllm", "serve", tmp_path / "pulled", *flags) as fresh:
        assert original != followed == fingerprint(fresh)
