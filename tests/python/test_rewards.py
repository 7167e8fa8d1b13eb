import asyncio
import contextlib
import functools
import math

import numpy
import pytest
import torch
import trl.rewards
from noria.task.data import Example
from noria.task.rewards import Answers, name_rewards
from noria.task.scoring import Scorer

import noria

CHAT = [{"role": "user", "content": "q"}]
ANSWERS = Answers(Example("rows.jsonl, line 3", CHAT, {"answer": "007"}), [[1], [2, 3], [4]], ["a", "b", "c"])


def score(*functions, groups=(ANSWERS,)):
    with contextlib.closing(Scorer(name_rewards(functions), 60)) as scorer:
        return scorer.score_all(groups)


def test_functions_get_trls_keywords_and_their_own_copy():
    seen = []

    def vandal(trainer_state, log_metric, log_extra, **keywords):
        seen.append(repr(keywords))
        keywords["prompts"][0].clear()
        return [0, 0, 0]

    score(vandal, vandal)
    completions = [[{"role": "assistant", "content": text}] for text in "abc"]
    expected = {
        "answer": ["007"] * 3,
        "prompts": [CHAT] * 3,
        "completions": completions,
        "completion_ids": [[1], [2, 3], [4]],
    }
    assert seen == [repr(expected)] * 2


def test_a_groups_entries_are_separate_objects():
    def extend(prompts, completions):
        for prompt, completion in zip(prompts, completions, strict=True):
            prompt += completion
        return list(map(len, prompts))

    assert score(extend)[0].totals == [2, 2, 2]


def test_trls_own_rewards_work_with_what_they_log():
    texts = [r"$\boxed{7}$", r"$\boxed{5}$"]
    answers = Answers(Example("row", CHAT, {"Solution": "$7$"}), [[1], [2]], texts)
    (scores,) = score(trl.rewards.accuracy_reward, groups=[answers])
    assert scores.totals == [1, 0] and scores.extra_of(1)["extra"]["solution"] == "$7$"


def test_scores_add_up_and_skip_none():
    async def later(**_):
        await asyncio.sleep(0)
        return numpy.array([0.5, math.nan, math.nan])

    (scores,) = score(
        lambda **_: [True, None, None], lambda **_: torch.tensor([1.0, 2.0, math.nan]), functools.partial(later)
    )
    assert list(scores.by_function) == ["lambda", "lambda_2", "later"]
    assert scores.totals == pytest.approx([2.5, 2.0, math.nan], nan_ok=True)


def test_async_rewards_of_different_groups_overlap():
    barrier = asyncio.Barrier(50)

    async def together(**_):
        await asyncio.wait_for(barrier.wait(), 30)
        return [1, 1, 1]

    assert [scores.totals for scores in score(together, groups=[ANSWERS] * 100)] == [[1, 1, 1]] * 100


async def fails_later(**_):
    raise KeyError("solution")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda **_: 1 / 0, r"lambda raised ZeroDivisionError: .*test_rewards.py, line \d+. on rows.jsonl, line 3"),
        (fails_later, "fails_later raised KeyError: 'solution'"),
        (lambda **_: [1, 2], "3 completions it returned 2 values"),
        (lambda **_: 1.0, "returned 1.0"),
        (lambda **_: "123", "returned '123'"),
        (lambda **_: {0: 1, 1: 1, 2: 1}, "returned {0: 1"),
        (lambda **_: [1, math.inf, 0], "finite"),
    ],
)
def test_a_broken_reward_is_named(function, message):
    with pytest.raises(noria.Error, match=message):
        score(function)
