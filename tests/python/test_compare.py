import json
import random

import pytest
from commands import fail, succeed
from trl_logs import RUNS, records, write


def published(path, run, minutes, samples, reward):
    found = records(RUNS[run] | {"batch/samples_per_step": samples / 500}, steps=500, noise=0)
    generator = random.Random(run)
    for record in found:
        record["reward"] = 0.15 + (reward - 0.15) * min(1, record["step"] / 450) + generator.gauss(0, 0.03)
    path.write_text(json.dumps({"log_history": [*found, {"step": 500, "train_runtime": 60 * minutes}]}))
    return path


def compare(*arguments):
    return json.loads(succeed("compare", *arguments, "--json"), parse_constant=pytest.fail)


def test_the_published_speedup_is_not_like_for_like(tmp_path):
    runs = published(tmp_path / "1.json", 1, 207, 64_000, 0.438), published(tmp_path / "5.json", 5, 53, 84_078, 0.416)
    arguments = [*runs, "--replicas", 2, "--replicas", 3, "--trainer-devices", 2, "--price", 5, "--replica-price", 4]
    result = compare(*arguments)
    first, fifth = result["runs"]
    assert (first["wall_s"], fifth["wall_s"]) == pytest.approx((207 * 60, 53 * 60))
    assert (first["samples"], fifth["samples"]) == pytest.approx((64_000, 84_078))
    assert (first["device_hours"], fifth["device_hours"]) == pytest.approx((4 * 207 / 60, 5 * 53 / 60))
    assert (first["cost"], fifth["cost"]) == pytest.approx((18 * 207 / 60, 22 * 53 / 60))
    assert first["reward"] == pytest.approx(0.438, abs=first["reward_margin"])
    assert result["target_reward"] == fifth["reward"]
    assert 0.8 < first["target_s"] / first["wall_s"] < fifth["target_s"] / fifth["wall_s"] <= 1
    assert first["target_cost"] == pytest.approx(18 * first["target_s"] / 3600)

    assert not result["like_for_like"]
    text = succeed("compare", *arguments, "--target-reward", 0.9)
    for words in ("not like for like", "3 replicas against 2", "84078 samples trained against 64000", "not reached"):
        assert words in text


def test_the_interval_covers_the_true_reward_although_steps_are_correlated(tmp_path):
    def run(seed):
        generator, noise, found = random.Random(seed), 0, []
        for step in range(1, 601):
            noise = 0.5 * noise + generator.gauss(0, 0.05)
            found.append({"step": step, "reward": 0.5 + noise})
        return write(tmp_path / f"{seed}.jsonl", found)

    runs = compare(*map(run, range(100)))["runs"]
    assert 86 <= sum(abs(run["reward"] - 0.5) <= run["reward_margin"] for run in runs) <= 99


def test_runs_that_differ_only_in_speed_are_like_for_like(tmp_path):
    figures = RUNS[2] | {"reward": 0.5, "batch/samples_per_step": 128}
    slow = write(tmp_path / "slow.jsonl", records(figures, noise=0))
    # Logged every fourth step.
    fast = write(tmp_path / "fast.jsonl", records(figures, noise=0, speed=2)[3::4])
    result = compare(slow, fast)
    assert result["like_for_like"]
    assert [run["wall_s"] for run in result["runs"]] == pytest.approx([40 * 5.9, 20 * 5.9])
    assert "give --replicas" in result["findings"][-1]


def test_run_folders_bring_their_settings(tmp_path):
    for name, rate in {"a": 1e-5, "b": 1e-4}.items():
        (tmp_path / name).mkdir()
        config = {"learning_rate": rate, "replicas": ["http://a", "http://b"], "seed": ord(name)}
        (tmp_path / name / "run.json").write_text(json.dumps({"config": config}))
        steps = [{"step": n, "time": 900 * n, "reward": 1, "replicas/up": 2 + n // 3} for n in range(1, 5)]
        write(tmp_path / name / "metrics.jsonl", steps)
    result = compare(tmp_path / "a", tmp_path / "b")
    assert result["runs"][0]["device_hours"] == pytest.approx(1 + 2.5)
    assert result["differences"][0].endswith("not like for like: learning_rate = 0.0001 against 1e-05.")


def test_bad_usage_and_an_empty_log(tmp_path):
    log = write(tmp_path / "log.jsonl", [])
    assert "holds no steps" in succeed("compare", log, log)
    assert "at least two" in fail(2, "compare", log)
    assert "once for each" in fail(2, "compare", log, log, log, "--replicas", 1, "--replicas", 2)
