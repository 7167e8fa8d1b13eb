"""The faults of learning on simulated logs, for what one real run cannot show: how often noise alone raises one."""

import json
import math
import random
import statistics

import pytest
from noria.monitor.alarms import Alarms
from noria.report import history
from noria.report.learning import faults
from noria.report.run_log import read_run
from trl_logs import write


def simulate(skill, steps, seed, groups=8, spread=3.0):
    """Prompts of all difficulties, each answered rightly with a chance that grows with the step's skill."""
    generator, found = random.Random(seed), []

    def chance(step):
        return 1 / (1 + math.exp(generator.gauss(0, spread) - skill(step / steps)))

    for step in range(steps + 1):
        if step % (steps // 4) == 0:
            held_out = statistics.fmean(chance(step) > 0.5 for _ in range(200))
            found.append({"step": step, "eval/reward": held_out, "eval/prompts": 200})
        chances = [chance(step) for _ in range(groups)]
        shares = [sum(generator.random() < each for _ in range(8)) / 8 for each in chances]
        record = {"step": step + 1, "reward": sum(shares) / groups, "batch/groups_per_step": groups}
        record["reward_std"] = sum(math.sqrt(share * (1 - share)) for share in shares) / groups
        record["frac_zero_std_groups"] = sum(share in (0, 1) for share in shares) / groups
        record["entropy"] = sum(-each * math.log(each) for each in chances) / groups
        record |= {"rewards/right": record["reward"], "rewards/form": generator.gauss(0.5, 0.15)}
        found.append(record)
    return found[:-1]


@pytest.fixture
def named(tmp_path):
    def of(found, **config):
        (tmp_path / "run.json").write_text(json.dumps({"config": config}))
        write(tmp_path / "metrics.jsonl", found)
        return {fault.name for fault in faults(read_run(tmp_path))}

    return of


@pytest.mark.parametrize(
    "skill",
    [lambda t: 3 * t - 1, lambda t: min(8, 30 * t - 1), lambda t: min(3, 12 * t - 2), lambda _: 7],
    ids=["steady", "soon at the top", "plateau", "at the top from the start"],
)
def test_noise_alone_seldom_raises_an_alarm_in_a_healthy_run(tmp_path, skill):
    def alarms(seed):
        found, watch, raised = simulate(skill, 80, seed), Alarms(tmp_path, 81), []
        (tmp_path / "metrics.jsonl").unlink(missing_ok=True)
        for record in found:
            with (tmp_path / "metrics.jsonl").open("a") as log:
                log.write(json.dumps(record) + "\n")
            raised += [(seed, record["step"], fault.name) for fault in watch.new_faults(record["step"])]
        return raised

    raised = list(filter(None, map(alarms, range(30))))
    assert len(raised) <= 2, raised


def test_a_run_that_stands_still_is_named_and_accused_of_nothing_else(named):
    found = [named(simulate(lambda _: 0, 80, seed), learning_rate=3e-4) for seed in range(30)]
    assert found.count({"no_gain"}) >= 21 and set().union(*found) == {"no_gain"}


def test_groups_that_agree_are_healthy_only_if_they_are_right(named):
    for seed in range(10):
        assert not named(simulate(lambda t: min(60, 400 * t), 80, seed, spread=25))
        assert "no_signal" in named(simulate(lambda _: 0, 80, seed, groups=32, spread=60))
        assert "no_signal" in named(simulate(lambda _: -9, 80, seed))


def test_a_late_fall_is_seen_in_a_log_that_is_summed(named, monkeypatch):
    monkeypatch.setattr(history, "WHOLE_RECORDS", 128)
    monkeypatch.setattr(history, "_MOST_SPANS", 128)
    for skill, expected in [(lambda t: 4 * t if t < 0.85 else -3, {"rate_too_high"}), (lambda t: 30 * t, set())]:
        assert named([record for record in simulate(skill, 3000, 0) if "reward" in record]) == expected


@pytest.mark.parametrize("objective", ["sft", "distill"])
def test_objectives_that_do_not_climb_the_reward_get_no_warning(named, objective):
    bare = [{"step": step, "loss": 1 / step, "teacher_kl": 1 / step, "entropy": 0.9**step} for step in range(1, 60)]
    flat = [record | {"reward": 0, "frac_zero_std_groups": 1, "completions/clipped_ratio": 1} for record in bare]
    assert named(bare) == named(flat, objective=objective) == set()
    assert named(flat) == {"no_signal", "truncation"}
    assert named([record | {"loss": 1, "teacher_kl": 1} for record in flat], objective=objective) == {"no_gain"}


def test_truncation_that_grows_is_named_while_the_reward_still_rises(named):
    def truncated(share):
        return [
            record | {"completions/clipped_ratio": share(record["step"] / 80)}
            for record in simulate(lambda t: 3 * t, 80, 0)
        ]

    assert named(truncated(lambda t: t / 2)) == {"truncation"}
    assert named(truncated(lambda t: 1 - t / 2)) == named(truncated(lambda _: 1)) == set()


@pytest.mark.parametrize("value", [0, -1, 1e308, -1e308, 5e-324])
def test_absurd_figures_raise_nothing(tmp_path, value):
    found = [
        r | {"learning_rate": 1, "completions/clipped_ratio": 1, "completions/max_length": 9}
        for r in simulate(lambda _: 0, 40, 0)
    ]
    for name in set().union(*found):
        log = write(tmp_path / "log", [r | {name: value} if place % 3 else r for place, r in enumerate(found)])
        json.dumps([dict(fault.settings) for fault in faults(read_run(log))], allow_nan=False)
