"""What a run chooses where its config is silent, and where it starts from."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from commands import fail, succeed
from noria.config import defaults, options
from noria.config.file import make_config
from noria.config.settings import Config
from noria.learners.choice import choose_learner
from noria.run.start import prepare
from noria.store.hub import ModelFiles
from noria.task.task import Given
from runs import ROWS, lower_half, read_metrics, settings, write_run
from safetensors.torch import load_file
from tiny import assert_same, load, make_adapter, make_model, make_tokenizer

import noria
from noria import _core, engine

BARE = {"model": "model", "output_dir": "out", "max_steps": 2, "device": "cpu"}


@pytest.mark.parametrize(
    ("changes", "width", "context", "rate", "length"),
    [
        ({}, 576, 8192, 3e-4, 512),
        ({}, 64, 300, 3e-4, 150),
        ({"device": "cuda"}, 4096, 32768, 4.2e-5, 2048),
        ({"replicas": ["http://127.0.0.1:1"], "lora_alpha": 64}, 576, 8192, 7.5e-5, 2048),
        ({"use_peft": False, "max_episode_tokens": 200}, 576, 8192, 3e-5, 100),
        ({"learning_rate": 3e-4, "max_completion_length": 2048}, 4096, 300, None, None),
    ],
)
def test_the_rate_and_the_length_follow_the_model_and_the_machine(changes, width, context, rate, length):
    chosen = defaults.fitted_defaults(make_config(BARE | changes), width, context)
    assert (chosen.get("learning_rate"), chosen.get("max_completion_length")) == (rate, length)


@pytest.mark.parametrize(
    ("changes", "staleness"),
    [({}, 1), ({"device": "cuda"}, 4), ({"replicas": ["http://127.0.0.1:1"]}, 4), ({"max_staleness": 4}, 4)],
)
def test_replicas_that_share_the_trainers_cores_stay_one_version_behind(changes, staleness):
    config = make_config(BARE | changes)
    assert config.model_copy(update=defaults.fitted_defaults(config, 576, 8192)).max_staleness == staleness


def test_a_run_that_recorded_no_scale_goes_on_as_plain_grpo():
    config = make_config(BARE)
    assert defaults.inherited_values(config, {}, {})["scale_rewards"] == "group"
    assert defaults.inherited_values(config, defaults.to_record(config), {})["scale_rewards"] == "mean"


@pytest.mark.parametrize(
    ("changes", "samples"),
    [
        ({}, 128),
        ({"num_generations": 6}, 126),
        ({"num_generations": 200}, 200),
        ({"gradient_accumulation_steps": 4}, 32),
    ],
)
def test_the_default_batch_is_whole_groups(changes, samples):
    assert make_config(BARE | changes).samples_per_step == samples


@pytest.mark.parametrize(("rows", "samples", "steps"), [(4, 8, 12), (100, 56, 43), (10_000, 128, 1875)])
def test_little_data_gets_smaller_steps_rather_than_few(rows, samples, steps):
    chosen = defaults.steps_from_epochs(make_config(BARE | {"max_steps": -1, "num_train_epochs": 3}), rows)
    assert chosen == {"per_device_train_batch_size": samples, "max_steps": steps}


@pytest.mark.parametrize(
    ("changes", "warmup"),
    [
        ({"max_steps": 7}, 0),
        ({"max_steps": 24}, 3),
        ({"max_steps": 900}, 5),
        ({"max_steps": 900, "learning_rate": 1}, None),
    ],
)
def test_the_default_rate_comes_with_a_warm_up(changes, warmup):
    assert defaults.fitted_defaults(make_config(BARE | changes), 576, 8192).get("warmup_steps") == warmup


def test_a_resumed_run_keeps_the_values_that_it_started_with(tiny, tmp_path, monkeypatch):
    config = {"model": str(tiny), "output_dir": tmp_path / "first", "bucket": str(tmp_path / "bucket"), "max_steps": 1}
    config |= {"device": "cpu", "use_peft": False}
    noria.train(config | {"max_completion_length": 3}, dataset=ROWS, reward_funcs=lower_half)
    monkeypatch.setattr(defaults, "_FULL_RATE", 1.0)

    def resumed(**changes):
        elsewhere = make_config(config | {"output_dir": tmp_path / "second"} | changes)
        chosen = prepare(elsewhere, Given(ROWS, reward_funcs=lower_half), True, None).inputs.config
        return chosen.learning_rate, chosen.max_completion_length, chosen.samples_per_step

    assert resumed() == (3e-5, 3, 128)
    assert resumed(learning_rate=0.5) == (0.5, 3, 128)
    assert resumed(bucket=str(tmp_path / "empty")) == (1.0, 256, 128)


def test_every_key_reaches_the_core_or_is_read_by_name():
    config = make_config(BARE)
    trainer = options.trainer_options(config)
    structs = [trainer, trainer.model, trainer.loss, trainer.optimizer, trainer.lora, _core.RolloutOptions()]
    structs += [_core.WeightPublisherOptions(), _core.CheckpointOptions()]
    members = {name for struct in structs for name in vars(type(struct))}
    source = "".join(file.read_text() for file in Path(noria.__file__).parent.rglob("*.py"))
    unread = {key for key in Config.model_fields.keys() - members if not re.search(rf"(config|self)\.{key}\b", source)}
    assert not unread


def test_auto_takes_the_native_learner_only_where_that_will_do(tiny, tmp_path, monkeypatch):
    def choice(folder=tiny, adapter=None, ranks=1, **changes):
        return choose_learner(make_config(BARE | changes), ModelFiles("name", folder, adapter), ranks)

    dynamic = make_model(tmp_path / "dynamic", "qwen3", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    dora = make_adapter(tiny, tmp_path / "dora", use_dora=True)
    assert choice() == choice(adapter=make_adapter(tiny, tmp_path / "plain")) == ("native", None)
    for reason, arguments in {
        "dynamic": {"folder": dynamic},
        "use_dora": {"adapter": dora},
        "embed_tokens": {"lora_target_modules": ["embed_tokens"]},
        "bitsandbytes": {"load_in_4bit": True},
        "no kernels for mps": {"device": "mps"},
    }.items():
        learner, obstacle = choice(**arguments)
        assert learner == "transformers" and reason in obstacle
    with pytest.raises(noria.BadInput, match=r"native learner cannot train.*use_dora"):
        choice(adapter=dora, trainer="native")

    monkeypatch.setattr(engine, "memory_of", lambda _: SimpleNamespace(total=15 * _core.weights_size(tiny)[0]))
    learners = [choice(**case)[0] for case in ({}, {"use_peft": False}, {"use_peft": False, "ranks": 4})]
    assert learners == ["native", "transformers", "native"]


def test_an_adapter_as_model_trains_on_and_its_result_loads_on_the_original_base(tiny, tmp_path):
    start = make_adapter(tiny, tmp_path / "start", target_modules=["q_proj", "down_proj"])
    tokenizer = make_tokenizer()
    tokenizer.chat_template += "its own"
    tokenizer.save_pretrained(start)
    config = settings(start, tmp_path / "out", max_steps=2, max_staleness=0, beta=0.1, learning_rate=1e-4)
    result = noria.train(config, dataset=ROWS, eval_dataset=ROWS[:4], reward_funcs=lower_half)

    first = read_metrics(tmp_path / "out")[0]
    # The replica sampled with the adapter, which is also the reference.
    assert first["ratio"] == pytest.approx(1, abs=1e-5) and first["reference_kl"] == pytest.approx(0, abs=1e-9)
    assert json.loads((result / "adapter_config.json").read_text())["base_model_name_or_path"] == str(tiny)
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (start, result))
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 1e-3
    tokens = torch.arange(9)[None]
    assert_same(load(tiny, result)(tokens).logits, load(tiny, start)(tokens).logits, 0.05)
    noria.train(config | {"max_steps": 3}, dataset=ROWS, reward_funcs=lower_half, resume=True)
    succeed("pull", tmp_path / "out/bucket", "--merge", "-o", tmp_path / "merged")
    assert (tmp_path / "merged/chat_template.jinja").read_text() == tokenizer.chat_template

    for change, message in {"lora_r=16": "the adapter .* has 4", "use_peft=false": "merge it first"}.items():
        assert re.search(message, fail(2, "train", write_run(tmp_path, start, output_dir="new"), "--set", change))


def test_an_adapter_beside_the_weights_is_refused(tiny, tmp_path):
    both = make_adapter(tiny, shutil.copytree(tiny, tmp_path / "both"))
    assert "both a model and an adapter" in fail(2, "train", write_run(tmp_path, both), "--dry-run")


@pytest.mark.parametrize("use_peft", [True, False])
def test_a_model_with_only_pickled_weights_trains_and_is_pulled(tiny, tmp_path, monkeypatch, use_peft):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(tiny, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "no pytorch_model.bin" in fail(2, "train", write_run(tmp_path, folder), "--dry-run")
    torch.save(load(tiny).state_dict(), folder / "pytorch_model.bin")
    succeed("train", write_run(tmp_path, folder, use_peft=use_peft, learning_rate=0, max_steps=1))
    succeed("pull", tmp_path / "out/bucket", "--merge", "-o", tmp_path / "pulled")
    tokens = torch.arange(9)[None]
    assert_same(load(tmp_path / "pulled")(tokens).logits, load(tiny)(tokens).logits)
