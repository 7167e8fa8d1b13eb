"""The extension module that needs torch. Importing this is slow, so commands do it last."""

import os

# Trainer and replicas may share cores. OpenMP reads this when torch loads; by default its idle threads spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Otherwise some CUDA operators go through Python, and wait for the GIL that rewards hold.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")

from noria.engine_check import check_engine

check_engine()

import torch

from noria._core import available_cores, set_thread_count
from noria._engine import (
    Model,
    NativeLearner,
    Replica,
    TextCodec,
    check_plain_lora,
    has_cuda_kernels,
    memory_of,
    read_model_config,
    set_up_process,
)

__all__ = [
    "Model",
    "NativeLearner",
    "Replica",
    "TextCodec",
    "check_plain_lora",
    "has_cuda_kernels",
    "memory_of",
    "read_model_config",
    "use_threads",
]


def use_threads(threads: int | None) -> None:
    """Sets the threads of this process's arithmetic. None is every core that it may use."""
    threads = threads or available_cores()
    torch.set_num_threads(threads)
    set_up_process(threads)
    set_thread_count(threads)
