"""The launches and the memory traffic of training, counted under the emulator.

The model has the proportions of Qwen2.5-1.5B at an eighth of its width, and as much vocabulary for each layer.
"""

import os

import pytest
import torch
from flash_stand_in import flash_stand_in
from operations import Operations
from tiny import make_model
from trainers import make_trainer

from noria import _engine

SIZES = {"hidden_size": 192, "intermediate_size": 1120, "num_attention_heads": 12, "head_dim": 16}
VOCABULARY_FOR_A_LAYER = 151936 // 8 // 28
RANK = 8
GROUP = [(list(range(4)), [([first, *range(15)], [-6.0] * 16, 1.0) for first in range(4)])]
# A CPU also copies the head's operands to fp32, where a GPU's product widens them itself.
PRODUCTS_AND_ATTENTION = ("mm", "addmm", "_to_copy", "Lora", "_flash_attention")
# The same count for release 0175f0b, which had only ATen, with each of its norms as one operator.
UNFUSED_BYTES = 8_009_352
# PyTorch's operator is three kernels, and two sums over the heads that share a key.
FLASH_BACKWARD_LAUNCHES = 5


def count_a_step(folder, layers):
    """Launches and bytes, by operator or kernel."""
    sizes = SIZES | {"num_key_value_heads": 2, "num_hidden_layers": layers}
    model = make_model(folder, "qwen2", torch.bfloat16, vocab_size=VOCABULARY_FOR_A_LAYER * layers, **sizes)
    with flash_stand_in():
        trainer = make_trainer(model, backend="emulated", bf16=True, lora_r=RANK)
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


def test_a_layer_takes_at_most_45_launches_and_a_third_of_the_unfused_bytes(tmp_path):
    less, more = (count_a_step(tmp_path / str(layers), layers) for layers in (2, 3))
    launches, moved = (after - before for before, after in zip(less, more, strict=True))
    # SwiGLU's kernels also do some of the adapter's products. They read two factors for each 16 rows, and three back.
    column = SIZES["intermediate_size"] * 2
    moved["AdaptedSwiglu"] -= 4 * 2 * RANK * column
    moved["AdaptedSwigluBackward<1>"] -= 3 * RANK * column
    outside = sum(count for name, count in moved.items() if not name.startswith(PRODUCTS_AND_ATTENTION))
    print(f"{launches.total()} launches, and {outside / UNFUSED_BYTES:.3f} of the bytes")
    assert launches["_flash_attention_forward"] == launches["AdaptedSwiglu"] == 1
    assert (moved["AdaptedSwiglu"], moved["AdaptedSwigluBackward<1>"]) == (3 * 64 * column, 5 * 64 * column)
    assert launches.total() <= 45
    assert outside <= UNFUSED_BYTES / 3


@pytest.mark.skipif(not os.environ.get("NORIA_REQUIRE_NVCC"), reason="only CI insists on nvcc")
def test_the_kernels_were_compiled_for_gpus():
    assert _engine.has_cuda_kernels()
