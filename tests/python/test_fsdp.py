"""The transformers learner on several ranks, sharded by FSDP2 over real Gloo connections."""

import contextlib
import functools
import gc
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from commands import succeed
from families import change_config, load_family, make_family, quantize_to_fp8
from learners import assert_all_same, make_learner, tensors_of, train
from noria.models.checkpoint_layout import open_checkpoint
from rank_processes import Ranks
from runs import ROWS, lower_half, read_metrics, settings
from safetensors.torch import save_file
from states import joined_state
from tiny import load, make_adapter, make_model
from torch.distributed.tensor import DTensor
from trainers import BATCH, make_groups
from weights import assert_same_bits

import noria
from noria import _core

SMOOTH = {"learning_rate": 1e-3, "adam_epsilon": 1e-3}
# Each expert is a module, which gets no gradient on a rank where no token goes to it.
SEPARATE_EXPERTS = """
import torch
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaMLP

class Experts(torch.nn.ModuleList):
    def forward(self, x):
        output, choices = torch.zeros_like(x), x[..., : len(self)].argmax(-1)
        for choice in choices.unique():
            output[choices == choice] = self[choice](x[choices == choice])
        return output

class Mixture(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Experts(LlamaMLP(config) for _ in range(4))
"""


def on_ranks(work, cases, timeout=200):
    """Rank 0 does the work with each case's learner. The others return what they held meanwhile."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=200))
    results = []
    for folder, adapter, changes, *arguments in cases:
        before = held_bytes()
        group = dist.new_group(timeout=timedelta(seconds=200))
        learner = make_learner(folder, adapter, group, **changes)
        group.set_timeout(timedelta(seconds=timeout))
        if dist.get_rank() > 0:
            learner.assist()
            results.append(held_bytes() - before)
        else:
            with contextlib.ExitStack() as afterwards:
                afterwards.callback(learner.dismiss)
                results.append(work(learner, *arguments))
        del learner
    return results


def held_bytes():
    """Of every tensor in this process."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    local = [each.to_local() if isinstance(each, DTensor) else each for each in tensors]
    storages = [each.untyped_storage() for each in local if each.is_cpu and type(each).__module__.startswith("torch")]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def three_steps(learner, groups):
    record = learner.compute_gradients(_core.Batch(groups))
    gradients = {name: values.numpy() for name, values in learner.gradients().items()}
    # The second batch leaves all ranks but one with nothing to do.
    for batch in (groups, [(groups[0][0], groups[0][1][:1])], groups[1:]):
        last = train(learner, batch)
    return record, gradients, last, learner.state(), learner.weights()


def assert_ranks_agree_with_one(count, cases):
    with Ranks([functools.partial(on_ranks, three_steps, cases)] * count) as ranks:
        results = [ranks.result(rank) for rank in range(count)]
    for (folder, adapter, changes, groups), found in zip(cases, results[0], strict=True):
        expected = three_steps(make_learner(folder, adapter, **changes), groups)
        assert found[0]["batch/ranks"] == count
        for key in ("loss", "entropy", "clip_ratio/region_mean", "batch/trained_tokens_per_step"):
            assert found[0][key] == pytest.approx(expected[0][key], rel=1e-5, abs=1e-7)
        assert_all_same(found[1], expected[1])
        assert found[2]["grad_norm"] == pytest.approx(expected[2]["grad_norm"], rel=1e-4)
        assert_all_same(tensors_of(found[3]), tensors_of(expected[3]))
        if found[4] or expected[4]:
            assert_all_same(tensors_of(found[4]), tensors_of(expected[4]))
    return results


def test_four_ranks_hold_a_quarter_each_and_give_one_ranks_gradient(tmp_path):
    folder = make_model(tmp_path, "llama", hidden_size=128, intermediate_size=510)
    groups, size = make_groups(load(folder)), sum(x.nbytes for x in open_checkpoint(folder).values())
    full, lora = (folder, None, SMOOTH | {"use_peft": False}, groups), (folder, None, SMOOTH | {"lora_r": 1}, groups)
    _, *others = assert_ranks_agree_with_one(4, [full, lora])
    for in_full, with_lora in others:
        # The weights, their masters, gradients and two moments.
        assert in_full / (5 * size) == pytest.approx(0.25, abs=0.02)
        assert 0.2 < with_lora / size < 0.35


def test_ranks_agree_on_experts_recurrent_layers_towers_and_adapters(tmp_path):
    def case(family, adapter=None, **changes):
        folder = make_family(tmp_path / f"{family}{len(changes)}", family)
        adapter = adapter and make_adapter(folder, folder / "adapter", **adapter)
        with torch.no_grad():
            return folder, adapter, SMOOTH | changes, make_groups(load_family(folder, adapter))

    assert_ranks_agree_with_one(
        3,
        [
            case("qwen3_moe", use_peft=False, token_budget=60, gradient_checkpointing=True, beta=0.1),
            case("gemma3_multimodal", use_peft=False, importance_sampling_level="sequence"),
            case("bamba", token_budget=100),
            case("bloom", use_peft=False),
            # Its last layers read the keys of earlier ones. Its gradients are large, and so is their rounding.
            case("gemma4", gradient_checkpointing=True, adam_epsilon=0.03),
            case("mistral", {"use_dora": True, "modules_to_save": ["lm_head"]}, beta=0.1),
            case("gpt2", load_in_4bit=True),
        ],
    )


def test_ranks_agree_on_unused_experts_and_on_a_checkpoint_in_fp8(tmp_path):
    mixture, fp8 = make_model(tmp_path / "mixture", "llama"), make_family(tmp_path / "fp8", "mistral")
    groups, dense = make_groups(load(mixture)), open_checkpoint(mixture)
    tensors = {name.replace(".mlp.", f".mlp.{i}."): x.roll(i, 0) for name, x in dense.items() for i in range(4)}
    (mixture / "model.safetensors").unlink()
    save_file(tensors, mixture / "model.safetensors", {"format": "pt"})
    (mixture / "mixture.py").write_text(SEPARATE_EXPERTS)
    change_config(mixture, auto_map={"AutoModelForCausalLM": "mixture.Mixture"})
    quantize_to_fp8(fp8)
    trusted = SMOOTH | {"trust_remote_code": True}
    cases = [(mixture, trusted | {"use_peft": False}), (mixture, trusted), (fp8, SMOOTH)]
    assert_ranks_agree_with_one(2, [(folder, None, changes, groups) for folder, changes in cases])


def outlive_the_other_rank(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=200))
    learner = make_learner(folder, group=dist.group.WORLD)
    if dist.get_rank() > 0:
        os._exit(1)
    with pytest.raises(noria.Error, match="has lost another rank"):
        train(learner, BATCH)
    return len(learner.state())


def test_rank_0_names_a_lost_rank_and_still_has_an_adapters_state(tiny):
    with Ranks([functools.partial(outlive_the_other_rank, tiny)] * 2) as ranks:
        assert ranks.result(0) == 3 * 2 * 7 * 2


def give_up_wait_and_go_on(learner, groups):
    passes = []

    def between():
        passes.append(learner.state())
        if len(passes) == 2:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        learner.compute_gradients(_core.Batch(groups), between)
    with pytest.raises(_core.NotFinite):
        train(learner, [([1], [([2], [-9999.0], -1.0)])])
    time.sleep(12)
    return train(learner, BATCH)["grad_norm"]


def test_ranks_outlast_a_step_given_up_a_bad_gradient_and_a_wait_past_the_timeout(tiny):
    changes = {"use_peft": False, "token_budget": 60, "bf16": True}
    work = functools.partial(on_ranks, give_up_wait_and_go_on, [(tiny, None, changes, make_groups(load(tiny)))], 10)
    with Ranks([work] * 2) as ranks:
        [norm] = ranks.result(0)
    assert norm == pytest.approx(train(make_learner(tiny, **changes), BATCH)["grad_norm"], rel=0.02)


def test_a_replica_follows_four_ranks_and_two_resume_the_run(tmp_path):
    model, out, states = make_family(tmp_path / "model", "qwen3_moe", torch.bfloat16), tmp_path / "out", []
    # With these, the later steps change nothing, so their checkpoint shows what was restored.
    frozen = {"learning_rate": 0.0, "adam_beta1": 1 - 1e-12, "adam_beta2": 1 - 1e-12}
    for count, steps, changes in [(4, 4, {}), (2, 6, frozen)]:
        changes = changes | {"trainer": "transformers", "max_steps": steps}
        config = settings(model, out, use_peft=False, max_staleness=0, **changes)
        run = functools.partial(noria.train, config, dataset=ROWS, reward_funcs=lower_half, resume=True)
        with Ranks([run] * count) as ranks:
            assert [ranks.result(rank) for rank in range(count)] == [out / "model"] * count
        states.append(joined_state(out / "bucket"))

    records = read_metrics(out)
    assert [record["batch/ranks"] for record in records] == [4] * 4 + [2] * 2
    assert all(record["sync/changed_weights"] > 1000 for record in records[:3])
    for record in records:
        assert record["ratio"] == pytest.approx(1, abs=1e-4)
        assert record["kl"] < 1e-8
    assert_all_same(*states)
    assert len(list(out.glob("bucket/checkpoints/*/state-0000?-of-00004.safetensors"))) == 4
    succeed("verify", out / "bucket")
    base, result = open_checkpoint(model), open_checkpoint(out / "model")
    assert {name: (x.dtype, x.shape) for name, x in result.items()} == {n: (x.dtype, x.shape) for n, x in base.items()}
    assert_same_bits({"head": result["lm_head.weight"]}, {"head": states[0]["lm_head.weight"].bfloat16()})
