"""Seeded tensors of every dtype, and changes to them."""

import torch

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64),
    *(torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu),
]


def raw(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def every_dtype(elements=3000):
    """Random bits, so NaNs of all kinds too, beside an empty tensor and a scalar."""
    torch.manual_seed(0)
    tensors = {"empty": torch.zeros(0, 3), "scalar é": torch.tensor(-0.0, dtype=torch.bfloat16)}
    for dtype in DTYPES:
        content = torch.randint(2 if dtype == torch.bool else 256, (elements * dtype.itemsize,), dtype=torch.uint8)
        tensors[str(dtype)] = content.view(dtype).reshape(-1, 10)
    return tensors


def perturbed(tensors, density, seed=1):
    """A copy with the lowest bit flipped in that share of the bytes, and in the first and last of each tensor."""
    torch.manual_seed(seed)
    result = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    for content in map(raw, result.values()):
        flips = torch.rand(content.shape) < density
        flips[:1] = flips[-1:] = True
        content ^= flips
    return result


def optimizer_step(tensor, rate, seed=1):
    """A step of the same size for every weight: large in ULPs for small weights, and mostly nothing for large ones."""
    torch.manual_seed(seed)
    master = tensor.float() * (1 + (torch.rand(tensor.shape) - 0.5) * torch.finfo(tensor.dtype).eps / 2)
    return (master + rate * torch.randn(tensor.shape)).to(tensor.dtype)


def assert_same_bits(actual, expected):
    actual, expected = dict(actual), dict(expected)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(raw(actual[name]), raw(tensor)), name
