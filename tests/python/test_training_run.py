"""Whole runs, with the router and the replicas as real processes."""

import os
import shutil
import signal
import subprocess
import threading
from collections import Counter

import datasets
import math_verify
import psutil
import pytest
import torch
from clients import NORIA
from noria.fleet import local
from noria.store.buckets import open_bucket
from runs import LEARNERS, ROWS, last_record, lower_half, read_metrics, settings, write_run
from tiny import EOS, load, make_model, make_tokenizer
from waiting import wait_until

import noria
from noria import _core

LEDGER = ["trained_total", "stale_total", "no_signal_total", "failed_total", "pending"]


@pytest.mark.parametrize("trainer", LEARNERS)
def test_a_tiny_model_learns_and_peft_scores_the_adapter_the_same(tiny, tmp_path, new_children, trainer):
    config = settings(tiny, tmp_path, max_steps=160, replicas=2, max_staleness=2, eval_steps=80)
    config |= {"learning_rate": 0.002, "per_device_train_batch_size": 64, "trainer": trainer}
    held_out = ROWS[60:]
    adapter = noria.train(
        config, dataset=datasets.Dataset.from_list(ROWS[:60]), eval_dataset=held_out, reward_funcs=lower_half
    )
    assert not new_children()

    evaluations = {record["step"]: record["eval/reward"] for record in read_metrics(tmp_path, "eval/reward")}
    assert list(evaluations) == [0, 80, 160]
    assert evaluations[160] > evaluations[0] + 0.25

    model, tokenizer, rewards = load(tiny, adapter), make_tokenizer(), []
    for row in held_out:
        prompt = tokenizer(row["prompt"]).input_ids
        output = model.generate(input_ids=torch.tensor([prompt]), do_sample=False, max_new_tokens=4, pad_token_id=EOS)
        rewards += lower_half([output[0, len(prompt) :].tolist()], [row["letter"]])
    assert sum(rewards) / len(rewards) == pytest.approx(evaluations[160])

    steps = read_metrics(tmp_path)
    assert [record["step"] for record in steps] == list(range(1, 161))
    assert 0 < max(record["sample/staleness_max"] for record in steps) <= 2
    assert all(r["tokens/generated_total"] == sum(r[f"tokens/{name}"] for name in LEDGER) for r in steps)
    assert steps[-1]["tokens/trained_total"] == sum(record["batch/trained_tokens_per_step"] for record in steps)
    assert steps[-1]["tokens/stale_total"] < 0.02 * steps[-1]["tokens/generated_total"]


def test_on_policy_ratios_are_one_even_where_text_would_tokenize_differently(tiny, tmp_path):
    tokenizer, respelled, cut = make_tokenizer(), [], []

    def inspect(completions, completion_ids, **_):
        for completion, ids in zip(completions, completion_ids, strict=True):
            text = completion[0]["content"]
            respelled.append(tokenizer(text).input_ids != ids)
            cut.append("\ufffd" in text)
        return [None] * len(completions)

    async def verified(completions, **_):
        assert threading.current_thread() is threading.main_thread()
        return [math_verify.verify(math_verify.parse("$1/2$"), math_verify.parse("0.5")) for _ in completions]

    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
    config = settings(
        tiny,
        tmp_path,
        max_steps=8,
        max_staleness=0,
        temperature=1.5,
        max_completion_length=12,
        epsilon=1e-4,
        replicas=2,
    )
    noria.train(config, dataset=rows, reward_funcs=[lambda **keywords: lower_half(**keywords), inspect, verified])
    assert any(respelled) and any(cut)
    steps = read_metrics(tmp_path)
    assert len(steps) == 8
    for record in steps:
        assert record["ratio"] == pytest.approx(1, abs=1e-5)
        assert record["clip_ratio/region_mean"] == record["sample/staleness_max"] == 0
        assert record["rewards/verified"] == 1
        assert record["reward"] == pytest.approx(1 + record["rewards/lambda"])


def test_bf16_reaches_the_replicas_and_keeps_the_mean_ratio_near_one(tmp_path):
    model, commands = make_model(tmp_path / "model", "llama", torch.bfloat16), []

    def reward(**keywords):
        commands.extend(child.cmdline() for child in psutil.Process().children() if child.status() != "zombie")
        return lower_half(**keywords)

    noria.train(settings(model, tmp_path / "out", bf16=True, max_staleness=0), dataset=ROWS, reward_funcs=reward)
    assert {"--bf16" in command for command in commands if "serve" in command} == {True}
    assert [record["ratio"] for record in read_metrics(tmp_path / "out")] == pytest.approx([1] * 4, abs=1e-3)


def test_unscored_and_equal_rewards_and_sparse_syncs(tiny, tmp_path):
    patterns = iter([[1, float("nan"), 0, None], [float("nan")] * 4, [1] * 4] * 2)
    config = settings(
        tiny,
        tmp_path,
        max_steps=5,
        num_generations=4,
        per_device_train_batch_size=4,
        weight_sync_steps=2,
        max_staleness=0,
    )
    noria.train(config, dataset=ROWS, reward_funcs=lambda **_: next(patterns))
    steps = read_metrics(tmp_path, "grad_norm")
    assert [record["version"] for record in steps] == [0, 1, 1, 2, 3]
    # Groups of one version may reach the trainer in either order.
    outcomes = Counter((record.get("reward"), record["grad_norm"] > 0) for record in steps)
    assert outcomes == {(0.5, True): 2, (None, False): 2, (1, False): 1}


def test_a_reward_that_fails_later_leaves_a_checkpoint(tiny, tmp_path, new_children):
    calls = []

    def reward(**keywords):
        calls.append(1)
        if len(calls) <= 12:
            return lower_half(**keywords)
        wait_until(lambda: len(read_metrics(tmp_path)) >= 1)
        raise ValueError("no answer")

    with pytest.raises(noria.Error, match="reward raised ValueError: no answer"):
        noria.train(settings(tiny, tmp_path, max_steps=50, reward_timeout=2), dataset=ROWS, reward_funcs=reward)
    assert not new_children()
    load(tiny, tmp_path / f"checkpoint-{read_metrics(tmp_path)[-1]['step']}")


def test_a_run_that_fails_before_its_first_step_can_be_started_again(tiny, tmp_path):
    config = settings(tiny, tmp_path, max_steps=1)
    with pytest.raises(noria.Error, match="8 completions it returned 1 values"):
        noria.train(config, dataset=ROWS, reward_funcs=lambda **_: [1])
    noria.train(config, dataset=ROWS, reward_funcs=lower_half)
    assert len(read_metrics(tmp_path)) == 1


@pytest.fixture
def endless_run(tiny, tmp_path):
    """`noria train` after its first steps, and its children."""
    model = shutil.copytree(tiny, tmp_path / "model")
    command = [*NORIA, "train", write_run(tmp_path, model, max_steps=10**6, replicas=2, learning_rate=1e-5)]
    with subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            wait_until(lambda: process.poll() is not None or steps_done(tmp_path) >= 2, 120)
            children = psutil.Process(process.pid).children()
            assert len(children) == 3
            yield process, children
        finally:
            process.kill()


def steps_done(folder):
    return last_record(folder / "out")["step"]


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_child_outlives_the_run(endless_run, tmp_path, number):
    process, children = endless_run
    os.killpg(process.pid, number)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: all(map(gone, children)))
    assert len(list(tmp_path.glob("out/checkpoint-*"))) == (number != signal.SIGKILL)
    if number != signal.SIGKILL:
        assert _core.list_checkpoints(open_bucket(str(tmp_path / "out/bucket")))[-1].step == steps_done(tmp_path)


def test_the_run_survives_one_replica_and_ends_after_a_checkpoint_with_the_last(endless_run, tiny, tmp_path):
    process, children = endless_run
    first, second = (child for child in children if "serve" in child.cmdline())
    # Without the model they cannot be started again.
    (tmp_path / "model").rename(tmp_path / "elsewhere")
    first.kill()
    before = steps_done(tmp_path)
    wait_until(lambda: steps_done(tmp_path) > before + 20)
    second.kill()
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "every replica has died: replica-0 was killed by SIGKILL" in errors
    assert all(map(gone, children))
    load(tiny, tmp_path / f"out/checkpoint-{steps_done(tmp_path)}")


def test_replicas_that_cannot_take_a_version_end_the_run_with_their_reason(tiny, tmp_path, monkeypatch):
    usual = local.serve_arguments
    monkeypatch.setattr(local, "serve_arguments", lambda *given: [*usual(*given), "--max-lora-rank=1"])
    with pytest.raises(noria.Error, match=r"cannot take the trainer's weights: .*rank"):
        noria.train(settings(tiny, tmp_path, max_staleness=0), dataset=ROWS, reward_funcs=lower_half)
