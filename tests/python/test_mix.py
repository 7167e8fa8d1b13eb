"""Several tasks in one run."""

import collections
import itertools
import json
import statistics
from pathlib import Path

import pytest
from commands import fail, succeed
from noria.config.file import load_config
from noria.launch.user_files import find_user_files
from noria.task.data import Dataset
from noria.task.mix import MixedOrder, MixedRows
from runs import ROWS, lower_half, read_metrics, settings

import noria

SEEN = []


def order_of(weights, seed=1):
    parts = {name: Dataset([{"prompt": f"{name}{i}"} for i in range(5)], name) for name in weights}
    return MixedOrder(MixedRows(parts, weights), seed)


@pytest.mark.parametrize("weights", [{"a": 3, "b": 1}, {"a": 0.1, "b": 0.2, "c": 0.7}, {"a": 1, "b": 1, "c": 250}])
def test_every_stretch_has_the_shares_and_each_part_its_own_epochs(weights):
    order = order_of(weights)
    drawn = [order[number] for number in range(1600)]
    for name, weight in weights.items():
        counts = itertools.accumulate(example.part == name for example in drawn)
        share = weight / sum(weights.values())
        assert all(abs(count - share * (number + 1)) < 1.5 for number, count in enumerate(counts))
        own = [example.prompt for example in drawn if example.part == name]
        assert all(len(set(own[start : start + 5])) == 5 for start in range(0, len(own) - 4, 5)) and len(own) > 5
    # As after a resume, and with the tables in another order.
    again = order_of(dict(reversed(weights.items())))
    assert [again[number] for number in (1234, 7, 1599)] == [drawn[1234], drawn[7], drawn[1599]]
    assert order[10**12].part in weights


class Echo:
    def reset(self, **_):
        self.heard = 0
        return "Speak."

    def say(self, text):
        self.heard += 1
        return "Again." if self.heard < 2 else None

    def get_reward(self):
        return 10 + self.heard


class Broken(Echo):
    def reset(self, **_):
        raise RuntimeError("no server")


def recording(prompts, completions, **_):
    SEEN.append((prompts[0], completions[0]))
    return [5] * len(prompts)


RUN = f"""
model = "{{model}}"
output_dir = "out"
device = "cpu"
threads = 1
max_steps = 2
max_staleness = 0
num_generations = 2
per_device_train_batch_size = 8
max_completion_length = 4
reward_funcs = ["{Path(__file__).with_name("runs.py")}:lower_half"]

[mix.letters]
weight = 2
dataset = "letters.jsonl"
eval_dataset = "letters.jsonl"

[mix.words]
dataset = "words.csv"
eval_dataset = "words.csv"
reward_funcs = ["{__file__}:recording"]

[mix.game]
environment_factory = "{__file__}:Echo"
reply_tool = "say"
reward_funcs = []
"""


@pytest.fixture
def run(tiny, tmp_path):
    (tmp_path / "letters.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[:6]))
    (tmp_path / "words.csv").write_text("prompt\none\ntwo\n")
    (tmp_path / "run.toml").write_text(RUN.format(model=tiny))
    return tmp_path / "run.toml"


def test_datasets_and_an_environment_have_their_own_rewards_and_figures(run):
    succeed("train", run)
    steps = read_metrics(run.parent / "out")
    assert len(steps) == 2
    for step in steps:
        assert [step[f"mix/{name}/share"] for name in ("letters", "words", "game")] == [0.5, 0.25, 0.25]
        assert step["mix/words/reward"] == step["rewards/words/recording"] == 5
        assert step["mix/game/reward"] == step["rewards/game/Echo"] == 12 and step["rollout/turns_mean"] == 2
        assert step["mix/letters/reward"] == pytest.approx(step["rewards/letters/lower_half"])
        assert step["reward"] == pytest.approx(step["mix/letters/reward"] / 2 + 17 / 4)
        assert step["ratio"] == pytest.approx(1, abs=1e-5)
    last = read_metrics(run.parent / "out", "eval/reward")[-1]
    assert (last["eval/mix/letters/prompts"], last["eval/mix/words/prompts"], last["eval/mix/words/reward"]) == (
        6,
        2,
        5,
    )
    assert last["eval/reward"] == pytest.approx(statistics.fmean([last["eval/mix/letters/reward"]] * 6 + [5] * 2))

    parts = json.loads(succeed("eval", run, "--json"))["mix"]
    assert {name: part["reward"]["mean"] for name, part in parts.items()} == pytest.approx(
        {"letters": last["eval/mix/letters/reward"], "words": 5}
    )
    assert "1/2 from letters" in fail(2, "train", run, "--resume", "--set=mix.words.weight=2")


def test_a_resumed_mix_goes_on_with_the_prompts_that_are_due(tiny, tmp_path):
    rows = {name: [{"prompt": f"{name}{i}"} for i in range(9)] for name in "ab"}
    mix = {"a": {"weight": 3}, "b": {}, "game": {"environment_factory": f"{__file__}:Echo", "reply_tool": "say"}}
    config = settings(tiny, tmp_path, mix=mix, num_generations=2, per_device_train_batch_size=10, max_staleness=0)
    SEEN.clear()
    for steps in (1, 3):
        noria.train(config | {"max_steps": steps}, dataset=rows, reward_funcs=recording, resume=True)
    # Beside an environment too, a text prompt stays text, and so does its completion.
    plain = [prompt for prompt, completion in SEEN if isinstance(prompt, str) and isinstance(completion, str)]
    assert len(SEEN) == 15 and len(set(plain)) == 12
    assert collections.Counter(prompt[0] for prompt in plain) == {"a": 9, "b": 3}


def test_a_part_whose_episodes_all_fail_ends_the_run(tiny, tmp_path):
    mix = {"a": {}, "game": {"environment_factory": f"{__file__}:Broken", "reply_tool": "say", "reward_funcs": []}}
    config = settings(tiny, tmp_path, mix=mix, max_steps=50)
    with pytest.raises(noria.Error, match=r"have all failed: mix\.game.*no server"):
        noria.train(config, dataset={"a": ROWS}, reward_funcs=lower_half)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("mix.words.weight=0", "mix.words: weight = 0"),
        ("mix.words.learning_rate=1", "mix.words: learning_rate is the whole run's"),
        ("mix.words.datset=x", "mix.words: unknown key 'datset' (did you mean 'dataset'?)"),
        ("mix.a b.weight=1", "a name has only letters"),
        ("mix.more.weight=1", "mix.more: dataset is required"),
        ("mix.words.prompt_column=text", "mix.words: "),
        ("dataset=words.csv", "belong in its tables"),
        ("max_steps.x=1", "max_steps is not a table"),
    ],
)
def test_bad_settings_name_their_table(run, change, message):
    assert message in fail(2, "train", run, "--dry-run", f"--set={change}")


def test_a_launch_ships_every_parts_files_and_points_the_tables_at_them(run, monkeypatch):
    config = load_config(run)
    shipment = find_user_files(run, config, with_data=True)
    assert {"letters.jsonl", "words.csv", "test_mix.py", "runs.py"} <= {file.name for file in shipment.files.values()}
    assert "mix.words.dataset=./words.csv" in shipment.overrides
    monkeypatch.chdir(run.parent)
    assert load_config(run, shipment.overrides).mix == config.mix
