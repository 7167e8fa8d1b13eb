"""The built-in rewards judge the reply, by the answer's value."""

import math
from decimal import Decimal

import numpy
import pytest
from noria.config.settings import BUILTIN_REWARDS
from noria.task.builtin_rewards import BuiltinReward

GSM8K = "She has 16 - 7 = <<16-7=9>>9 eggs, at $2 each, and $5 more.\n#### "


def judge(name, text, answer, **more):
    return BuiltinReward(name, "answer", ["</answer>"])([text], answer=[answer], **more)[0]


@pytest.mark.parametrize("name", BUILTIN_REWARDS)
@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("7", r"<think>Perhaps \boxed{5}. No.</think>7", r"<think>Perhaps \boxed{7}. No.</think>5"),
        ("7", "Is it 5?</think>\n\n7", r"<think>It is \boxed{7}"),
        ("7", "7</answer>", "5</answer>"),
        (GSM8K + "9", "9", "5"),
        (GSM8K + "1,000", "1000", "1"),
        (GSM8K + "-3", r"It costs $4$, or \boxed{5}." + "\n#### -3", "3"),
        (42.0, "42", "42.5"),
        (42, "42.0", "4"),
        (2.50, "2.50", "2.05"),
        (1e-07, "0.0000001", "1"),
        (1e22, "10000000000000000000000", "1"),
        (Decimal("2.50"), "2.5", "25"),
        (numpy.float32(0.1), "0.1", "0.11"),
        (0, "0", "1"),
        (True, "true", "false"),
        (False, "False", "0"),
        ([1, 2.0], "[1,2]", "[1, 3]"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_right_and_wrong(name, answer, right, wrong):
    assert (judge(name, right, answer), judge(name, wrong, answer)) == (True, False)


@pytest.mark.parametrize("name", BUILTIN_REWARDS)
def test_reasoning_that_the_prompt_opened_has_to_end(name):
    assert judge(name, "7", "7", in_reasoning=True) is False
    assert judge(name, "5</think>7", "7", in_reasoning=True) is True


@pytest.mark.parametrize("name", BUILTIN_REWARDS)
def test_a_row_without_an_answer_has_no_score(name):
    assert [judge(name, "nan", answer) for answer in (None, "", " ", math.nan)] == [None] * 4


def test_text_stays_text_and_a_heading_is_no_mark():
    assert judge("exact_match", "7", "007") is False
    assert judge("exact_match", "New York", "New\u00a0York ") is True
    assert judge("math_verify", "#### Step 3\nSo it is $\\boxed{9}$.", 9) is True
