"""Whole runs, with default settings, of families that the C++ engine knows and of others."""

import json

import pytest
import torch
from families import load_family, make_family
from learners import make_learner, save_adapter
from noria.config.file import make_config
from noria.models.description import describe
from noria.store.hub import open_model
from noria.task.starting_point import adapter_settings
from runs import ROWS, lower_half, read_metrics, settings
from tiny import logprobs, make_tokenizer

import noria

FAMILIES = [
    *("gpt2", "gpt_neox", "bloom", "mistral", "gemma2", "gemma3", "gemma3_multimodal", "qwen3_moe", "granitemoe"),
    *("gpt_oss", "deepseek_v3", "qwen3_5_multimodal", "bamba"),
]


def assert_on_policy(out):
    records = read_metrics(out)
    assert [record["grad_norm"] > 0 for record in records] == [True] * 4
    for record in records:
        assert record["ratio"] == pytest.approx(1, abs=1e-4)
        # Half the mean square of the log ratio, in which errors cannot cancel.
        assert record["kl"] < 1e-8


@pytest.mark.filterwarnings("error:Found .* adapter keys")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_on_policy_and_peft_loads_the_result(tmp_path, family):
    model = make_family(tmp_path / "model", family)
    config = settings(model, tmp_path / "out", max_staleness=0, max_completion_length=8, per_device_train_batch_size=16)
    adapter = noria.train(config, dataset=ROWS, reward_funcs=lower_half)
    assert_on_policy(tmp_path / "out")
    with torch.no_grad():
        before, after = (logprobs(load_family(model, each), [1, 2, 3], [4, 5, 6]) for each in (None, adapter))
    assert (after - before).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "changes"), [("gemma3_multimodal", {"use_peft": False}), ("mistral", {"load_in_4bit": True})]
)
def test_the_replica_serves_what_is_trained_in_full_and_on_a_4bit_base(tmp_path, family, changes):
    model = make_family(tmp_path / "model", family, torch.bfloat16)
    noria.train(settings(model, tmp_path / "out", max_staleness=0, **changes), dataset=ROWS, reward_funcs=lower_half)
    assert_on_policy(tmp_path / "out")


def test_an_adapter_keeps_its_4bit_base_as_the_model_of_a_run(tiny, tmp_path):
    adapter = save_adapter(make_learner(tiny, load_in_4bit=True), tmp_path / "adapter")
    for changes, expected in (({}, True), ({"load_in_4bit": False}, False)):
        config = make_config(settings(adapter, tmp_path / "out", **changes))
        assert adapter_settings(config, open_model(str(adapter)), describe(tiny))["load_in_4bit"] is expected


def test_a_family_that_cannot_work_is_refused_before_the_run_starts(tmp_path):
    make_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "t5"}))
    with pytest.raises(noria.Error, match="t5 model, which is an encoder-decoder"):
        noria.train(settings(tmp_path / "model", tmp_path / "out"), dataset=ROWS, reward_funcs=lower_half)
    assert not (tmp_path / "out").exists()
