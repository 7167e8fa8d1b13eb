"""A trainer of several processes, over real Gloo connections."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from commands import succeed
from noria.store.buckets import open_bucket
from ports import free_port
from rank_processes import Ranks
from runs import ROWS, last_record, lower_half, read_metrics, settings, write_run
from safetensors.torch import load_file
from tiny import assert_same, load, make_model
from trainers import make_groups, make_trainer, publish_next
from waiting import wait_until

import noria


def three_steps(trainer, groups, folder):
    first = trainer.compute_gradients(groups), trainer.gradients()
    for batch in (groups, [(groups[0][0], groups[0][1][:1])], groups[1:]):
        trainer.compute_gradients(batch)
        trainer.update()
    trainer.save_checkpoint(folder)
    return first


def on_ranks(work, model, changes, *arguments):
    dist.init_process_group("gloo", timeout=timedelta(seconds=200))
    trainer = make_trainer(model, process_group=dist.group.WORLD.group_name, **changes)
    if dist.get_rank() > 0:
        return trainer.learner.assist()
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(trainer.learner.dismiss)
        return work(trainer, *arguments)


@pytest.mark.parametrize(
    ("count", "changes"),
    [
        (2, {}),
        (2, {"use_peft": False}),
        (3, {"use_peft": False, "backend": "portable", "loss_type": "grpo", "importance_sampling_level": "sequence"}),
    ],
)
def test_ranks_give_one_ranks_gradient_and_updates(tiny, tmp_path, count, changes):
    groups, changes = make_groups(load(tiny)), changes | {"learning_rate": 1e-3, "adam_epsilon": 1e-4}
    alone, expected = three_steps(make_trainer(tiny, **changes), groups, tmp_path / "alone")
    work = functools.partial(on_ranks, three_steps, tiny, changes, groups, tmp_path / "together")
    with Ranks([work] * count) as ranks:
        together, gradients = ranks.result(0)

    assert together["batch/ranks"] == together["batch/microbatches_per_step"] == count
    assert together["batch/row_imbalance"] < 1.25
    for key in ("loss", "entropy", "clip_ratio/region_mean", "batch/trained_tokens_per_step"):
        assert together[key] == pytest.approx(alone[key], rel=1e-5)
    for name in (name for name in expected if expected[name].any()):
        assert_same(gradients[name], expected[name], 2e-6)
    files = list((tmp_path / "alone").glob("*.safetensors"))
    assert len(files) == 2
    for file in files:
        saved = load_file(tmp_path / "together" / file.name)
        for name, tensor in load_file(file).items():
            assert_same(saved[name], tensor)


def save_after_failures(trainer, model, folder):
    trainer.connect(open_bucket(str(folder / "bucket")), str(model), 8)
    publish_next(trainer)
    trainer.compute_gradients([([1], [([2], [-9999.0], -1.0)])])
    with pytest.raises(noria.Error, match="not finite"):
        trainer.update()
    trainer.save_checkpoint(folder / "first")

    (folder / "bucket").rename(folder / "gone")
    (folder / "bucket").touch()
    with pytest.raises(noria.Error):
        publish_next(trainer)
    with pytest.raises(noria.Error):
        trainer.update()
    trainer.save_checkpoint(folder / "second")
    return trainer.steps


def test_a_bad_gradient_or_a_failed_upload_leaves_the_ranks_able_to_give_a_checkpoint(tiny, tmp_path):
    work = functools.partial(on_ranks, save_after_failures, tiny, {"use_peft": False}, tiny, tmp_path)
    with Ranks([work] * 2) as ranks:
        assert (ranks.result(0), ranks.result(1)) == (2, None)
    assert len(list(tmp_path.glob("*/optimizer.safetensors"))) == 2


def training(config):
    return functools.partial(noria.train, config, dataset=ROWS, reward_funcs=lower_half, resume=True)


def newest_state(folder):
    return load_file(max(folder.glob("bucket/checkpoints/*/state.safetensors")))


@pytest.mark.parametrize("use_peft", [True, False])
def test_a_run_resumes_with_other_numbers_of_ranks(tmp_path, use_peft):
    model, states = make_model(tmp_path / "model", "llama", torch.bfloat16), []
    # With these, the later steps change nothing, so their checkpoints show what was restored.
    frozen = {"learning_rate": 0.0, "adam_beta1": 1 - 1e-12, "adam_beta2": 1 - 1e-12}
    for count, steps, changes in [(2, 3, {}), (3, 5, frozen), (1, 6, frozen)]:
        config = settings(model, tmp_path / "out", use_peft=use_peft, max_steps=steps, save_steps=2, **changes)
        with Ranks([training(config)] * count) as ranks:
            assert {ranks.result(rank).parent for rank in range(count)} == {tmp_path / "out"}
        states.append(newest_state(tmp_path / "out"))

    records = read_metrics(tmp_path / "out")
    assert [record["batch/ranks"] for record in records] == [2, 2, 2, 3, 3, 1]
    # Every rank computes with the weights that the replicas serve.
    assert max(record["kl"] for record in records[3:]) < 1e-9
    for name, tensor in states[0].items():
        assert_same(states[1][name], tensor)
        assert_same(states[2][name], tensor)
    succeed("verify", tmp_path / "out/bucket")


@pytest.mark.parametrize(
    ("victim", "fate", "use_peft"),
    [(1, signal.SIGKILL, True), (1, signal.SIGKILL, False), (0, signal.SIGKILL, True), (1, signal.SIGSTOP, True)],
)
def test_a_dead_or_silent_rank_ends_the_others_with_an_error(tiny, tmp_path, victim, fate, use_peft):
    config = settings(tiny, tmp_path, max_steps=100_000, use_peft=use_peft, learning_rate=1e-5, save_steps=0)
    config["ddp_timeout"] = 10.0 if fate == signal.SIGSTOP else 1800.0
    with Ranks([training(config)] * 2) as ranks:
        wait_until(lambda: last_record(tmp_path)["step"] >= 2, 200)
        os.kill(ranks.processes[victim].pid, fate)
        assert "lost another rank" in str(ranks.result(1 - victim))
    # Only an adapter's state is whole on rank 0.
    assert any(tmp_path.glob("bucket/checkpoints/*.json")) == (victim == 1 and use_peft)


def slow_reward(**columns):
    if not hasattr(slow_reward, "slept"):
        slow_reward.slept = True
        time.sleep(12)
    return lower_half(**columns)


def test_waiting_for_a_batch_is_not_silence(tiny, tmp_path):
    work = functools.partial(training(settings(tiny, tmp_path, ddp_timeout=10.0)), reward_funcs=slow_reward)
    with Ranks([work] * 2) as ranks:
        assert ranks.result(0) == ranks.result(1) == tmp_path / "adapter"


def test_ranks_with_different_weights_are_refused(tiny, tmp_path):
    other = make_model(tmp_path / "other", "llama", torch.bfloat16)
    with Ranks([training(settings(model, tmp_path / "out")) for model in (tiny, other)]) as ranks:
        assert "ranks 0 and 1 have different weights" in str(ranks.result(0))


def test_torchrun_passes_sigterm_on_and_the_ranks_leave_a_whole_checkpoint(tiny, tmp_path):
    run = write_run(tmp_path, tiny, use_peft=False, max_steps=100_000, learning_rate=1e-5, save_steps=0)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", "-m", "noria", "train", run]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as agent:
        try:
            wait_until(lambda: agent.poll() is not None or last_record(tmp_path / "out")["step"] >= 2, 300)
            descendants = psutil.Process(agent.pid).children(recursive=True)
        finally:
            agent.terminate()
        output = agent.communicate(timeout=120)[0]
    last = last_record(tmp_path / "out")
    assert last["batch/ranks"] == 2, output
    assert f"saved step {last['step']} to the bucket" in output
    progress = json.loads(max(tmp_path.glob("out/bucket/checkpoints/*/progress.json")).read_text())
    assert progress["step"] == last["step"]
    assert not psutil.wait_procs(descendants, 30)[1]
