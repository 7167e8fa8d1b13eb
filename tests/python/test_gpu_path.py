"""What is particular to GPUs: bf16, fused attention, and steps that do not wait. Without one, it runs on the CPU."""

import pytest
import torch
from backends import BACKENDS, CUDA, VECTOR_BF16
from clients import replica
from flash_stand_in import flash_stand_in
from operations import Operations
from tiny import assert_same, load, logprobs, make_adapter, make_model
from trainers import assert_bf16_gradients_are_near, error_of, make_groups, make_trainer

import noria

FUSED, UNFUSED = 32, 12


@pytest.fixture(scope="module")
def flash_on_cpu():
    with flash_stand_in():
        yield


def bf16_model(folder, head_dim, request):
    if head_dim == FUSED:
        request.getfixturevalue("flash_on_cpu")
    model = make_model(folder / "model", "qwen3", torch.bfloat16, head_dim=head_dim, num_key_value_heads=2)
    return model, make_adapter(model, folder / "adapter")


@pytest.mark.parametrize("backend", [VECTOR_BF16, "portable", CUDA])
@pytest.mark.parametrize("head_dim", [UNFUSED, FUSED])
@pytest.mark.parametrize("use_peft", [True, False])
def test_bf16_gradients_are_as_near_to_fp32_as_transformers_own(tmp_path, request, use_peft, head_dim, backend):
    folder, adapter = bf16_model(tmp_path, head_dim, request)
    assert_bf16_gradients_are_near(folder, adapter if use_peft else None, backend, token_budget=150)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bf16_replica_serves_a_group_from_its_cache(tmp_path, request, backend):
    folder, adapter = bf16_model(tmp_path, FUSED, request)
    prompt, model = list(range(40)), load(folder, adapter)
    with replica(folder, backend, bf16=True) as server:
        server.load("a", adapter)
        for choice in server.finish(server.begin(prompt, model="a", n=4, max_tokens=10, seed=1))["choices"]:
            assert_same(choice["logprobs"]["token_logprobs"], logprobs(model, prompt, choice["token_ids"]), 0.03)


@pytest.mark.parametrize("backend", ["portable", CUDA])
def test_a_row_never_reads_the_device_or_dispatches_for_each_sample(tmp_path, request, backend):
    folder, adapter = bf16_model(tmp_path, FUSED, request)
    groups = make_groups(load(folder, adapter))
    trainer = make_trainer(folder, adapter, backend, bf16=True, importance_sampling_level="sequence", beta=0.1)
    trainer.compute_gradients(groups)
    with Operations() as few:
        trainer.compute_gradients([(groups[0][0], groups[0][1][:2])])
    with Operations() as many:
        trainer.compute_gradients(groups)
    assert few.counts == many.counts
    assert (many.counts["_flash_attention_forward"], many.counts["_flash_attention_backward"]) == (4, 2)
    assert not many.counts.keys() & {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}


@pytest.mark.parametrize("backend", ["portable", CUDA])
@pytest.mark.parametrize("bf16", [False, True])
def test_many_samples_on_a_long_prompt_are_gathered_a_bounded_piece_at_a_time(tmp_path, request, backend, bf16):
    folder, adapter = bf16_model(tmp_path, FUSED, request)
    samples = [([first, 3, first], [-5.0] * 3, first / 100 - 1) for first in range(200)]
    groups, loss = [([token % 250 for token in range(400)], samples)], {"epsilon": 1.0, "epsilon_high": 100.0}
    exact, trainer = make_trainer(folder, adapter, **loss), make_trainer(folder, adapter, backend, bf16=bf16, **loss)
    for each in (exact, trainer):
        each.compute_gradients(groups)
    expected = {name: torch.as_tensor(gradient) for name, gradient in exact.gradients().items()}
    size = error_of(dict.fromkeys(expected, 0), expected)
    assert error_of(trainer.gradients(), expected) < size * (0.05 if bf16 else 1e-5)
    if bf16:
        with Operations() as seen:
            trainer.compute_gradients(groups)
        assert seen.counts["_flash_attention_backward"] == 4


def test_bf16_on_a_cpu_needs_bf16_weights(tiny):
    with pytest.raises(noria.BadInput, match="BF16"):
        make_trainer(tiny, bf16=True)
