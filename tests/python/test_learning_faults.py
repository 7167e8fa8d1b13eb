"""Each fault of learning is brought about in a real run, and healthy runs get no warning."""

import json
import random
import re

import pytest
from clients import replica
from commands import succeed
from noria.config.file import make_config
from runs import ROWS, lower_half, pasted, settings

import noria

# Nothing in these prompts tells which half is right.
UNLEARNABLE = [{"prompt": f"{i} z", "letter": "xy"[i % 2]} for i in range(200)]


def low(completion_ids, **_):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]


def high(completion_ids, **_):
    return [1 - share for share in low(completion_ids)]


def first_is_low(completion_ids, **_):
    return [float(ids[0] < 130) for ids in completion_ids]


def first_is_right(completion_ids, letter, **_):
    return [float((ids[0] < 130) == (asked == "x")) for ids, asked in zip(completion_ids, letter, strict=True)]


def lottery(completion_ids, prompts, **_):
    return [random.Random(f"{prompt}{ids}").random() for prompt, ids in zip(prompts, completion_ids, strict=True)]


def never(completions, **_):
    return [0.0] * len(completions)


def finished(completion_ids, **_):
    return [float(ids[-1] == 0) for ids in completion_ids]


def small_on_most_rows(completion_ids, prompts, **_):
    """Half the rows cannot be won."""
    return [
        (1 - sum(ids) / 259 / len(ids)) * (int(p.split()[0]) % 2)
        for p, ids in zip(prompts, completion_ids, strict=True)
    ]


FAULTS = {
    # No prompt comes twice, so its lucky answers cannot be learnt.
    "no_gain": {"rewards": [lottery], "rows": UNLEARNABLE},
    "rate_too_low": {"learning_rate": 1e-7},
    "rate_too_high": {"learning_rate": 3.0},
    "entropy_collapse": {
        "rewards": [first_is_right],
        "rows": UNLEARNABLE,
        "use_peft": False,
        "learning_rate": 0.05,
        "scale_rewards": "group",
        "max_completion_length": 1,
        "max_steps": 60,
    },
    "truncation": {"rewards": [finished], "max_completion_length": 2, "learning_rate": 1e-3},
    "no_signal": {"rewards": [never]},
    "reward_conflict": {"rewards": [low, high], "reward_weights": [1.0, 0.25]},
    "overfitting": {"rows": UNLEARNABLE[::2], "held_out": UNLEARNABLE, "eval_steps": 30, "max_steps": 70},
}
HEALTHY = {
    "with held-out rows": {"rewards": [low], "held_out": ROWS, "eval_steps": 10, "max_steps": 60},
    "at the top for most of its steps": {
        "rewards": [first_is_low],
        "max_completion_length": 1,
        "max_steps": 80,
        "learning_rate": 0.03,
    },
    "with a penalty that falls": {"rewards": [low, high, first_is_low], "reward_weights": [1.0, -0.5, 0.5], "seed": 1},
    "with prompts that differ widely": {
        "rewards": [small_on_most_rows],
        "seed": 2,
        "max_steps": 80,
        "per_device_train_batch_size": 64,
    },
    "on every weight": {"use_peft": False, "learning_rate": 0.005, "seed": 3, "max_steps": 80},
}


@pytest.fixture
def train(tiny, tmp_path, capsys):
    def run(rewards=(lower_half,), rows=ROWS, held_out=None, **changes):
        """The config, what the run printed, and the doctor's verdict."""
        bucket, folder = str(tmp_path / "bucket"), tmp_path / "run"
        with replica(tiny, text=True, bucket=bucket, served_model_name=str(tiny)) as server:
            config = settings(tiny, folder, max_steps=40, max_staleness=0, bucket=bucket, replicas=[server.url])
            noria.train(config | changes, dataset=rows, eval_dataset=held_out, reward_funcs=list(rewards))
        return config | changes, capsys.readouterr().out, json.loads(succeed("doctor", folder, "--json"))

    return run


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_once_during_the_run_and_again_at_its_end(train, name):
    config, printed, verdict = train(**FAULTS[name])
    found = {fault["name"]: fault for fault in verdict["faults"]}
    assert name in found
    # These models seldom end an answer, and a collapse may come within the first updates.
    follows = {"entropy_collapse": {"rate_too_high"}, "truncation": {"no_signal", "no_gain"}}
    assert found.keys() <= {name, "truncation", *follows.get(name, ())}

    during, closing = printed.split(f"step {config['max_steps']}/")
    assert re.findall(r"warning at step \d+ \((\w+)\)", during).count(name) == 1
    assert found[name]["text"] in " ".join(closing.split())
    for fault in found.values():
        assert pasted(fault["text"]) == fault["settings"] != {}
        assert make_config(config | fault["settings"]) != make_config(config)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_gets_no_warning(train, name):
    _, printed, verdict = train(**HEALTHY[name])
    assert (verdict["faults"], verdict["warnings"], verdict["learning"]) == ([], [], None)
    assert "warning" not in printed


def test_the_step_line_and_the_report_show_each_reward_and_the_rows_columns(train, tmp_path):
    _, printed, _ = train(rewards=[low, lower_half], max_steps=2)
    line = re.search("step 2/2.*", printed)[0]
    record = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    for shown, metric in [
        ("(low", "rewards/low"),
        ("lower_half", "rewards/lower_half"),
        *[(m, m) for m in ("entropy", "kl", "grad_norm")],
    ]:
        assert float(re.search(rf"{re.escape(shown)} ([-+.\de]+)", line)[1]) == pytest.approx(record[metric], rel=0.06)
    assert f"truncated {record['completions/clipped_ratio']:.0%}" in line

    succeed("report", tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    for title in ("Each reward", "Truncation and signal", "Entropy", "KL", "Gradient norm"):
        assert f'data-title="{title}"' in page
    assert re.search(r'"prompt">\d+ ([xy])</pre>\s*<dl[^>]*>\s*<div><dt>letter</dt><dd>\1</dd>', page)
    assert "<dt>lower_half</dt>" in page
