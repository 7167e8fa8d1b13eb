"""Each example script runs on TRL, and on Noria with only its import changed, and both leave the same things."""

import copy
import dataclasses
import inspect
import json
import re
import runpy
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl
from call_models import tokenizer_of
from noria.config.trl_keys import SCRIPT_ARGUMENTS
from noria.grpo.translation import length_of, translate
from tiny import QUICKSTART_MODEL, load, make_model, make_reward_model

import noria

ROOT = Path(__file__).parents[2]
IMPORT = "from {} import GRPOConfig, GRPOTrainer"
# These need a pass over tokens that do not train, or the extremes of micro-batches.
NOT_LOGGED = r"(eval_)?(entropy|clip_ratio/.*)|eval_(kl|num_tokens)"


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    tokenizer = tokenizer_of("qwen3")
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 2048}
    tokenizer.save_pretrained(make_model(folder / "caller", "qwen3", **sizes))
    (folder / "snips.jsonl").write_text('{"text": "Play jazz", "label": "music"}\n' * 8)
    return {
        "caller": folder / "caller",
        "data": folder / "snips.jsonl",
        "judge": make_reward_model(folder / "judge", tiny),
    }


def run_script(name, package, folder, monkeypatch):
    source = (ROOT / f"examples/trl/{name}.py").read_text()
    assert source.count(IMPORT.format("noria")) == source.count("noria") == 1
    folder.mkdir()
    monkeypatch.chdir(folder)
    (folder / "script.py").write_text(source.replace(IMPORT.format("noria"), IMPORT.format(package)))
    trainer = runpy.run_path("script.py", run_name="__main__")["trainer"]
    assert type(trainer).__module__.startswith(package)
    return trainer


def files_of(folder):
    return {path.name for path in folder.iterdir() if not path.name.startswith("_")}


@pytest.mark.parametrize("name", ["plain", "lora", "reward_model", "tools", "callbacks"])
def test_a_script_leaves_what_it_does_on_trl(name, tiny, models, tmp_path, monkeypatch):
    base = models["caller"] if name == "tools" else tiny
    for variable, value in {"MODEL": base, "REWARD_MODEL": models["judge"], "DATA": models["data"], "STEPS": 2}.items():
        monkeypatch.setenv(variable, str(value))
    theirs, ours = (run_script(name, package, tmp_path / package, monkeypatch) for package in ("trl", "noria"))

    for key in ("global_step", "max_steps", "epoch", "num_train_epochs" if name != "reward_model" else "max_steps"):
        assert getattr(ours.state, key) == getattr(theirs.state, key)
    for our, their in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        assert [key for key in their if key not in our and not re.fullmatch(NOT_LOGGED, key)] == []
        for key in {"step", "epoch", "learning_rate"} & their.keys():
            assert our[key] == pytest.approx(their[key], rel=1e-6)

    output = tmp_path / "noria/runs" / name
    assert files_of(output) | {"README.md"} == files_of(tmp_path / "trl/runs" / name)
    saved = load(base, output) if name in ("lora", "tools") else load(output)
    tokens = torch.arange(3, 20)[None]
    torch.testing.assert_close(saved(tokens).logits, ours.model(tokens).logits, rtol=0, atol=1e-4)
    if name == "callbacks":
        assert torch.equal(load(ours.state.best_model_checkpoint).lm_head.weight, saved.lm_head.weight)
        saved = load(output / "checkpoint-8")
    if name == "reward_model":
        table = datasets.Dataset.from_parquet(str(output / "completions/completions_00004.parquet"))
        assert len(set(table["judge"])) == 8
        assert table.column_names == ["step", "prompt", "completion", "judge", "ends_a_sentence", "advantage"]
    # A random model names no intent, and so has nothing to learn from.
    assert name == "lora" or not torch.equal(saved(tokens).logits, load(base)(tokens).logits)


def test_the_manual_works_as_written(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trl-scripts.md").read_text(), re.DOTALL)
    exec(program.replace(QUICKSTART_MODEL, str(tiny)), {})
    assert not torch.equal(load("runs/short").lm_head.weight, load(tiny).lm_head.weight)


def test_the_table_has_each_argument_of_the_installed_trl_once():
    listed = [key for use in SCRIPT_ARGUMENTS for key in use.keys.split()]
    assert sorted(listed) == sorted(field.name for field in dataclasses.fields(trl.GRPOConfig) if field.init)
    page = (ROOT / "docs/trl-scripts.md").read_text()
    assert page == runpy.run_path(ROOT / "scripts/trl_reference.py")["render"](), "run make format"
    arguments = list(inspect.signature(trl.GRPOTrainer).parameters)
    assert list(inspect.signature(noria.GRPOTrainer).parameters) == arguments
    assert [name for name in arguments if f"`{name}`" not in page] == ["args"]


def test_the_defaults_are_trls():
    ours, theirs = ({f.name: f.default for f in dataclasses.fields(each.GRPOConfig)} for each in (noria, trl))
    assert {key: value for key, value in ours.items() if key not in ("max_staleness", "noria_kwargs")} == theirs
    config = translate(noria.GRPOConfig("out"), Path("model"), False, 10)
    assert (config.learning_rate, config.lr_scheduler_type, config.warmup_steps) == (1e-6, "linear", 0)
    assert (config.samples_per_step, config.max_completion_length, config.unbiased_reward_std) == (8, 512, True)


@pytest.mark.parametrize(
    "use", [use for use in SCRIPT_ARGUMENTS if use.kind == "refused"], ids=lambda use: use.keys[:20]
)
def test_a_refused_argument_says_what_to_do_instead(use):
    for key in use.keys.split():
        with pytest.raises(noria.BadInput, match=f"{key} is not supported; .*(remove|use|reward)"):
            noria.GRPOConfig("out", **{key: 2})


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"loss_type": "sapo"}, "use one of dapo"),
        ({"loss_type": "bnpo", "gradient_accumulation_steps": 2}, "use one of dapo"),
        ({"scale_rewards": "batch"}, "use 'group'"),
        ({"lr_scheduler_type": "polynomial"}, "use linear"),
        ({"optim": "sgd"}, "use adamw_torch"),
        ({"per_device_train_batch_size": 4, "generation_batch_size": 8}, "raise gradient_accumulation_steps"),
        ({"generation_kwargs": {"num_beams": 2}}, "not 'num_beams'"),
        ({"metric_for_best_model": "loss", "beta": 0.1}, "eval_reward"),
        ({"noria_kwargs": {"beta": 1}}, "cannot set beta"),
    ],
    ids=str,
)
def test_a_value_that_would_change_the_objective_is_refused_before_the_model_loads(arguments, advice):
    with pytest.raises(noria.BadInput, match=advice):
        noria.GRPOTrainer("/no/model", len, noria.GRPOConfig("out", **arguments), [{"prompt": "a"}])


def test_honoured_arguments_reach_the_run():
    same = {"temperature": 0.7, "beta": 0.1, "epsilon": 0.1, "epsilon_high": 0.3, "weight_decay": 0.1, "seed": 3}
    same |= {"loss_type": "dr_grpo", "adam_beta2": 0.9, "max_grad_norm": 0.5, "mask_truncated_completions": True}
    same |= {"importance_sampling_level": "sequence", "max_staleness": 3, "use_bias_correction_kl": False}
    same |= {"top_p": 0.9, "top_k": 20, "min_p": 0.05}
    others = {"warmup_steps": 0.25, "scale_rewards": False, "gradient_accumulation_steps": 3}
    args = noria.GRPOConfig("out", generation_kwargs={"eos_token_id": 7}, **same, **others)
    config = translate(args, Path("model"), True, 10)
    assert {key: getattr(config, key) for key in same} == same
    assert (config.warmup_steps, config.scale_rewards, config.samples_per_step) == (3, "none", 24)
    assert config.generation_kwargs.stop_token_ids == [7]
    # transformers' constant schedule has no warm-up.
    args.lr_scheduler_type = "constant"
    assert translate(args, Path("model"), True, 10).warmup_steps == 0


@pytest.mark.parametrize(
    "sizes",
    [
        {"num_train_epochs": 2.5},
        {"gradient_accumulation_steps": 3},
        {"generation_batch_size": 32, "gradient_accumulation_steps": 3},
        {"steps_per_generation": 2, "max_steps": 30},
    ],
    ids=str,
)
def test_steps_and_epochs_follow_trls_arithmetic(sizes, tiny, tmp_path):
    rows = datasets.Dataset.from_dict({"prompt": ["a"] * 23})
    settings = {"output_dir": str(tmp_path), "num_generations": 4, "bf16": False} | sizes
    theirs = trl.GRPOTrainer(str(tiny), len, trl.GRPOConfig(**settings), rows)
    epochs, per_epoch, *_, steps = theirs.set_initial_training_values(theirs.args, theirs.get_train_dataloader())
    length = length_of(noria.GRPOConfig(**settings), rows)
    assert (length.epochs, length.steps_per_epoch, length.max_steps) == (epochs, per_epoch, steps)


def test_the_config_is_read_from_a_command_line_and_survives_a_copy():
    line = "--output_dir out --beta 0.1 --reward_weights 1 2 --max_staleness 0 --bf16 false --noria_kwargs"
    parser = transformers.HfArgumentParser(noria.GRPOConfig)
    (args,) = parser.parse_args_into_dataclasses([*line.split(), '{"replicas": 2}'])
    config = translate(dataclasses.replace(args, seed=1), Path("model"), False, 1)
    assert (config.beta, config.reward_weights, config.max_staleness, config.replicas) == (0.1, [1, 2], 0, 2)
    args.hub_token = "hf_test"
    assert copy.copy(args).hub_token == copy.deepcopy(args).hub_token == "hf_test"
    assert json.loads(args.to_json_string())["generation_batch_size"] == 8
