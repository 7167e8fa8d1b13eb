"""TRL's own trainer, client and rollout worker against a router and two replicas."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trl
from clients import replica, routed
from commands import succeed
from noria.models.checkpoint_layout import open_checkpoint
from noria.report.progress import Progress
from noria.report.run_log import read_run
from noria.trl import WeightTransfer
from safetensors.torch import load_file
from tiny import assert_same, load, logprobs, make_model
from weights import assert_same_bits

import noria

PROMPT = list(range(10, 30))


def run(script, *arguments):
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})


def assert_all_serve(router, expected, **fields):
    for server in router.replicas:
        choice = server.choice(PROMPT, **fields)
        assert_same(choice["logprobs"]["token_logprobs"], logprobs(expected, PROMPT, choice["token_ids"]))


def served_at_each_count(folder):
    """What the router listed whenever TRL told its rollout worker of a new version."""
    log = json.loads((folder / "log.json").read_text())
    assert [step["grad_norm"] > 0 for step in log["steps"]] == [True] * 8
    # Only the first step is on-policy, because TRL's loader runs a batch ahead.
    assert log["steps"][0]["sampling/sampling_logp_difference/max"] < 1e-4
    assert [count for count, _ in log["counts"]] == list(range(1, 10))
    return log["counts"]


def assert_the_doctor_reads(folder):
    steps = json.loads((folder / "log.json").read_text())["steps"]
    verdict = json.loads(succeed("doctor", folder, "--json", "--queue-maxsize", 1024, "--replicas", 2))
    assert verdict["bottleneck"] != "unknown" or "idle" in verdict["missing"][0]
    assert {"step_s", "rollout_wait_s", "compute_s", "weight_sync_s", "queue", "staleness"} <= verdict["figures"].keys()
    trl_settings = {field.name for field in dataclasses.fields(trl.AsyncGRPOConfig)}
    assert {advice["setting"] for advice in verdict["advice"]} <= trl_settings | {"replicas"}
    assert all(fault["settings"].keys() <= trl_settings for fault in verdict["faults"])
    # Nearly all of this model's answers reach the limit of four tokens.
    assert {fault["name"] for fault in verdict["faults"]} <= {"truncation"}

    run = Progress(read_run(folder))
    assert run.rate == pytest.approx(0.01, rel=0.2) and run.truncated.end.value > 0.8 and run.flat.end.value < 0.5
    assert run.entropy.values == [step["entropy"] for step in steps]
    assert run.rewards().keys() == {"low_tokens"} and run.rewards()["low_tokens"].values == run.reward.values != []


def test_with_lora_stock_trl_needs_only_the_routers_url(tiny, tmp_path):
    with routed(tiny, served_model_name=str(tiny)) as router:
        run("trl_run.py", "lora", tiny, router.url, tmp_path)
        for count, cards in served_at_each_count(tmp_path):
            assert {card["id"]: card["replicas"] for card in cards}[f"trl-policy-v{count}"] == 2
        assert all(server.metric("vllm:generation_tokens_total") > 0 for server in router.replicas)
        assert {card["id"] for card in router.get("/v1/models")["data"][1:]} == {"trl-policy-v8", "trl-policy-v9"}
        assert_all_serve(router, load(tiny, tmp_path / "trained"), model="trl-policy-v9")
    assert_the_doctor_reads(tmp_path)


def test_full_weights_reach_the_replicas_before_trl_counts_them(tiny, tmp_path):
    with routed(tiny, served_model_name=str(tiny), bucket=str(tmp_path / "bucket")) as router:
        run("trl_run.py", "full", tiny, router.url, tmp_path)
        for count, (base,) in served_at_each_count(tmp_path):
            assert (base["version"], base["replicas"]) == (count, 2)
        assert_all_serve(router, load(tmp_path / "trained"), min_version=9)


def test_two_fsdp2_ranks_publish_in_the_checkpoints_type_and_norias_trainer_gathers_nothing(tmp_path):
    base = make_model(tmp_path / "base", "qwen2", torch.bfloat16)
    expected = load(base)
    with torch.no_grad():
        for parameter in expected.parameters():
            parameter.copy_(parameter.mul(1.125).mul(1.25).bfloat16())
    with routed(base, bucket=str(tmp_path / "bucket")) as router:
        run("trl_ranks.py", base, router.url, tmp_path)
        assert router.versions() == {5: "base"}
        for version in (3, 5):
            succeed("pull", tmp_path / "bucket", "--version", version, "-o", tmp_path / str(version))
        assert_all_serve(router, load(tmp_path / "5"))
    assert_same_bits(open_checkpoint(tmp_path / "3"), expected.bfloat16().named_parameters())
    assert_same_bits(open_checkpoint(tmp_path / "5"), load_file(tmp_path / "gathered.safetensors"))
    assert json.loads((tmp_path / "bucket/manifests/0000000000.json").read_text())["kind"] == "base"


def test_a_replica_that_is_behind_trls_count_gets_none_of_its_requests(tiny, tmp_path):
    with routed(tiny, bucket=str(tmp_path)) as router, replica(tiny) as late:
        transfer = WeightTransfer(tmp_path, router.url, base=tiny)
        transfer.init_weight_transfer()
        transfer.send_weights(load(tiny).named_parameters())
        transfer.resume()
        assert router.post("/proxy/upstreams", {"url": late.url})[0] == 200

        def versions(tokens):
            return {router.choice([token], max_tokens=1)["token_versions"][0] for token in tokens}

        assert versions(range(1, 40)) == {1}
        transfer.destroy()
        assert versions(range(40, 80)) == {0, 1}


def test_a_replica_that_follows_nothing_stops_the_trainer_and_is_not_left_paused(tiny, tmp_path):
    with replica(tiny) as server:
        transfer = WeightTransfer(tmp_path, server.url, base=tiny, timeout=3)
        transfer.init_weight_transfer()
        transfer.pause()
        transfer.send_weights(load(tiny).named_parameters())
        with pytest.raises(noria.Retryable, match=r"version 1 was not served.*--bucket"):
            transfer.resume()
        assert server.get("/is_paused")["is_paused"]
        transfer.destroy()
        assert not server.get("/is_paused")["is_paused"]
