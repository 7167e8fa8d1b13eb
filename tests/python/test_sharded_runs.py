"""Full runs on FSDP2 ranks, each of which publishes and saves only what it holds."""

import functools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from commands import fail, succeed
from families import make_family
from learners import make_learner, tensors_of
from noria.config.file import make_config
from noria.config.options import publisher_options
from noria.learners.replica_split import serving_split_of
from noria.learners.transformers.sharding import rows_of
from noria.learners.transformers.state_parts import StateParts
from noria.learners.transformers.stored_boxes import boxes_of
from noria.models.checkpoint_layout import CheckpointLayout, open_checkpoint
from noria.models.loading import empty_causal_lm
from noria.store.buckets import open_bucket
from rank_processes import Ranks
from runs import ROWS, lower_half, read_metrics, settings
from safetensors.torch import load_file
from states import joined_state
from tiny import make_model
from trainers import make_trainer
from transformers import conversion_mapping, core_model_loading
from weights import assert_same_bits

import noria
from noria import _core

FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint-v3"
# Of the fixture's model.
SMALLEST = {"vocab_size": 5, "hidden_size": 2, "intermediate_size": 3, "num_hidden_layers": 1}
SMALLEST |= {"num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss", "gemma3_multimodal"])
def test_the_ranks_rows_are_boxes_that_make_up_the_checkpoint_once(tmp_path, family):
    stored = open_checkpoint(make_family(tmp_path, family))
    layout = CheckpointLayout(empty_causal_lm(tmp_path, torch.float32, False), stored)
    rebuilt = {name: torch.zeros_like(values) for name, values in stored.items()}
    for group in layout.groups:
        live = layout.to_live(group, stored)
        for rank in range(5):
            for box in boxes_of(layout, group, {name: values.shape for name, values in live.items()}, rank, 5):
                rows = rows_of(len(live[box.live]), rank, 5)
                place = tuple(slice(start, start + size) for start, size in zip(box.offset, box.size, strict=True))
                rebuilt[box.name][place] += box.within(live[box.live][rows.start : rows.stop].clone())
    assert_same_bits(rebuilt, stored)


def test_the_replicas_split_comes_from_the_settings_or_from_vllms_flags(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"num_experts": 8}))

    def cut(flags=(), **changes):
        config = make_config(settings(tmp_path, tmp_path, launch={"replica_args": list(flags)}, **changes))
        split = serving_split_of(config, tmp_path)
        return split and split("model.layers.0.mlp.experts.7.down_proj.weight", (8, 16))

    assert cut() is cut(["--max-model-len", "4"]) is None
    assert cut(["--", "-tp", "2", "--tensor_parallel_size=4"]) == noria.Cut(4, dim=1)
    assert cut(["--", "--tensor-parallel-size", "4", "--enable-expert-parallel"]) == noria.Cut(4, index=3)
    assert cut(["-tp=4", "-ep"], replica_tensor_parallel_size=2, replica_expert_parallel=False) == noria.Cut(2, dim=1)


def train_and_die_in_the_checkpoint_of_step_4(config):
    upload = StateParts.upload

    def upload_or_die(parts, number, bucket, folder, read_back):
        if dist.get_rank() == 2 and "-0000000004-" in folder:
            os._exit(1)
        return upload(parts, number, bucket, folder, read_back)

    with mock.patch.object(StateParts, "upload", upload_or_die), mock.patch.object(dist, "gather", None):
        return noria.train(config, dataset=ROWS, reward_funcs=lower_half)


def test_a_rank_that_dies_in_a_checkpoint_loses_no_finished_one_and_the_other_learner_goes_on(tmp_path):
    model, out = make_model(tmp_path / "model", "llama", torch.bfloat16), tmp_path / "out"
    config = settings(model, out, use_peft=False, max_staleness=0, save_steps=2, per_device_train_batch_size=16)
    first = config | {"trainer": "transformers", "max_steps": 10**6, "replica_tensor_parallel_size": 2}
    with Ranks([functools.partial(train_and_die_in_the_checkpoint_of_step_4, first)] * 3) as ranks:
        assert all("lost another rank" in str(ranks.result(rank)) for rank in (0, 1))
    assert [each.step for each in _core.list_checkpoints(open_bucket(str(out / "bucket")))] == [2]
    saved = joined_state(out / "bucket")
    succeed("pull", out / "bucket", "--step", 2, "-o", tmp_path / "pulled")
    weights = open_checkpoint(tmp_path / "pulled")
    assert_same_bits(weights, {name: saved[name].bfloat16() for name in open_checkpoint(model)})

    # With these, a step changes nothing, so its checkpoint shows what was restored.
    frozen = {"learning_rate": 0.0, "adam_beta1": 1 - 1e-12, "adam_beta2": 1 - 1e-12, "max_steps": 3}
    noria.train(config | frozen | {"trainer": "native"}, dataset=ROWS, reward_funcs=lower_half, resume=True)
    torch.testing.assert_close(joined_state(out / "bucket"), saved, rtol=1e-6, atol=1e-10)
    assert [(record["batch/ranks"], record["kl"] < 1e-8) for record in read_metrics(out)] == [(3, True)] * 2 + [
        (1, True)
    ]
    assert not list(out.glob("bucket/checkpoints/*-0000000004-*/*"))
    succeed("verify", out / "bucket")
    next(out.glob("bucket/checkpoints/*/state-00002-of-00003.safetensors")).write_bytes(b"")
    assert "the checkpoint of step 2 failed" in fail(1, "verify", out / "bucket")


def take_over(trainer, folder, model):
    bucket = open_bucket(str(folder))
    options = publisher_options(make_config(settings(model, folder)), str(model))
    checkpoint = _core.read_checkpoint_for(trainer, [bucket], None)
    lease = _core.Lease(bucket, request_to_resume())
    return _core.RunState(trainer, lease, checkpoint, options, _core.CheckpointOptions())


def resume_the_fixture(model, folder):
    """With the checkpoint's k_proj shuffled, as some families have it, so that no rank holds a box of it."""
    dist.init_process_group("gloo")
    shuffle = core_model_loading.WeightConverter("k_proj.weight", "k_proj.weight", [Reversed()])
    conversion_mapping.register_checkpoint_conversion_mapping("llama", [shuffle], overwrite=True)
    learner = make_learner(model, group=dist.group.WORLD, use_peft=False)
    if dist.get_rank() > 0:
        return learner.assist()
    trainer = _core.Trainer(learner, model)
    first = take_over(trainer, folder, model)
    found = trainer.steps, learner.state()
    trainer.flush()
    # A successor fences off its versions and its checkpoints.
    _core.Lease(first.lease.bucket, request_to_resume())
    with pytest.raises(noria.Error, match="taken over"):
        # Whichever call comes after the upload has failed.
        trainer.publish(first.version + 1)
        trainer.flush()
    with pytest.raises(noria.Error, match="taken over"):
        first.checkpoint_now(open_bucket(str(folder / "rescue")))
    first.close()
    learner.dismiss()
    return found


def request_to_resume():
    request = _core.LeaseRequest()
    request.resume = True
    return request


class Reversed(core_model_loading.ConversionOps):
    def convert(self, tensors, source_patterns, target_patterns, **_):
        (values,) = tensors.values()
        return {target_patterns[0]: (values[0] if isinstance(values, list) else values).flip(0)}

    @property
    def reverse_op(self):
        return self


def test_a_stored_checkpoint_of_two_ranks_resumes_on_three_past_a_damaged_one_and_on_one(tmp_path):
    model, expected = make_model(tmp_path / "model", "llama", **SMALLEST), joined_state(FIXTURE)
    native = make_trainer(model, use_peft=False)
    take_over(native, shutil.copytree(FIXTURE, tmp_path / "native"), model).close()
    native.save_state(tmp_path / "state")
    assert_same_bits(load_file(tmp_path / "state"), expected)

    bucket = shutil.copytree(FIXTURE, tmp_path / "bucket")
    (record,) = bucket.glob("checkpoints/*.json")
    newer = shutil.copytree(record.with_suffix(""), record.with_name("000001-0000000002-9"))
    shutil.copy(record, newer.with_suffix(".json"))
    (newer / "state-00002-of-00002.safetensors").write_bytes(b"cut")
    with Ranks([functools.partial(resume_the_fixture, model, bucket)] * 3) as ranks:
        steps, state = ranks.result(0)
    assert steps == native.steps == 1
    assert_same_bits(tensors_of(state), expected)
    succeed("pull", bucket, "-o", tmp_path / "pulled")
    weights = {name: expected[name].flip(0) if "k_proj" in name else expected[name] for name in open_checkpoint(model)}
    assert_same_bits(open_checkpoint(tmp_path / "pulled"), weights)
