"""Runs that are interrupted, killed and taken over, and continue from the bucket alone."""

import asyncio
import contextlib
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from clients import server_process
from commands import succeed
from noria.config.file import make_config
from noria.config.options import publisher_options, trainer_options
from noria.store.buckets import open_bucket
from noria.task.data import Dataset
from noria.task.prompts import PromptOrder
from processes import PROCESSES
from runs import LEARNERS, ROWS, last_record, lower_half, read_metrics, settings
from safetensors.torch import load_file
from tiny import assert_same, make_model
from waiting import wait_until

import noria
from noria import _core, engine


def _train(config, rows, rewards, errors):
    try:
        noria.train(config, dataset=rows, reward_funcs=rewards, resume=True)
    except noria.Error as error:
        errors.send(str(error))


@contextlib.contextmanager
def trainer_process(config, rewards, rows=ROWS):
    errors, sender = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=_train, args=(config, rows, rewards, sender))
    process.start()

    def wait_for(condition):
        wait_until(lambda: errors.poll() or condition(), 300)
        assert not errors.poll(), errors.recv()

    try:
        yield wait_for, errors
    finally:
        process.kill()
        process.join()


def last_step(folder):
    return last_record(folder)["step"]


def saved_steps(bucket):
    return [checkpoint.step for checkpoint in _core.list_checkpoints(open_bucket(str(bucket)))]


def newest_progress(bucket):
    record = max(bucket.glob("checkpoints/*.json"))
    return json.loads((record.with_suffix("") / "progress.json").read_text())


@contextlib.contextmanager
def fleet(model, bucket, *flags):
    """The settings for a replica that outlives its trainers."""
    with server_process("serve", model, "--bucket", bucket, "--threads=1", "--max-loras=16", *flags) as replica:
        yield {"bucket": str(bucket), "replicas": [replica.url]}


@pytest.mark.parametrize("use_peft", [True, False])
@pytest.mark.parametrize("trainer", LEARNERS)
def test_an_interrupted_run_ends_with_the_weights_of_one_that_was_not(tmp_path, use_peft, trainer):
    # Most updates are too small to show in bf16, so a resume from rounded weights would lose them.
    model = make_model(tmp_path / "model", "qwen3", torch.bfloat16)
    common = {"max_steps": 6, "max_staleness": 0, "use_peft": use_peft, "learning_rate": 3e-4, "eval_steps": 2}
    common |= {"lr_scheduler_type": "cosine", "warmup_steps": 2, "trainer": trainer}
    # A logprob's last bits depend on the replica's batch, and can tip the rounding of a weight.
    common |= {"max_inflight_tasks": 1}

    def train(name, reward, **more):
        config = settings(model, tmp_path / name, **common | more)
        return noria.train(config, dataset=ROWS[:12], eval_dataset=ROWS[70:], reward_funcs=reward, resume=True)

    def failing(**keywords):
        if last_step(tmp_path / "first") >= 3:
            raise KeyboardInterrupt
        return lower_half(**keywords)

    with fleet(model, tmp_path / "whole-bucket", "--max-num-seqs=1") as remote:
        train("whole", lower_half, **remote)
    with fleet(model, tmp_path / "bucket", "--max-num-seqs=1") as remote:
        with pytest.raises(KeyboardInterrupt):
            train("first", failing, **remote)
        shutil.rmtree(tmp_path / "first")
        train("second", lower_half, **remote)

    expected, actual = (
        load_file(max(bucket.glob("checkpoints/*/state.safetensors")))
        for bucket in (tmp_path / "whole-bucket", tmp_path / "bucket")
    )
    assert expected.keys() == actual.keys()
    for name in expected:
        assert_same(actual[name], expected[name], 1e-4)
    for key in ("reward", "learning_rate", "eval/reward"):
        whole, resumed = ([(r["step"], r[key]) for r in read_metrics(tmp_path / n, key)] for n in ("whole", "second"))
        assert resumed == whole
    times = [record["time"] for record in read_metrics(tmp_path / "second", "time")]
    assert times == sorted(times)
    succeed("verify", tmp_path / "bucket")

    # A finished run needs no replica to give its result again.
    again = train("third", lower_half, **remote)
    for file in (tmp_path / "second" / again.name).iterdir():
        assert file.read_bytes() == (again / file.name).read_bytes()


class Stalls:
    """Scores so many groups, and then no more."""

    def __init__(self, groups):
        self.groups = groups

    async def __call__(self, **keywords):
        self.groups -= 1
        if self.groups < 0:
            await asyncio.Event().wait()
        return lower_half(**keywords)


@pytest.mark.parametrize("use_peft", [True, False])
@pytest.mark.parametrize("trainer", LEARNERS)
def test_killed_after_step_7_and_resumed_from_5_the_histories_never_mix(tiny, tmp_path, use_peft, trainer):
    bucket, folder = tmp_path / "bucket", tmp_path / "out"
    with fleet(tiny, bucket) as remote:
        config = settings(tiny, folder, max_steps=9, save_steps=5, max_staleness=1, use_peft=use_peft, **remote)
        with trainer_process(config | {"trainer": trainer}, Stalls(7 * 4)) as (wait_for, _):
            wait_for(lambda: saved_steps(bucket) == [5] and (bucket / "manifests/0000000007.json").exists())
            wait_for(lambda: last_step(folder) == 7)
        lost = read_metrics(folder)
        manifests = {path: path.read_bytes() for path in bucket.glob("manifests/*")}
        noria.train(config | {"keep_versions": 0}, dataset=ROWS, reward_funcs=lower_half, resume=True)

    steps = read_metrics(folder)
    assert [record["step"] for record in steps] == list(range(1, 10))
    assert steps[:5] == lost[:5]
    assert json.loads((folder / "run.json").read_text())["config"]["trainer"] == trainer
    assert steps[5]["version"] > lost[-1]["version"] + 1
    assert all(path.read_bytes() == content for path, content in manifests.items())
    # Step 6 was sampled by the restored weights alone. One update moves the ratio far more than this.
    assert steps[5]["kl"] < 1e-8 < 1e-5 < max(record["kl"] for record in lost + steps)
    assert len((folder / "logs/metrics-before-trainer-2.jsonl").read_text().splitlines()) == len(lost)
    succeed("verify", bucket)


def test_resumed_at_version_100_a_slow_trainer_stays_within_the_staleness_budget(tiny, tmp_path):
    rows = [row | {"prompt": row["prompt"] * 60} for row in ROWS]
    ahead = []

    def reward(**keywords):
        ahead.append(len(ahead) + 1 - (last_step(tmp_path / "out") - 100))
        return lower_half(**keywords)

    with fleet(tiny, tmp_path / "bucket") as remote:
        config = settings(tiny, tmp_path / "out", max_staleness=2, per_device_train_batch_size=8, **remote)
        noria.train(config | {"max_steps": 100, "learning_rate": 0}, dataset=rows, reward_funcs=lower_half)
        # Each sample gets a pass of its own, twice over.
        slow = {"max_steps": 112, "token_budget": 1, "gradient_checkpointing": True, "learning_rate": 1e-5}
        noria.train(config | slow, dataset=rows, reward_funcs=reward, resume=True)

    steps = read_metrics(tmp_path / "out")[100:]
    assert len(steps) == len(ahead) == 12
    assert steps[0]["version"] > 100
    # One group a step: that in training, and one for each version that it may lag.
    assert max(ahead) <= 3
    assert max(record["sample/staleness_max"] for record in steps) <= 2


class Number:
    """Every fifth prompt waits until a later one has been trained, or for 2 s if none has been admitted."""

    __name__ = "number"

    def __init__(self):
        self._steps = []

    async def __call__(self, index, trainer_state, **_):
        earlier = len(self._steps)
        self._steps.append(trainer_state.global_step)
        for _ in range(100):
            if index[0] % 5 == 0 and self._steps[-1] - self._steps[0] <= earlier:
                await asyncio.sleep(0.02)
        return index


@pytest.mark.parametrize("trainer", LEARNERS)
def test_three_kills_use_each_prompt_once_an_epoch_long_ones_included(tiny, tmp_path, trainer):
    rows = [row | {"index": index} for index, row in enumerate(ROWS[:20])]
    bucket = tmp_path / "bucket"
    with fleet(tiny, bucket) as remote:
        config = settings(tiny, "", max_steps=10**6, per_device_train_batch_size=8, save_steps=1, **remote)
        # A short queue and a long allowance, since no group may pass one that is in its last place.
        config |= {"trainer": trainer, "queue_maxsize": 24, "max_staleness": 12}
        for life in range(3):
            with trainer_process(config | {"output_dir": tmp_path / f"{life}"}, [Number(), lower_half], rows) as (
                wait,
                _,
            ):
                wait(lambda life=life: max(saved_steps(bucket), default=0) >= 15 * (life + 1) + 2)
        last = {"output_dir": tmp_path / "last", "max_steps": saved_steps(bucket)[-1] + 15}
        noria.train(config | last, dataset=rows, reward_funcs=[Number(), lower_half], resume=True)

    order = PromptOrder(Dataset(rows, "rows"), make_config(config | last).seed)
    trained = [round(record["rewards/number"]) for record in read_metrics(tmp_path / "last")]
    drawn = [order[place].columns["index"] for place in range(len(trained))]
    assert trained != drawn
    assert Counter(trained) == Counter(drawn)
    assert newest_progress(bucket)["open_prompts"] == []


def test_a_second_trainer_fences_off_the_first(tiny, tmp_path):
    bucket = tmp_path / "bucket"
    with fleet(tiny, bucket) as remote:
        config = settings(tiny, tmp_path / "first", max_steps=10**6, save_steps=2, learning_rate=1e-5, **remote)
        with trainer_process(config, lower_half) as (wait_for, errors):
            wait_for(lambda: saved_steps(bucket))
            second = config | {"output_dir": tmp_path / "second"}
            with pytest.raises(noria.BadInput, match=r"already holds run .* --resume"):
                noria.train(second, dataset=ROWS, reward_funcs=lower_half)
            with trainer_process(second, lower_half) as (wait_for_second, _):
                assert errors.poll(300)
                assert "another trainer has taken over" in errors.recv()
                wait_for_second(lambda: last_step(tmp_path / "second") > last_step(tmp_path / "first") + 3)
    assert not list(tmp_path.glob("first/checkpoint-*"))
    succeed("verify", bucket)


def test_what_would_change_a_checkpoints_meaning_is_refused(tiny, tmp_path):
    config = settings(tiny, tmp_path / "out", max_steps=2)
    noria.train(config, dataset=ROWS, reward_funcs=lower_half)
    before = sorted(tmp_path.glob("out/**/*"))
    other_model = shutil.copytree(tiny, tmp_path / "other")
    weights = other_model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\0")
    for change, rows, message in [
        ({"seed": 1}, ROWS, "another seed: it had 42, and this has 1"),
        ({"lora_alpha": 4}, ROWS, "another lora_alpha"),
        ({"use_peft": False}, ROWS, "another use_peft"),
        ({"model": str(other_model)}, ROWS, "another model"),
        ({}, ROWS[::-1], "another dataset"),
        ({"max_steps": 1}, ROWS, "has already done 2"),
        ({"bucket": str(tmp_path / "typo")}, ROWS, "is empty, but output_dir holds run"),
    ]:
        with pytest.raises(noria.BadInput, match=message):
            noria.train(config | change, dataset=rows, reward_funcs=lower_half, resume=True)
    assert sorted(tmp_path.glob("out/**/*")) == before


def test_a_stored_checkpoint_of_format_1_still_resumes(tiny, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/checkpoint-v1", tmp_path / "bucket")
    config = make_config(settings(tiny, tmp_path, lora_r=1, lora_target_modules=["layers.0.self_attn.k_proj"]))
    request = _core.LeaseRequest()
    request.resume = True
    bucket, trainer = open_bucket(str(folder)), _core.Trainer(engine.NativeLearner(tiny, trainer_options(config)), tiny)
    checkpoint = _core.read_newest_checkpoint([bucket])
    lease = _core.Lease(bucket, request)
    state = _core.RunState(
        trainer, lease, checkpoint, publisher_options(config, config.model), _core.CheckpointOptions()
    )
    state.close()

    assert (trainer.steps, lease.generation, state.prompts().next) == (1, 2, 4)
    trainer.save_checkpoint(tmp_path / "saved")
    saved = {name: t for file in tmp_path.glob("saved/*.safetensors") for name, t in load_file(file).items()}
    torch.testing.assert_close(saved, load_file(*folder.glob("checkpoints/*/state.safetensors")), rtol=0, atol=0)
