"""What is particular to GPUs: bf16, fused attention, and steps that do not wait. Without one, it runs on the CPU."""

from collections import Counter

import pytest
import torch
from backends import BACKENDS, CUDA, VECTOR_BF16
from clients import replica
from tiny import assert_same, load, logprobs, make_adapter, make_model
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from trainers import make_groups, make_trainer, reference_loss, trained_parameters

import noria

# The engine asks once for each head size whether attention can be fused, so the stand-in has a size of its own.
FUSED, UNFUSED = 32, 12


def each_sequence(q, k, v, query_starts, key_starts):
    outputs = []
    for i in range(len(query_starts) - 1):
        runs = q[query_starts[i] : query_starts[i + 1]], *(x[key_starts[i] : key_starts[i + 1]] for x in (k, v))
        mask = causal_lower_right(len(runs[0]), len(runs[1]))
        heads_first = (run.transpose(0, 1).float()[None] for run in runs)
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)[0])
    return torch.cat(outputs, 1).transpose(0, 1)


def check_call(q, k, v, query_starts, key_starts, most_queries, most_keys, dropout, causal):
    """What PyTorch's CUDA kernel demands."""
    assert {x.dtype for x in (q, k, v)} == {torch.bfloat16} and all(x.is_contiguous() for x in (q, k, v))
    assert query_starts.dtype == key_starts.dtype == torch.int32 and (dropout, causal) == (0, True)
    assert (query_starts[-1], key_starts[-1]) == (len(q), len(k))
    assert (query_starts.diff().max(), key_starts.diff().max()) == (most_queries, most_keys)


@pytest.fixture(scope="module")
def flash_on_cpu():
    """A stand-in for PyTorch's FlashAttention operators, which exist only for GPUs."""

    def forward(q, k, v, *sizes):
        check_call(q, k, v, *sizes[:6])
        kept = torch.zeros(q.shape[1], len(q)), torch.zeros(2), torch.zeros(()), torch.zeros(0)
        return each_sequence(q, k, v, *sizes[:2]).bfloat16(), *kept

    def backward(d_out, q, k, v, out, log_normalizer, *sizes):
        check_call(q, k, v, *sizes[:6])
        assert d_out.shape == out.shape == q.shape and log_normalizer.shape == (q.shape[1], len(q))
        with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            return torch.autograd.grad(each_sequence(*inputs, *sizes[:2]), inputs, d_out.float())

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[operation.overloadpacket.__name__] += 1
        return operation(*args, **kwargs or {})


def bf16_model(folder, head_dim, request):
    if head_dim == FUSED:
        request.getfixturevalue("flash_on_cpu")
    model = make_model(folder / "model", "qwen3", torch.bfloat16, head_dim=head_dim, num_key_value_heads=2)
    return model, make_adapter(model, folder / "adapter")


def error_of(gradients, exact):
    return torch.cat([(torch.as_tensor(gradients[name]) - exact[name]).flatten() for name in exact]).norm()


@pytest.mark.parametrize("backend", [VECTOR_BF16, "portable", CUDA])
@pytest.mark.parametrize("head_dim", [UNFUSED, FUSED])
@pytest.mark.parametrize("use_peft", [True, False])
def test_bf16_gradients_are_as_near_to_fp32_as_transformers_own(tmp_path, request, use_peft, head_dim, backend):
    folder, adapter = bf16_model(tmp_path, head_dim, request)
    adapter = adapter if use_peft else None
    groups = make_groups(load(folder, adapter))
    # Unclipped, because a rounding error that moves a token across the clip changes its whole gradient.
    loss = {"epsilon": 1.0, "epsilon_high": 100.0}

    def gradients(model):
        reference_loss(model, groups, **loss).backward()
        return {name: weight.grad.float() for name, weight in trained_parameters(model).items()}

    exact, theirs = gradients(load(folder, adapter)), gradients(load(folder, adapter).bfloat16())
    trainer = make_trainer(folder, adapter, backend, bf16=True, use_peft=use_peft, token_budget=150, **loss)
    trainer.compute_gradients(groups)
    assert 0.1 * error_of(theirs, exact) < error_of(trainer.gradients(), exact) < 1.5 * error_of(theirs, exact)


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


def test_bf16_needs_bf16_weights(tiny):
    with pytest.raises(noria.BadInput, match="BF16"):
        make_trainer(tiny, bf16=True)
