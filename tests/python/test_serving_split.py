"""The cuts of well-known checkpoints. tests/interop compares them with what vLLM's loaders take."""

import pytest
from noria.sync.serving_split import serving_split
from noria.sync.shards import Cut

from noria import BadInput

# Qwen3-30B-A3B.
CONFIG = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128}
LAYER = "model.layers.3."


@pytest.mark.parametrize(
    ("name", "shape", "by_slices", "by_experts"),
    [
        ("self_attn.q_proj.weight", (4096, 2048), Cut(8, dim=0), ...),
        ("self_attn.q_proj.bias", (4096,), Cut(8, dim=0), ...),
        ("self_attn.k_proj.weight", (512, 2048), Cut(4, dim=0), ...),
        ("self_attn.o_proj.weight", (2048, 4096), Cut(8, dim=1), ...),
        ("self_attn.o_proj.weight_scale_inv", (16, 32), Cut(8, dim=1), ...),
        ("self_attn.o_proj.bias", (2048,), None, ...),
        ("self_attn.q_norm.weight", (128,), None, ...),
        ("self_attn.kv_a_proj_with_mqa.weight", (576, 2048), None, ...),
        ("mlp.gate.weight", (128, 2048), None, ...),
        ("mlp.shared_experts.up_proj.weight", (768, 2048), Cut(8, dim=0), ...),
        ("mlp.experts.17.up_proj.weight", (768, 2048), Cut(8, dim=0), Cut(8, index=1)),
        ("mlp.experts.127.down_proj.weight", (2048, 768), Cut(8, dim=1), Cut(8, index=7)),
        ("mlp.experts.15.down_proj.weight_scale_inv", (16, 6), None, Cut(8, index=0)),
        ("block_sparse_moe.experts.16.w2.weight", (2048, 768), Cut(8, dim=1), Cut(8, index=1)),
        ("mlp.experts.gate_up_proj", (128, 1536, 2048), Cut(16, dim=1), Cut(8, dim=0)),
        ("mlp.experts.gate_up_proj", (128, 2048, 1536), None, Cut(8, dim=0)),
        ("mlp.experts.down_proj", (128, 2048, 768), Cut(8, dim=2), Cut(8, dim=0)),
        ("mlp.experts.down_proj", (128, 2048, 2048), None, Cut(8, dim=0)),
    ],
)
def test_a_layer_s_tensors(name, shape, by_slices, by_experts):
    assert serving_split(CONFIG, 8)(LAYER + name, shape) == by_slices
    assert serving_split({"text_config": CONFIG}, 8, True)(LAYER + name, shape) == (
        by_slices if by_experts is ... else by_experts
    )
    assert serving_split(CONFIG, 1, True)(LAYER + name, shape) is None


def test_what_does_not_divide_evenly():
    split = serving_split(CONFIG | {"num_experts": 10, "num_key_value_heads": 3}, 4, expert_parallel=True)
    owners = [split(f"{LAYER}mlp.experts.{expert}.up_proj.weight", (8, 8)).index for expert in range(10)]
    assert owners == [0, 0, 0, 1, 1, 1, 2, 2, 3, 3]
    assert split("lm_head.weight", (151936, 2048)) == Cut(4, dim=0)
    assert split("lm_head.weight", (32004, 2048)) is None
    assert split(f"{LAYER}self_attn.k_proj.weight", (384, 2048)) is None
    assert split("model.visual.blocks.0.mlp.up_proj.weight", (64, 64)) is None
    with pytest.raises(BadInput, match="tensor_parallel must be an integer of 1 or more, and is 0"):
        serving_split(CONFIG, 0)
