"""`make bench-gpu`, at a size that any device can take."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from noria.check import roles, training_speed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a benchmark in this process, which has transformers loaded already, and returns its JSON."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.chdir(tmp_path)

    def run(name, *flags):
        common = ["--small", "--device", DEVICE, "--model-dir=model", "--json=found.json"]
        monkeypatch.setattr(sys, "argv", [name, *common, *flags])
        importlib.import_module(name).main()
        return json.loads(Path("found.json").read_text())

    return run


TRAIN = "train_on_gpu", "--steps=1", "--token-budgets=160", "--micro-batches=4", "--peak-tflops=1"
DECODE = "decode_on_gpu", "--steps=16", "--batches=3"


def test_both_add_their_ratios_to_one_file(run):
    trained, decoded = run(*TRAIN, "--profile"), run(*DECODE, "--profile")
    sides = trained["token_budgets"]["160"]
    assert trained["profiles"]["160"]["launches_per_layer"] > 0
    assert 0 < decoded["adapter"]["3"]["logprob_error"]["value"] < decoded["adapter"]["3"]["logprob_error"]["limit"]
    assert json.loads(Path("build/bench.json").read_text())["ratios"] == {
        "small_train_mfu_160": sides["noria"]["mfu"],
        "small_train_vs_eager_peft_160": sides["eager"]["step_s"] / sides["noria"]["step_s"],
        "small_decode_base_3": decoded["base"]["3"]["bandwidth_frac"],
        "small_decode_adapter_3": decoded["adapter"]["3"]["bandwidth_frac"],
    }


def test_a_trainer_with_other_gradients_records_no_ratio(run, monkeypatch):
    right = training_speed.Training.gradients
    monkeypatch.setattr(training_speed.Training, "gradients", lambda self: {k: -v for k, v in right(self).items()})
    with pytest.raises(SystemExit, match="the eager peer's gradient differs"):
        run(*TRAIN)
    assert Path("found.json").exists() and not Path("build").exists()


def test_a_replica_that_ignores_the_adapter_records_no_ratio(run, monkeypatch):
    right = roles.Client.sample
    monkeypatch.setattr(roles.Client, "sample", lambda self, prompts, tokens, model: right(self, prompts, tokens))
    with pytest.raises(SystemExit, match=r"^FAILED: adapter, batch 3: logprob_error"):
        run(*DECODE)
    assert not Path("build").exists()
