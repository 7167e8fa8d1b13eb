"""The arithmetic and the resuming of `make bench-learn`, on curves that are worked out by hand."""

import importlib
import json
import math
import sys
from pathlib import Path

import pytest

# Seconds for each of the two stretches of a run.
PACE = {"noria": 10, "plain": 20, "trl_async": 90, "trl_sync": 300}
BEST_RATE = {"snips": 3e-4, "banking77": 3e-4, "slots": 1e-3}


@pytest.fixture
def learn(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("learn")


def curve(rewards, pace=10):
    return [{"step": n, "seconds": n * pace, "tokens": n * 100, "reward": reward} for n, reward in enumerate(rewards)]


def test_it_resumes_and_gives_a_ratio_only_once_all_its_runs_exist(learn, monkeypatch):
    ran, allowed = [], [20]

    def run_case(case, data):
        if len(ran) == allowed[0]:
            raise KeyboardInterrupt
        ran.append(case)
        # TRL's runs are on a host that takes twice as long.
        slowness = 2 if "trl" in case.side else 1
        pace = PACE[case.side] * slowness * (8 if (case.task, case.side) == ("slots", "plain") else 1)
        rewards = [0.5, 0.7, 1.0] if case.rate in (None, BEST_RATE[case.task]) else [0.5, 0.5, 0.6]
        return {"host": str(slowness), "calibration_s": slowness, "curve": curve(rewards, pace * max(case.seed, 1))}

    def main(*flags):
        monkeypatch.setattr(sys, "argv", ["learn", "data", *flags])
        learn.main()
        return json.loads(Path("build/bench.json").read_text())

    monkeypatch.setattr(learn, "run_case", run_case)
    with pytest.raises(KeyboardInterrupt):
        main()
    with Path("build/learn.jsonl").open("a") as file:
        file.write('{"case": {"ta')
    assert main("--sides")["ratios"] == {}
    allowed[0] = math.inf
    assert main("--sides", "noria", "trl_async")["ratios"] == {"reward_time_vs_plain": pytest.approx(4)}
    found = main()
    assert found["ratios"] == pytest.approx({"reward_time_vs_plain": 4, "reward_time_vs_trl": 9})
    assert len(ran) == len(set(map(repr, ran))) == 2 * (3 + 2) + 3 * 10
    assert {(case.task, case.side) for case in ran if case.seed == 0} == {
        (task, side) for task in ("snips", "slots") for side in ("plain", "trl_async")
    }
    assert {(case.task, case.rate) for case in ran if case.seed and case.rate} == set(BEST_RATE.items())
    # The target of 0.9 lies two thirds along the second stretch.
    plain = found["learn"]["banking77"]["sides"]["plain"]
    assert plain["seconds"] == pytest.approx({"median": 200 / 3, "least": 100 / 3, "most": 100})
    assert plain["tokens"]["median"] == pytest.approx(500 / 3)


def test_a_run_that_never_gets_there_cannot_flatter_noria(learn):
    arrives, fails = curve([0, 1]), curve([0, 0.2, 0.4], pace=50)
    quick, never = learn.summarize([arrives, arrives, fails], 0.5), learn.summarize([arrives, fails, fails], 0.5)
    assert quick["seconds"] == {"median": 5, "least": 5, "most": None}
    assert learn.times_sooner(quick, [never]) == 100 / 5
    assert learn.times_sooner(quick, [never, quick]) == 1
    assert learn.times_sooner(never, [quick]) == 0
    assert learn.target_of([curve([0.5, 0.9, 0.5])]) is None


def test_slots_are_scored_by_f1(learn):
    answers = ['{"a": "X", "b": "y"}', 'So: "a": "x", "b": "no", "c": "z"', '"a": "x", "a": "x"', "x y"]
    scores = learn.TASKS["slots"].reward([[{"content": text}] for text in answers], [[["a", "x"], ["b", "y"]]] * 4)
    assert scores == pytest.approx([1, 0.4, 0.5, 0])
