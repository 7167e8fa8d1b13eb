"""A reasoning-gym task as a name in the config, against the package itself."""

import json
import sys

import pytest
import reasoning_gym
from commands import succeed
from noria.config.file import make_config
from noria.task.parts import open_parts
from noria.task.task import Given
from runs import read_metrics, settings, write_run

import noria

SMALL_SUMS = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}


def task_of(name, **changes):
    config = make_config(settings("unused", "unused", dataset=f"reasoning-gym:{name}") | changes)
    return open_parts(config, Given())[""].task


def questions(rows):
    return [rows[index].columns["question"] for index in range(len(rows))]


def test_no_question_that_is_held_out_is_trained_on_although_the_task_has_few():
    task = task_of("chain_sum", dataset_options=SMALL_SUMS, dataset_size=500, eval_dataset_size=100)
    held_out = [
        entry["question"] for entry in reasoning_gym.create_dataset("chain_sum", seed=0, size=100, **SMALL_SUMS)
    ]
    assert questions(task.held_out) == held_out
    assert task.held_out[0].prompt == [{"role": "user", "content": held_out[0]}]
    training = questions(task.dataset)
    assert len(training) == 500 and len(set(training)) > 80 and not set(training) & set(held_out)

    task = task_of("chain_sum", dataset_options=SMALL_SUMS, eval_dataset_size=5000)
    with pytest.raises(noria.BadInput, match="hardly any questions but the 5000 that are held out"):
        task.dataset[0]


def test_the_reward_is_the_tasks_own_score_of_the_reply_or_its_tagged_answer():
    task = task_of("leg_counting", eval_dataset_size=1, reward_funcs=["exact_match"], reward_weights=[0.5])
    assert [(reward.name, reward.weight) for reward in task.rewards] == [("reasoning_gym", 1), ("exact_match", 0.5)]
    entry = task.held_out[0].columns
    right, wordy = entry["answer"], f"It is {entry['answer']}."
    partial = reasoning_gym.get_score_answer_fn("leg_counting")(wordy, entry)
    cases = {
        f" {right}\n": 1,
        f"<answer>x</answer> No: <answer> {right} </answer>.": 1,
        f"<think>{right}?</think>{wordy}": partial,
        f"<think><answer>{right}</answer>": 0,
        "none": 0,
    }
    scores = task.rewards[0].function(list(cases), **{key: [value] * len(cases) for key, value in entry.items()})
    assert 0 < partial < 1 and scores == list(cases.values())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("chainsum", {}, "did you mean 'chain_sum'"),
        ("chain_sum", {"dataset_options": {"seed": 1}}, "takes min_terms, .* and not 'seed'"),
        ("chain_sum", {"dataset_options": {"min_terms": 0}}, "min_terms must be positive"),
        ("chain_sum", {"eval_dataset": "rows.csv"}, "held-out rows of its own"),
        ("chain_sum", {"dataset": "rows.csv", "dataset_options": SMALL_SUMS}, "dataset_options needs"),
    ],
)
def test_bad_settings(name, changes, message):
    with pytest.raises(noria.BadInput, match=message):
        task_of(name, **changes)


def test_without_the_package_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym.factory", None)
    with pytest.raises(noria.BadInput, match=r"noria\[reasoning-gym\]"):
        task_of("chain_sum")


def test_a_run_is_evaluated_and_resumes_only_with_the_same_options(tiny, tmp_path):
    changes = {"dataset": "reasoning-gym:chain_sum", "eval_dataset_size": 7, "max_steps": 1, "reward_funcs": []}
    run = write_run(tmp_path, tiny, **changes)
    succeed("train", run, "--set=dataset_options.max_terms=3")
    assert "rewards/reasoning_gym" in read_metrics(tmp_path / "out")[0]
    assert [record["eval/prompts"] for record in read_metrics(tmp_path / "out", "eval/reward")] == [7, 7]
    assert json.loads(succeed("eval", run, "--json"))["prompts"] == 7
    succeed("train", run, "--set=dataset_options.max_terms=3", "--resume", "--dry-run")
    with pytest.raises(noria.BadInput, match="max_terms"):
        noria.train(run, resume=True)
