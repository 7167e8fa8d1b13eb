"""A reward that raises, hangs or exits costs at most its group, and one that keeps doing so ends the run."""

import asyncio
import contextlib
import itertools
import json
import math
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import math_verify
import pytest
from clients import server_process
from noria.store.buckets import open_bucket
from noria.task.data import Example
from noria.task.reward_health import Failures, Silence
from noria.task.rewards import Answers, name_rewards
from noria.task.scoring import Scorer
from runs import ROWS, lower_half, read_metrics, settings
from stalling_proxy import StallingProxy

import noria
from noria import _core

TIMEOUT_S = 0.3
LEDGER = ("trained_total", "stale_total", "no_signal_total", "failed_total", "pending")
REQUESTS = ("completed_total", "failed_total", "cancelled_total", "open")


def score(reward, rows, timeout_s=TIMEOUT_S):
    groups = [Answers(Example(f"row {row}", "?", {"row": row}), [[1]], ["a"]) for row in range(rows)]
    with contextlib.closing(Scorer(name_rewards([reward]), timeout_s, lambda _: None)) as scorer:
        return scorer.score_all(groups)


def spin():
    while True:
        pass


def retry_forever():
    while True:
        try:
            time.sleep(60)
        except:  # noqa: E722
            continue


def swallow():
    with contextlib.suppress(BaseException):
        time.sleep(60)


def in_a_thread(fault):
    return lambda: asyncio.to_thread(fault)


async def exit_in_a_subtask():
    async def leave():
        sys.exit()

    await asyncio.gather(leave())


async def cancel_itself():
    raise asyncio.CancelledError


HANGS, EXITS = "took longer than reward_timeout", "raised SystemExit"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (sys.exit, EXITS),
        (lambda: threading.Event().wait(), HANGS),
        (spin, r"reward_timeout, 0.3 s \(at .*test_reward_faults.py, line \d+\)"),
        (lambda: re.match("(a+)+b", "a" * 99), HANGS),
        (retry_forever, HANGS),
        (swallow, HANGS),
    ],
)
def test_a_plain_reward_that_fails_costs_its_group(fault, cause):
    def reward(row):
        if row == [1]:
            fault()
        return row

    first, failed, last = score(reward, 3)
    assert (first.totals, last.totals) == ([0], [2]) and math.isnan(failed.totals[0])
    assert re.search(f"the reward reward .*{cause}.* on row 1", failed.failure)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (sys.exit, EXITS),
        (exit_in_a_subtask, EXITS),
        (cancel_itself, "raised CancelledError"),
        (lambda: asyncio.Event().wait(), HANGS),
        (lambda: time.sleep(60), HANGS),
        (in_a_thread(lambda: time.sleep(60)), HANGS),
    ],
)
def test_an_async_reward_that_fails_costs_no_other_group(fault, cause):
    async def reward(row):
        await (fault() if row == [1] else asyncio.sleep(0.01))
        return row

    first, failed, last = score(reward, 3)
    assert (first.totals, last.totals) == ([0], [2]) and cause in failed.failure


def test_off_the_main_thread_hung_calls_are_abandoned_up_to_a_cap(monkeypatch):
    release = threading.Event()

    def reward(row):
        if row[0] % 2:
            release.wait()
        return row

    with ThreadPoolExecutor(1) as other:
        try:
            scores = other.submit(score, reward, 3).result()
            assert [bool(each.failure) for each in scores] == [False, True, False]
            monkeypatch.setattr("noria.task.scoring._MAX_ABANDONED_CALLS", 2)
            with pytest.raises(noria.Error, match="over 2 reward calls that were given up are still running"):
                other.submit(score, reward, 8).result()
        finally:
            release.set()


def test_a_retry_calls_only_the_function_that_failed_and_forgets_what_it_logged():
    calls = []

    def steady(**_):
        calls.append("steady")
        return [1]

    def flaky(log_metric):
        calls.append("flaky")
        log_metric("calls", len(calls))
        return [1 / (len(calls) - 2)]

    with contextlib.closing(Scorer(name_rewards([steady, flaky]), 60, lambda _: None)) as scorer:
        (scores,) = scorer.score_all([Answers(Example("row", "?", {}), [[1]], ["a"])])
    assert (calls, scores.totals, scores.metrics) == (["steady", "flaky", "flaky"], [2], {"calls": 3})


def test_a_signals_exit_is_not_taken_for_the_rewards_even_if_that_catches_it():
    def reward(**_):
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        return [0]

    def stop(*_):
        sys.exit(143)

    earlier = signal.signal(signal.SIGTERM, stop)
    try:
        with pytest.raises(SystemExit, match="143"):
            score(reward, 1, 60)
        assert signal.getsignal(signal.SIGTERM) is stop
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_async_rewards_work_within_a_running_loop_as_in_a_notebook():
    async def reward(**_):
        await asyncio.sleep(0)
        return [math_verify.verify(math_verify.parse("$1/2$"), math_verify.parse("0.5"))]

    async def cell():
        scores = score(reward, 2, 60)
        await asyncio.sleep(0)
        return [each.totals for each in scores]

    assert asyncio.run(cell()) == [[1], [1]]


def test_failures_are_warned_of_past_two_percent_and_end_the_run_only_if_they_last():
    said = []
    failures = Failures(60, said.append)
    for group in range(1, 1001):
        failures.scored() if group % 60 else failures.left_out("cause", 0)
    assert not any("warning" in line for line in said)
    for second in range(60):
        failures.left_out("cause", second)
    assert "failed for 21 of 1005 groups" in next(line for line in said if "warning" in line)
    with pytest.raises(noria.Error, match="failed for the last 61 groups: cause"):
        failures.left_out("cause", 60)


def test_rows_without_a_score_end_the_run_only_if_chance_does_not_explain_them():
    def first_alarm(pattern):
        silence = Silence(groups_per_step=1, max_steps=10**6)
        return next((number for number, scored in enumerate(pattern, 1) if silence.has_lasted(scored)), None)

    assert first_alarm([False] * 30) == 16
    assert first_alarm([True] * 100 + [False] * 30) == 116
    assert first_alarm(([True] + [False] * 4) * 20 + [False] * 30) is None


def test_a_run_outlasts_faults_and_its_ledger_closes_across_a_resume_and_cancelled_requests(tiny, tmp_path, capsys):
    calls, faults = itertools.count(1), itertools.cycle([lambda: 1 / 0, sys.exit, lambda: time.sleep(600)])
    states = []

    def reward(prompts, trainer_state, log_metric, log_extra, **keywords):
        if next(calls) % 50 == 0:
            next(faults)()
        if prompts[0] == "3 x":
            sys.exit()
        states.append((trainer_state.global_step, trainer_state.max_steps))
        log_metric("mine", 3)
        log_metric("loss", 1e6)
        log_extra("letter", keywords["letter"])
        return lower_half(**keywords)

    with (
        server_process("serve", tiny, "--bucket", tmp_path / "bucket", "--threads=1") as replica,
        StallingProxy(replica.url) as proxy,
    ):
        config = settings(tiny, tmp_path, reward_timeout=1, weight_sync_steps=4, replicas=[proxy.url])
        # With a short queue no other group is late enough to use up the stale tokens that a run may drop.
        config["queue_maxsize"] = 96
        # A group has a place for up to 20 steps. The first run needs its stalled one, and so waits for the timeout.
        # The second is long enough to drop it for under 1% of the tokens.
        for steps, timeout_s, stall_after in [(20, 5, 2), (64, 60, 18)]:
            proxy.stall_after(32 * stall_after)
            changes = {"max_steps": steps, "request_timeout": timeout_s}
            noria.train(config | changes, dataset=ROWS, eval_dataset=ROWS[:8], reward_funcs=reward, resume=True)

    steps = read_metrics(tmp_path)
    assert next(calls) > 150 and [record["batch/samples_per_step"] for record in steps] == [32] * 64
    assert all(r["tokens/generated_total"] == sum(r[f"tokens/{name}"] for name in LEDGER) for r in steps)
    assert all(r["requests/sent_total"] == sum(r[f"requests/{name}"] for name in REQUESTS) for r in steps)
    # The proxy's own counts: the trainer hung up on both requests, first at its timeout and then for staleness.
    assert proxy.hung_up_on >= set(proxy.stalled) and len(proxy.stalled) == 2
    assert sum(record["rollout/vllm_retry_total"] for record in steps[:20]) >= steps[19]["requests/cancelled_total"] > 0
    assert sum(record["rollout/vllm_retry_total"] for record in steps[20:]) == 0
    assert steps[-1]["requests/cancelled_total"] > steps[40]["requests/cancelled_total"]
    assert steps[-1]["tokens/stale_total"] > steps[40]["tokens/stale_total"]
    assert (steps[-1]["requests/open"], steps[-1]["tokens/pending"]) == (0, 0)
    # A request can be cancelled before it reaches the proxy, or after its reply has left.
    others = steps[-1]["requests/cancelled_total"] - 2
    assert 0 <= steps[-1]["requests/sent_total"] - proxy.requests <= others
    assert 0 <= proxy.tokens - steps[-1]["tokens/generated_total"] <= 4 * others
    assert steps[-1]["tokens/trained_total"] == sum(record["batch/trained_tokens_per_step"] for record in steps)
    left_out = sum(record["rollout/score_failed_total"] for record in steps)
    assert left_out >= 2 and 8 * left_out <= steps[-1]["tokens/failed_total"] <= 32 * left_out
    assert "left out a group, because the reward reward raised SystemExit" in capsys.readouterr().out

    assert states == sorted(states) and (states[0], states[-1]) == ((0, 20), (64, 64))
    assert all(r["mine"] == 3 and r["custom/loss"] == 1e6 > r["loss"] for r in steps)
    assert {(r["eval/prompts"], r["eval/mine"]) for r in read_metrics(tmp_path, "eval/reward")} == {(7, 3)}
    group = json.loads((tmp_path / "samples.jsonl").read_text().splitlines()[0])
    assert group["completions"][0]["extra"] == {"letter": group["prompt"][-1]}


def test_a_run_whose_rewards_score_nothing_ends_early_with_the_cause(tiny, tmp_path):
    config = settings(tiny, tmp_path, max_steps=30, reward_funcs=["exact_match"])
    with pytest.raises(noria.Error, match=r"every reward \(exact_match\) returned None .* column 'answer' is empty"):
        noria.train(config, dataset=[row | {"answer": ""} for row in ROWS])


STUCK = """
import json, signal, sys, time
import noria, noria.task.call_guard
from runs import ROWS, lower_half

def reward(trainer_state, **keywords):
    if trainer_state.global_step >= 2:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(600)
    return lower_half(**keywords)

noria.task.call_guard._STUCK_AFTER_S = 1
noria.train(json.loads(sys.argv[1]), dataset=ROWS, reward_funcs=reward)
"""


def test_a_call_that_no_signal_reaches_ends_the_process_after_a_checkpoint(tiny, tmp_path):
    config = json.dumps(settings(tiny, tmp_path, max_steps=1000, reward_timeout=1))
    done = subprocess.run(
        [sys.executable, "-c", STUCK, config], cwd=Path(__file__).parent, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 1 and "cannot be interrupted at <string>, line 9" in done.stderr, done.stderr
    assert _core.list_checkpoints(open_bucket(str(tmp_path / "bucket")))[-1].step == len(read_metrics(tmp_path)) >= 2
