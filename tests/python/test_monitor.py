"""What watches a run: the trackers, through their real libraries and offline, the samples and the closing verdict."""

import json
import os
import sqlite3
import sys

import pytest
from commands import succeed
from noria.config.file import make_config
from noria.monitor.samples import Samples, read_samples
from noria.monitor.trackers import Tracker
from noria.task.data import Example
from noria.task.rewards import Answers
from noria.task.scoring import Scores
from runs import ROWS, lower_half, read_metrics, settings
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import noria

STAGES = ["rollout_wait", "fwd_bwd", "optimizer", "weight_sync", "checkpoint", "other"]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


def wandb_history(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    # A header of 7 bytes, then LevelDB's log format: blocks of fragments, each after its checksum, length and kind.
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, payload = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        payload += data[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            items, payload = Record.FromString(payload).history.item, b""
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_a_run_feeds_every_tracker_and_ends_with_its_verdict(tiny, tmp_path, capsys):
    folder = tmp_path / "run"
    config = settings(tiny, folder, max_steps=12, report_to=["tensorboard", "trackio", "wandb"], project="tests")
    noria.train(config, dataset=ROWS, eval_dataset=ROWS[:4], reward_funcs=lower_half)
    printed = capsys.readouterr().out
    verdict = json.loads(succeed("doctor", folder, "--json"))
    assert verdict["bottleneck"] != "unknown"
    assert f"bottleneck: {verdict['bottleneck']}" in printed
    assert "failed" not in printed

    steps = read_metrics(folder)
    for record in steps:
        assert sum(record.get(f"perf/{stage}_s", 0) for stage in STAGES) == pytest.approx(record["perf/step_s"])
    assert (steps[-1]["replicas/up"], steps[-1]["rollout/inflight_cap"] >= 2) == (1, True)
    rewards = {record["step"]: record["reward"] for record in steps}

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert {event.step: event.value for event in events.Scalars("reward")} == pytest.approx(rewards)
    assert [event.step for event in events.Scalars("eval/reward")] == [0, 12]
    database = sqlite3.connect(f"{os.environ['TRACKIO_DIR']}/tests.db")
    rows = database.execute("select step, metrics from metrics").fetchall()
    assert {step: json.loads(row)["reward"] for step, row in rows if "reward" in json.loads(row)} == rewards
    assert {row["step"]: row["reward"] for row in wandb_history(folder) if "reward" in row} == rewards

    groups = read_samples(folder)
    assert groups and {group["prompt"] for group in groups} <= {row["prompt"] for row in ROWS}


def test_a_failed_run_ends_with_its_verdict_too(tiny, tmp_path, capsys):
    def failing(**keywords):
        if len((tmp_path / "metrics.jsonl").read_text().splitlines()) >= 8:
            raise RuntimeError("the judge is down")
        return lower_half(**keywords)

    with pytest.raises(noria.Error, match="the judge is down"):
        noria.train(settings(tiny, tmp_path, max_steps=1000, reward_timeout=2), dataset=ROWS, reward_funcs=failing)
    assert "bottleneck: " in capsys.readouterr().out


def test_a_missing_tracker_is_refused_before_the_run(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(noria.BadInput, match=r"pip install 'noria\[wandb\]'"):
        noria.train(settings(tiny, tmp_path / "run", report_to=["wandb"]), dataset=ROWS, reward_funcs=lower_half)
    assert not (tmp_path / "run").exists()


def test_a_tracker_that_fails_says_so_once_and_raises_nothing(tmp_path):
    (tmp_path / "tensorboard").write_text("in the way of the folder")
    said = []
    tracker = Tracker("tensorboard", make_config(settings("model", tmp_path)), said.append)
    for step in range(3):
        tracker.log(step, {"reward": 1})
    tracker.close()
    assert len(said) == 1
    assert "goes on without it" in said[0]


def test_samples_stay_bounded_and_keep_only_the_surviving_history(tmp_path):
    def offer(steps, text):
        samples = Samples(tmp_path, max_steps=1000)
        answers = Answers(Example("row 1", "p", {}), [[1]] * 6, [text * 9000] * 6)
        for step in steps:
            samples.offer(step, answers, Scores({"f": [3, 1, float("nan"), 5, 2, 4]}))

    offer(range(700), "a")
    offer(range(500, 1000), "b")
    groups = read_samples(tmp_path)
    assert [(g["step"], g["completions"][0]["text"][0]) for g in groups] == [
        (n, "ab"[n >= 500]) for n in range(0, 1000, 20)
    ]
    assert [completion["reward"] for completion in groups[0]["completions"]] == [5, 4, 1, None]
    assert (tmp_path / "samples.jsonl").stat().st_size < 1e6
