"""Reward models, against transformers on one text at a time."""

import asyncio
import itertools
import json
import threading

import pytest
import transformers
from noria.config.file import load_config, make_config
from noria.task.reward_models import RewardModel
from runs import ROWS, settings, write_run
from tiny import make_reward_model, make_tokenizer

import noria


@pytest.fixture(scope="module")
def judge(tiny, tmp_path_factory):
    return make_reward_model(tmp_path_factory.mktemp("models") / "judge", tiny)


def score(folder, text):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, pad_token_id=0)
    return pytest.approx(model(**make_tokenizer()(text, return_tensors="pt")).logits.item(), abs=1e-4)


def test_waiting_groups_are_one_batch_off_the_main_thread_and_a_bad_one_fails_alone(judge):
    model, passes = transformers.AutoModelForSequenceClassification.from_pretrained(judge), []
    entered, released = threading.Event(), threading.Event()

    def watch(_model, _arguments, keywords):
        passes.append((len(keywords["input_ids"]), threading.current_thread() is threading.main_thread()))
        entered.set()
        assert released.wait(60)
        if keywords["input_ids"].shape[1] > 100:
            raise IndexError("too long")

    async def behind_another_call(*groups):
        entered.clear(), released.clear()
        first = reward(["a"], ["b"])
        assert entered.wait(60)
        calls = [reward(*group) for group in groups]
        released.set()
        return (await asyncio.gather(first, *calls, return_exceptions=True))[1:]

    model.register_forward_pre_hook(watch, with_kwargs=True)
    (reward := RewardModel(model)).load(make_config(settings("model", "out")))
    chat = [[{"role": "user", "content": "Hi"}]], [[{"role": "assistant", "content": "Hello"}]]
    plain, chatted = asyncio.run(behind_another_call((["x", "x"], ["y", "a longer one"]), chat))
    assert plain == [score(judge, "xy"), score(judge, "xa longer one")]
    assert chatted == [score(judge, "Hi<turn>Hello<turn>")]
    assert passes == [(1, False), (3, False)]
    bad, good = asyncio.run(behind_another_call((["x"], ["y" * 200]), (["x"], ["y"])))
    assert isinstance(bad, IndexError) and good == [score(judge, "xy")]


def test_a_config_names_one_by_folder_and_trains_on_an_endless_stream(tiny, judge, tmp_path):
    config = settings(tiny, tmp_path, max_steps=2, reward_funcs=[str(judge)])
    noria.train(config, dataset=itertools.cycle(ROWS), eval_dataset=iter(ROWS[:2]))
    answers = list(map(json.loads, (tmp_path / "eval.jsonl").read_text().splitlines()))
    assert len(answers) == 4 and all(a["reward"] == score(judge, a["prompt"] + a["completion"]) for a in answers)
    assert '"rewards/judge"' in (tmp_path / "metrics.jsonl").read_text()


def test_a_hub_id_is_not_taken_for_a_path(tiny, tmp_path):
    config = load_config(write_run(tmp_path, tiny, reward_funcs=["trl-lib/Qwen2-0.5B-Reward", "lib/rewards.py:f"]))
    assert config.reward_funcs == ["trl-lib/Qwen2-0.5B-Reward", f"{tmp_path}/lib/rewards.py:f"]
