"""A stand-in for PyTorch's FlashAttention operators, which exist only for GPUs."""

import contextlib

import torch
from torch.nn.attention.bias import causal_lower_right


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
    assert {x.dtype for x in (q, k, v)} == {torch.bfloat16} and all(x.stride(-1) == 1 for x in (q, k, v))
    assert query_starts.dtype == key_starts.dtype == torch.int32 and (dropout, causal) == (0, True)
    assert (query_starts[-1], key_starts[-1]) == (len(q), len(k))
    assert (query_starts.diff().max(), key_starts.diff().max()) == (most_queries, most_keys)


@contextlib.contextmanager
def flash_stand_in():
    """The engine asks once for each head size whether it is there, so a size is used always with it or never."""

    def forward(q, k, v, *sizes):
        check_call(q, k, v, *sizes[:6])
        kept = torch.zeros(q.shape[1], len(q)), torch.zeros(2), torch.zeros(()), torch.zeros(0)
        return each_sequence(q, k, v, *sizes[:2]).bfloat16().contiguous(), *kept

    def backward(d_out, q, k, v, out, log_normalizer, *sizes):
        check_call(q, k, v, *sizes[:6])
        assert d_out.shape == out.shape == q.shape and log_normalizer.shape == (q.shape[1], len(q))
        autograd = torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False)
        with torch.inference_mode(False), autograd, torch.enable_grad():
            inputs = [x.clone().requires_grad_() for x in (q, k, v)]
            gradients = torch.autograd.grad(each_sequence(*inputs, *sizes[:2]), inputs, d_out.float())
        return tuple(gradient.contiguous() for gradient in gradients)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
