"""A real vLLM server on the CPU follows sharded versions of a mixture of experts."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from noria.sync.serving_split import serving_split
from ports import free_port
from relayed_bucket import relay
from runs import read_metrics, write_run
from safetensors.torch import load_file, save_file
from vllm_servers import (
    environment,  # noqa: F401
    fingerprint,
    follower,
    headless,
    nudge_every_tensor,
    server_info,
    tiny_family,
    vllm,
    written,
)
from waiting import wait_until

import noria

pytestmark = pytest.mark.timeout(1800)

TWO_WORKERS = "--tensor-parallel-size=2"


def fresh_fingerprint(folder, model):
    flags = ["--logprobs-mode=processed_logprobs", TWO_WORKERS]
    with vllm(folder / "fresh.log", "vllm", "serve", model, *flags) as fresh:
        return fingerprint(fresh)


def wait_for(server, version):
    wait_until(lambda: (now := server_info(server)["follower"])["name"] and now["version"] == version, 300, pause_s=0.1)


def held_shares(server, weights):
    """The part of the model that each worker keeps a copy of, and so fetches the changes of."""
    total = sum(weight.nbytes for weight in weights.values())
    return [worker["held_bytes"] / total for worker in server_info(server)["last_update"]["workers"]]


def test_workers_on_two_nodes_take_a_version_only_when_both_have_verified_it(tmp_path):
    base, source, bucket = tiny_family(tmp_path / "base", "qwen3_moe"), tmp_path / "source", tmp_path / "bucket"
    weights = load_file(base / "model.safetensors")
    split = serving_split(json.loads((base / "config.json").read_text()), 2)
    flags = [TWO_WORKERS, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    extension = "--worker-extension-cls=noria.vllm.WorkerExtension"
    with (
        headless(tmp_path / "second.log", base, *flags, "--node-rank=1", extension),
        follower(tmp_path, base, "--max-loras=0", "--", *flags) as server,
        noria.Publisher(source, base=base, serving_split=split, anchor_interval=99) as publisher,
    ):

        def publish(version, damaged_share=None):
            nudge_every_tensor(weights.values() if version else [], version)
            assert publisher.publish(weights) == version
            publisher.flush()
            relay(source, bucket, damaged_share)

        for version in range(3):
            publish(version)
            wait_for(server, version)
        before = fingerprint(server)
        publish(3, damaged_share=(2, 1))
        wait_until(lambda: server_info(server)["follower"]["error"].startswith("worker 1"), pause_s=0.1)
        assert (list(server.versions()), fingerprint(server)) == ([2], before)
        relay(source, bucket)
        wait_for(server, 3)
        assert max(held_shares(server, weights)) < 0.51
        assert 0 < min(written(server)) <= max(written(server)) < 0.008 * sum(map(torch.numel, weights.values()))
        followed = fingerprint(server)

    save_file(weights, shutil.copytree(base, tmp_path / "trained") / "model.safetensors")
    assert before != followed == fresh_fingerprint(tmp_path, tmp_path / "trained")


def test_two_workers_follow_a_run_on_four_fsdp2_ranks(tmp_path):
    base = tiny_family(tmp_path / "base", "qwen3_moe")
    with follower(tmp_path, base, "--max-loras=0", "--", TWO_WORKERS) as server:
        original = fingerprint(server)
        run = {"trainer": "transformers", "use_peft": False, "learning_rate": 1e-5, "bucket": str(tmp_path / "bucket")}
        run |= {"replicas": [server.url], "replica_tensor_parallel_size": 2, "max_staleness": 0}
        ranks = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
        train = ["-m", "noria", "train", write_run(tmp_path, base, **run)]
        subprocess.run([*ranks, f"--master-port={free_port()}", *train], check=True, cwd=tmp_path)
        wait_for(server, 4)
        followed = fingerprint(server)
        weights = load_file(base / "model.safetensors")
        assert max(held_shares(server, weights)) < 0.51
        assert 0 < max(written(server)) < 0.1 * sum(map(torch.numel, weights.values()))

    manifest = json.loads((tmp_path / "bucket/manifests/0000000004.json").read_text())
    assert (manifest["kind"], {section["rank"] for section in manifest["sections"]}) == ("delta", {0, 1, 2, 3})
    assert len(read_metrics(tmp_path / "out")) == 4
    assert original != followed == fresh_fingerprint(tmp_path, tmp_path / "out/model")
