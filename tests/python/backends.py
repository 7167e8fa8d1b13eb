"""Where the engine can compute. The parity tests run on each, and on CUDA wherever there is a GPU."""

import pytest
import torch

from noria import _core

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"))
VECTOR_BF16 = pytest.param(
    "vector", marks=pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="this CPU lacks AVX512-BF16")
)
# "portable" is the GPU's kernels on the CPU.
BACKENDS = ["vector", "portable", CUDA]


def choose_backend(model_options, backend, bf16=False):
    model_options.bf16 = bf16
    if backend == "cuda":
        model_options.device = "cuda"
    else:
        model_options.cpu_kernels = _core.CpuKernels[backend]
