"""Two real vLLM workers take sharded versions of many families, and then equal a fresh load of the same weights."""

import contextlib
import json
import math
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from noria.sync.serving_split import serving_split
from ports import free_port
from safetensors.torch import load_file, save_file
from tiny import load
from vllm_servers import BIN, ENVIRONMENT, PROMPT, nudge_every_tensor, tiny_family

import noria

pytestmark = pytest.mark.timeout(1800)


class Workers(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        common = os.environ | ENVIRONMENT | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        self._ranks = []
        for rank in "01":
            log = folder / f"{rank}.log"
            process = subprocess.Popen(
                [BIN / "python", Path(__file__).with_name("vllm_rank.py")],
                env=common | {"RANK": rank, "LOCAL_RANK": rank},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.enter_context(log.open("w")),
                text=True,
            )
            self.callback(self.enter_context(process).kill)
            self._ranks.append((process, log))

    def call(self, *call):
        for process, _ in self._ranks:
            print(json.dumps(call, default=str), file=process.stdin, flush=True)
        replies = [process.stdout.readline() for process, _ in self._ranks]
        assert all(replies), [log.read_text()[-3000:] for _, log in self._ranks]
        return [json.loads(reply) for reply in replies]

    def run(self, *job):
        outcomes = self.call("run", *job)
        assert not any("error" in outcome for outcome in outcomes), outcomes
        return [outcome["result"] for outcome in outcomes]

    def are_running(self):
        return all(process.poll() is None for process, _ in self._ranks)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The same pair each time, unless a test has ended it."""
    pairs = []
    with contextlib.ExitStack() as afterwards:

        def running_pair():
            if not pairs or not pairs[-1].are_running():
                pairs.append(afterwards.enter_context(Workers(tmp_path_factory.mktemp("workers"))))
            return pairs[-1]

        yield running_pair


BY_EXPERTS = {"enable_expert_parallel": True}
# The family, vLLM's options, why it reloads, and the most that a worker may hold of the model.
CASES = {
    "qwen3_moe": ("qwen3_moe", {}, None, 0.51),
    "stacked": ("qwen3_moe", {}, None, 0.7),
    "mixtral": ("mixtral", {}, None, 0.53),
    "granitemoe": ("granitemoe", {}, "the model is a GraniteMoeForCausalLM", 0.7),
    "phi3": ("phi3", {}, "the model is a Phi3ForCausalLM", 0.75),
    "fp32": ("qwen3_moe", {"dtype": "float32"}, "its backend has repacked the weights", 0.51),
    "transformers": ("qwen3_moe", {"model_impl": "transformers"}, None, 0.51),
    "deepseek_v3": ("deepseek_v3", {}, None, 0.62),
    "by_experts": ("qwen3_moe", BY_EXPERTS, None, 0.51),
    "stacked_by_experts": ("qwen3_moe", BY_EXPERTS, None, 0.51),
}


@pytest.mark.parametrize("case", CASES)
def test_after_a_chain_of_sharded_deltas_each_worker_equals_a_fresh_load(tmp_path, start, case):
    family, options, reason, most_held = CASES[case]
    base, bucket, workers = tiny_family(tmp_path / "base", family), tmp_path / "bucket", start()
    # transformers holds each layer's experts in two tensors, where its checkpoints name every one.
    weights = load(base).bfloat16().state_dict() if "stacked" in case else load_file(base / "model.safetensors")
    split = serving_split(json.loads((base / "config.json").read_text()), 2, options == BY_EXPERTS)

    def state():
        # The CPU kernel of vLLM's experts crashes if a worker has only some of them.
        if options == BY_EXPERTS:
            return workers.call("parameters")
        logprobs = workers.call("logprobs", PROMPT[:40])[0]
        assert all(math.isfinite(value) for position in logprobs for value in position.values())
        return workers.call("parameters"), logprobs

    workers.call("load", base, options, free_port())
    original = state()
    with noria.Publisher(bucket, base=base, serving_split=split, anchor_interval=99) as publisher:
        for version in range(4):
            nudge_every_tensor(weights.values() if version else [], version)
            assert publisher.publish(weights) == version
            publisher.flush()
            if version == 0:
                assert workers.run("open_shares", bucket, version) == [reason] * 2
            workers.run("stage_shares", version)
            workers.run("prepare_from_shares", True)
            assert version != 1 or state() == original
            written = workers.call("write")
    followed = state()

    size = sum(map(torch.numel, weights.values()))
    delta = sum(part.stat().st_size for part in bucket.glob("objects/v3-*/delta/*.bin"))
    print(f"Of {size} weights and a delta of {delta} bytes: {written}")
    for worker in written:
        assert worker["held_bytes"] < most_held * 2 * size
        assert worker["fetched_bytes"] < (most_held + 0.1) * delta
        assert worker["changes"] is None if reason else 0 < worker["changes"] < 0.008 * size
    save_file(weights, shutil.copytree(base, tmp_path / "trained") / "model.safetensors")
    workers.call("load", tmp_path / "trained", options, free_port())
    assert original != followed == state()
