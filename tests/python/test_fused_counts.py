"""The launches and the memory traffic of training, counted under the emulator.

The model has the proportions of Qwen2.5-1.5B at an eighth of its width, and as much vocabulary for each layer.
"""

import os
from collections import Counter

import pytest
import torch
from flash_stand_in import flash_stand_in
from operations import Operations
from tiny import make_model
from trainers import make_trainer

from noria import _engine

SIZES = {"hidden_size": 192, "intermediate_size": 1120, "num_attention_heads": 12, "head_dim": 16}
VOCABULARY_FOR_A_LAYER = 151936 // 8 // 28
GROUP = [(list(range(4)), [([first, *range(15)], [-6.0] * 16, 1.0) for first in range(4)])]
PRODUCTS_AND_ATTENTION = ("mm", "addmm", "Lora", "_flash_attention", "_to_copy")
# PyTorch's operator is three kernels, and two sums over the heads that share a key.
FLASH_BACKWARD_LAUNCHES = 5


def count_a_step(folder, backend, layers, architecture="qwen2"):
    """Launches and bytes, by operator or kernel."""
    sizes = SIZES | {"num_key_value_heads": 2, "num_hidden_layers": layers}
    model = make_model(folder, architecture, torch.bfloat16, vocab_size=VOCABULARY_FOR_A_LAYER * layers, **sizes)
    with flash_stand_in():
        trainer = make_trainer(model, backend=backend, bf16=True)
        # The first step also asks whether FlashAttention is there.
        trainer.compute_gradients([([1], [([2], [-6.0], 1.0)])])
        _engine.take_emulated_work()
        with Operations() as seen:
            trainer.compute_gradients(GROUP)
    launches, moved = seen.launches, seen.bytes
    launches["_flash_attention_backward"] *= FLASH_BACKWARD_LAUNCHES
    for name, work in _engine.take_emulated_work().items():
        launches[name], moved[name] = work
    return launches, moved


def one_layer(folder, backend, architecture="qwen2"):
    """With its share of the head."""
    less, more = (count_a_step(folder / f"{backend}-{n}", backend, n, architecture) for n in (2, 3))
    return [after - before for before, after in zip(less, more, strict=True)]


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3"])
def test_a_layer_takes_at_most_45_launches(tmp_path, architecture):
    launches, _ = one_layer(tmp_path, "emulated", architecture)
    print(launches.total(), dict(launches))
    assert launches["_flash_attention_forward"] == launches["Swiglu"] == 1
    assert launches.total() <= 45


def test_fusing_leaves_a_third_of_the_bytes_outside_products_and_attention(tmp_path):
    fused, unfused = (
        Counter({k: v for k, v in one_layer(tmp_path, backend)[1].items() if not k.startswith(PRODUCTS_AND_ATTENTION)})
        for backend in ("emulated", "portable")
    )
    print(fused.total(), dict(fused), unfused.total(), dict(unfused))
    assert 0 < fused.total() <= unfused.total() / 3


@pytest.mark.skipif(not os.environ.get("NORIA_REQUIRE_NVCC"), reason="only CI insists on nvcc")
def test_the_kernels_were_compiled_for_gpus():
    assert _engine.has_cuda_kernels()
