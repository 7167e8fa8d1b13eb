"""Whole runs in bf16, with the settings that a GPU gets by default. Two cases also run on the CPU."""

import pytest
import torch
from backends import CUDA
from families import make_family
from runs import LEARNERS, ROWS, lower_half, read_metrics, settings
from tiny import make_model
from weights import assert_same_bits, every_dtype, perturbed

import noria

ON_GPU = CUDA.marks


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), "qwen3", torch.bfloat16, head_dim=32, intermediate_size=104)


def train(model, out, resume=False, **changes):
    config = settings(model, out, **changes)
    noria.train(config, dataset=ROWS[:60], eval_dataset=ROWS[60:], reward_funcs=lower_half, resume=resume)
    return read_metrics(out)


def assert_on_policy(records):
    """The limits allow for bf16's noise."""
    assert all(record["grad_norm"] > 0 for record in records)
    assert [record["ratio"] for record in records] == pytest.approx([1] * len(records), abs=0.01)
    assert max(record["kl"] for record in records) < 1e-3


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("trainer", LEARNERS)
def test_a_tiny_model_learns(model, tmp_path, device, trainer):
    pace = {"max_steps": 160, "eval_steps": 160, "learning_rate": 0.002, "per_device_train_batch_size": 64}
    train(model, tmp_path, device=device, trainer=trainer, **pace)
    before, after = (record["eval/reward"] for record in read_metrics(tmp_path, "eval/reward"))
    assert after > before + 0.25


@pytest.mark.parametrize(
    ("device", "trainer", "replica_engine", "use_peft"),
    [
        ("cpu", "native", "builtin", False),
        pytest.param("cuda", "native", "builtin", False, marks=ON_GPU),
        pytest.param("cuda", "native", "transformers", True, marks=ON_GPU),
        pytest.param("cuda", "transformers", "builtin", True, marks=ON_GPU),
        pytest.param("cuda", "transformers", "transformers", False, marks=ON_GPU),
    ],
)
def test_a_run_is_on_policy_before_and_after_it_resumes(model, tmp_path, device, trainer, replica_engine, use_peft):
    config = {"device": device, "trainer": trainer, "replica_engine": replica_engine, "use_peft": use_peft}
    config |= {"max_staleness": 0, "save_steps": 2, "bf16": True, "beta": 0.01}
    train(model, tmp_path, max_steps=2, **config)
    records = train(model, tmp_path, resume=True, max_steps=4, **config)
    assert [record["step"] for record in records] == [1, 2, 3, 4]
    assert_on_policy(records)


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe", "qwen3_5_multimodal"])
def test_a_family_without_fused_kernels_is_on_policy(tmp_path, device, family):
    model = make_family(tmp_path / "model", family, torch.bfloat16)
    assert_on_policy(train(model, tmp_path / "out", device=device, max_staleness=0))


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_weights_on_a_device_are_published_and_followed_exactly(tmp_path, device):
    def moved(weights, to=device):
        return {name: tensor.to(to) for name, tensor in weights.items()}

    weights = every_dtype()
    served = moved(perturbed(weights, 0.5))
    with noria.Publisher(tmp_path) as publisher, noria.Follower(tmp_path) as follower:
        for seed, density in enumerate([0, 0.01, 1, 0.01]):
            weights = perturbed(weights, density, seed)
            follower.update(served, wait_for=publisher.publish(moved(weights)))
            assert_same_bits(moved(served, "cpu"), weights)
