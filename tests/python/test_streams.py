"""Datasets that can only be iterated over."""

import itertools

import datasets
import pytest
from noria.task import streams
from noria.task.data import PromptForm
from runs import settings

import noria


def rows(count=None):
    return ({"prompt": str(number)} for number in itertools.islice(itertools.count(), count))


def prompts(source, numbers):
    stream = streams.Stream(source, "dataset", PromptForm())
    return [int(stream[number].prompt) for number in numbers]


def test_a_stream_that_ends_begins_again():
    again = datasets.Dataset.from_list(list(rows(3))).to_iterable_dataset()
    assert prompts(again, range(7)) == prompts(rows(3), range(7)) == [0, 1, 2, 0, 1, 2, 0]


def test_only_the_latest_rows_are_kept(monkeypatch):
    monkeypatch.setattr(streams, "_REMEMBERED_ROWS", 4)
    assert prompts(rows(), [1000, 998, 1001]) == [1000, 998, 1001]
    assert prompts(datasets.Dataset.from_list(list(rows(20))).to_iterable_dataset(), [15, 2]) == [15, 2]
    with pytest.raises(noria.Error, match="has ended after 10 rows"):
        prompts(rows(10), [10])
    with pytest.raises(noria.Error, match="cannot go back to row 2"):
        prompts(rows(), [15, 2])


def test_a_stream_needs_rows_and_max_steps(tiny, tmp_path):
    with pytest.raises(noria.BadInput, match="has no rows"):
        prompts(rows(0), [])
    with pytest.raises(noria.BadInput, match="give max_steps"):
        noria.train(settings(tiny, tmp_path, max_steps=-1, num_train_epochs=1), dataset=rows(), reward_funcs=list)
