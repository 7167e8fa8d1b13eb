"""`noria doctor` on TRL's logs. tests/cpp/rollout/doctor_test.cpp checks it on Noria's own metrics."""

import importlib.util
import json
import math
import random
from pathlib import Path

import pytest
from commands import attempt, fail, succeed
from noria.config.file import make_config
from noria.report.run_log import _OTHER_NAMES
from runs import pasted
from trl_logs import (
    BACKPRESSURE,
    COMPUTE,
    INFLIGHT,
    LIMITS,
    QUEUE,
    RUNS,
    STALENESS,
    STEP,
    SYNC,
    TOKENS,
    WAIT,
    records,
    write,
)

STARVED = {STEP: 9, COMPUTE: 4.6, WAIT: 4.3, QUEUE: 3, INFLIGHT: 128, "batch/samples_per_step": 128}
NOTHING_RUNS = {"rollout/vllm_running_requests": 0, "rollout/vllm_queued_requests": 0}
# As Noria logs them. In the first, no limit binds and every stage is quick.
IDLE = {STEP: 0.5, COMPUTE: 0.02, WAIT: 0.48, "rollout/staleness_block_s": 0.05, "rollout/inflight_block_s": 0}
IDLE |= NOTHING_RUNS | {"rollout/duration_s": 0.02, "rollout/request_max_s": 0.02, "rollout/saturated_s": 0}
FED = {STEP: 3.8, COMPUTE: 3.7, WAIT: 0.01, BACKPRESSURE: 3.8, "rollout/staleness_block_s": 0}


@pytest.fixture
def doctor(tmp_path):
    def run(found, limits=LIMITS[3]):
        path = found if isinstance(found, Path) else write(tmp_path / "log.jsonl", found)
        return json.loads(succeed("doctor", path, "--json", *limits), parse_constant=pytest.fail)

    return run


def settings(verdict):
    return [advice["setting"] for advice in verdict["advice"]]


@pytest.mark.parametrize("sync_every", [4, 1])
@pytest.mark.parametrize(("speed", "noise", "steps"), [(1, 0, 40), (1, 0.08, 500), (30, 0.05, 24), (0.1, 0.03, 9)])
def test_the_published_runs_at_any_speed(doctor, speed, noise, steps, sync_every):
    first, second, third, fourth, fifth = (
        doctor(records(RUNS[n], speed=speed, noise=noise, steps=steps, sync_every=sync_every), LIMITS[n]) for n in RUNS
    )
    assert (first["bottleneck"], settings(first)) == ("trainer", ["token_budget", "replicas"])
    # Packing exposes the cap: generation was busy for 7.9 of the 22.9 seconds.
    assert (first["advice"][0]["gain"], first["advice"][0]["next"]) == (pytest.approx(2.9, rel=0.15), "inflight_cap")

    assert (second["bottleneck"], settings(second)) == ("trainer", ["gradient_checkpointing", "replicas"])
    assert second["advice"][0]["value"] is False
    assert second["advice"][0]["gain"] == pytest.approx(5.9 / 4.8, rel=0.1)

    assert (third["bottleneck"], settings(third)) == ("inflight_cap", ["max_inflight_tasks", "replicas"])
    assert third["advice"][0]["value"] >= 256
    assert (third["advice"][1]["value"], third["advice"][1]["gain"]) == (2, 1)
    assert "help? No" in third["advice"][1]["text"]

    assert fourth["bottleneck"] == "unknown"
    assert WAIT in fourth["missing"]

    assert fifth["bottleneck"] == "trainer"
    assert "queue_maxsize" in settings(fifth)


def test_it_says_when_the_bottleneck_moved_and_that_samples_are_staler(doctor):
    verdict = doctor(records(RUNS[3] | {STALENESS: 1.5}, RUNS[5] | {INFLIGHT: 384}), ["--queue-maxsize", 768])
    assert [(phase["bottleneck"], phase["last_step"]) for phase in verdict["phases"]] == [
        ("inflight_cap", 40),
        ("trainer", 80),
    ]
    evidence = " ".join(verdict["evidence"])
    assert "moved from inflight_cap to trainer at about step 41" in evidence
    assert "2.0 versions, up from 1.5" in evidence


@pytest.mark.parametrize(
    ("figures", "bottleneck", "setting"),
    [
        (STARVED, "inflight_cap", "max_inflight_tasks"),
        (
            STARVED | {"rollout/vllm_queued_requests": 0, "rollout/kv_cache_usage": 0.3},
            "inflight_cap",
            "max_inflight_tasks",
        ),
        (STARVED | {"rollout/vllm_queued_requests": 50}, "generation", "replicas"),
        (STARVED | {"rollout/kv_cache_usage": 0.97}, "generation", "replicas"),
        (STARVED | {INFLIGHT: 60}, "generation", "replicas"),
        (STARVED | {"rollout/score_block_s": 4}, "reward", "async def"),
        (STARVED | {"rollout/score_queue_size": 15, "rollout/score_wait_s": 8}, "reward", "async def"),
        (STARVED | {"sample/dropped_stale_total": 90, "sample/staleness_max": 4}, "staleness", "max_staleness"),
        (STARVED | {INFLIGHT: 60, "env/episode_s": 7, "rollout/duration_s": 9}, "reward", "Speed up the environment"),
        (RUNS[2] | {SYNC: 40}, "sync", "weight_sync_steps"),
        (RUNS[2] | {QUEUE: 150, BACKPRESSURE: 0}, "balanced", "gradient_checkpointing"),
        ({QUEUE: 2, INFLIGHT: 128}, "inflight_cap", "max_inflight_tasks"),
        ({STEP: 5, COMPUTE: 4.9}, "trainer", "a faster device"),
    ],
)
def test_each_bottleneck(doctor, figures, bottleneck, setting):
    verdict = doctor(records(figures))
    assert verdict["bottleneck"] == bottleneck
    if " " in setting:
        assert settings(verdict) == ["replicas"] and setting in verdict["beyond_settings"][0]["text"]
    else:
        assert settings(verdict)[0] == setting
    assert (verdict["advice"][-1]["gain"] > 1) == (bottleneck == "generation")


@pytest.mark.parametrize(
    ("figures", "bottleneck"),
    [
        (IDLE | {"rollout/score_s": 1}, "reward"),
        (IDLE | {"sync/lag_s": 1}, "sync"),
        (IDLE | {"rollout/duration_s": 1, "rollout/request_max_s": 1}, "generation"),
        (IDLE, "unknown"),
        (STARVED | NOTHING_RUNS | {INFLIGHT: 0, "rollout/score_s": 4}, "reward"),
        (STARVED | NOTHING_RUNS | {INFLIGHT: 0}, "unknown"),
        (FED | {"rollout/saturated_s": 3.7}, "trainer"),
        (FED | {WAIT: 0.25, COMPUTE: 3.5}, "trainer"),
        (FED | {"rollout/saturated_s": 3.7, BACKPRESSURE: 0.1}, "balanced"),
    ],
)
def test_a_stage_that_stands_idle_is_neither_blamed_nor_called_busy(doctor, figures, bottleneck):
    verdict = doctor(records(figures, steps=10, noise=0.01))
    assert verdict["bottleneck"] == bottleneck
    assert bottleneck != "unknown" or "prompts come slowly" in verdict["evidence"][-1]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"device": "cpu", "eval_steps": 6, "save_steps": 2, "max_inflight_tasks": 128, "queue_maxsize": 128},
        {"replicas": ["http://127.0.0.1:1"], "eval_steps": 1, "max_staleness": 0, "gradient_checkpointing": True},
        {"replicas": 64, "max_staleness": 1024, "eval_steps": 21, "weight_sync_steps": 3, "queue_maxsize": 2**30},
    ],
)
def test_every_setting_that_is_advised_can_be_pasted(doctor, tmp_path, changes):
    given = {"model": "m", "output_dir": "out", "max_steps": 1000} | changes
    (tmp_path / "run.json").write_text(json.dumps({"config": make_config(given).model_dump(mode="json")}))
    blocked = IDLE | {"rollout/staleness_block_s": 0.4}
    starved = [{}, {"rollout/kv_cache_usage": 0.97}, {"rollout/score_block_s": 4}, {"sample/dropped_stale_total": 90}]
    logs = [*RUNS.values(), *(STARVED | more for more in starved), RUNS[2] | {SYNC: 40}, RUNS[2] | {"ratio": 0.9}]
    logs += [FED, FED | {"perf/checkpoint_s": 2}, IDLE | {"rollout/inflight_block_s": 0.5}, blocked]
    logs += [blocked | {stage: 1} for stage in ("sync/lag_s", "rollout/score_s", "rollout/saturated_s")]
    logs += [blocked | {"env/episode_s": 0.02}]
    advised = set()
    for figures in logs:
        write(tmp_path / "metrics.jsonl", records(figures, steps=12, sync_every=1))
        verdict = doctor(tmp_path, [])
        for text in [*(each["text"] for each in verdict["advice"] + verdict["beyond_settings"]), *verdict["warnings"]]:
            make_config(given | pasted(text))
            advised |= pasted(text).keys()
        assert all(pasted(each["text"])[each["setting"]] == each["value"] for each in verdict["advice"][:-1])
    assert {"weight_sync_steps", "token_budget", "learning_rate"} <= advised
    # A number would replace the URLs, or crowd the trainer's cores.
    assert ("replicas" in advised) == (not changes)


def test_a_raised_cap_that_gave_no_more_tokens_shows_saturation(doctor):
    def after_raising(tokens):
        phases = (STARVED | {INFLIGHT: 64, TOKENS: 9000}, STARVED | {TOKENS: tokens})
        return doctor(records(*phases), [])["bottleneck"]

    assert (after_raising(9200), after_raising(16_000)) == ("generation", "inflight_cap")


@pytest.mark.parametrize("slow", [slice(0, 2), slice(19, 23), slice(39, 40), slice(35, 40)])
def test_a_few_slow_steps_change_nothing(doctor, slow):
    found = records(RUNS[2])
    for record in found[slow]:
        record |= {WAIT: 300, STEP: 306, QUEUE: 0}
    verdict = doctor(found)
    assert [phase["bottleneck"] for phase in verdict["phases"]] == ["trainer"]


def test_ratio_drift_and_no_signal_are_flagged(doctor):
    def warnings(figures):
        return " ".join(doctor(records(RUNS[2] | {"ratio": 1}, RUNS[2] | figures, noise=0.001))["warnings"])

    assert warnings({"ratio": 1, "reward_std": 0.3}) == ""
    assert "Ratio drift" in warnings({"ratio": 0.93})
    assert "No reward signal" in warnings({"reward_std": 0})
    assert "No reward signal in 80%" in warnings({"frac_zero_std_groups": 0.8})


def test_a_reward_that_stands_still_comes_before_the_speed(doctor, tmp_path):
    def log(reward, seed=0, held_out=()):
        noise = random.Random(seed)
        found = [r | {"reward": reward(r["step"]) + noise.gauss(0, 0.06)} for r in records(RUNS[2])]
        return found + [{"step": 40 * i, "eval/reward": score, "eval/prompts": 200} for i, score in enumerate(held_out)]

    text = succeed("doctor", write(tmp_path / "flat.jsonl", log(lambda _: 0.36, held_out=[0.36, 0.35])))
    assert text.startswith("The reward has not risen") and text.index("learning_rate") < text.index("bottleneck")
    assert sum(bool(doctor(log(lambda _: 0.36, seed))["learning"]) for seed in range(20)) >= 18
    for rising in (lambda step: 0.36 + step / 200, lambda step: min(0.8, 0.3 * step)):
        assert not any(doctor(log(rising, seed))["learning"] for seed in range(10))
    assert doctor(log(lambda _: 0.36, held_out=[0.36, 0.5]))["learning"] is None


def test_a_collapse_comes_first_and_says_where_the_best_weights_are(doctor, tmp_path):
    def run(*held_out):
        scores = [{"step": 10 * i, "eval/reward": score, "eval/prompts": 50} for i, score in enumerate(held_out)]
        write(tmp_path / "metrics.jsonl", records(RUNS[2]) + scores)
        return tmp_path

    (tmp_path / "run.json").write_text('{"config": {}}')
    (tmp_path / "best").mkdir()
    first = " ".join(succeed("doctor", run(0.49, 1, 0.21, 0, 0)).split("\n\n")[0].split())
    assert first.startswith("The held-out reward fell from 1 at step 10 to 0 at step 40.")
    assert str(tmp_path / "best") in first and "--resume-from" in first
    assert doctor(run(0.3, 0.56, 0.44))["learning"] is None
    assert "from -1 at step 10 to -3" in doctor(run(-4, -1, -3))["learning"]


def test_a_damaged_log_still_gets_its_verdict(doctor, tmp_path):
    found = records(RUNS[3])
    for index, record in enumerate(found):
        name = [WAIT, QUEUE, COMPUTE, INFLIGHT][index % 4]
        record[name] = [math.nan, None, math.inf, "n/a", [1], 10**400, record[name]][index % 7]
        if index % 5 == 0:
            del record[name]
    state = json.dumps({"global_step": 40, "log_history": [*found, {"train_runtime": 3, "step": 40}]}, indent=2)
    lines = write(tmp_path / "log.jsonl", found).read_text()
    for text in [
        lines,
        lines[:-30],
        "\ufeff" + lines.replace("\n", "\r\n\r\n"),
        "[" * 10**5 + "\n" + lines,
        state,
        state[:-400],
    ]:
        (tmp_path / "log").write_text(text)
        assert doctor(tmp_path / "log")["bottleneck"] == "inflight_cap"
    assert "cut" in doctor(tmp_path / "log")["warnings"][0]


@pytest.mark.parametrize("value", [0, -1, 1e308, 5e-324])
def test_absurd_figures_give_valid_json(doctor, value):
    for name in [*STARVED, SYNC, BACKPRESSURE, "step"]:
        assert doctor([record | {name: value} for record in records(STARVED)])["summary"]


@pytest.mark.parametrize(
    ("found", "missing"),
    [([], "more steps"), (records(RUNS[3], steps=2), "more steps"), (records({"reward": 1}), WAIT)],
)
def test_too_little_says_what_is_missing(doctor, found, missing):
    verdict = doctor(found)
    assert (verdict["bottleneck"], verdict["advice"]) == ("unknown", [])
    assert missing in " ".join(verdict["evidence"])


def test_the_names_of_the_installed_trl(doctor, tmp_path):
    source = (Path(importlib.util.find_spec("trl").origin).parent / "trainer/async_grpo_trainer.py").read_text()
    renamed = {ours: theirs for theirs, ours in _OTHER_NAMES.items() if f'"{theirs}"' in source and "/" in theirs}
    assert {QUEUE, INFLIGHT, TOKENS} <= renamed.keys()
    history = [{renamed.get(name, name): value for name, value in record.items()} for record in records(RUNS[3])]
    (tmp_path / "checkpoint-40").mkdir()
    (tmp_path / "checkpoint-40/trainer_state.json").write_text(json.dumps({"log_history": history}))
    assert settings(doctor(tmp_path))[0] == "max_concurrent_rollouts"


def test_text_and_bad_usage(tmp_path):
    text = succeed("doctor", write(tmp_path / "log.jsonl", records(RUNS[3])), *LIMITS[3])
    assert text.startswith("bottleneck: inflight_cap")
    assert "Set max_inflight_tasks = 256" in text
    assert "does not exist" in fail(2, "doctor", tmp_path / "other")
    assert "holds no metrics.jsonl" in fail(2, "doctor", tmp_path)
    (tmp_path / "log.csv").write_text("step,reward\n1,0.5\n")
    assert "neither JSON Lines" in fail(2, "doctor", tmp_path / "log.csv")
    assert attempt("doctor", tmp_path / "log.jsonl", "--replicas", 0).status == 2
