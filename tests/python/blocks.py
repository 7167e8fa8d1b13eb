"""A tiny random model of each family that the C++ engine knows, in shapes that fill no vector."""

import copy

import torch
from families import SIZES, make_random

ODD = SIZES | {"hidden_size": 42, "intermediate_size": 37, "num_hidden_layers": 3, "num_attention_heads": 6}
ODD |= {"head_dim": 10}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 128}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
GEMMA = {"sliding_window": 11, "sliding_window_pattern": 2, "query_pre_attn_scalar": 7, "pad_token_id": 7}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 24}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA_NET |= {"linear_key_head_dim": 13, "linear_value_head_dim": 9}
HYBRID_EXPERTS = DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 21}

# The model_type, and how its config differs from ODD.
NATIVE = {
    "mistral": ("mistral", {"sliding_window": 37}),
    "ministral": ("ministral", {"sliding_window": 1, "layer_types": ["sliding_attention", *["full_attention"] * 2]}),
    "qwen2_windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3_yarn": ("qwen3", {"rope_parameters": YARN, "attention_bias": True}),
    "llama_linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0}}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9}),
    "gemma3": ("gemma3_text", GEMMA | {"final_logit_softcapping": 1.5}),
    "gemma3_multimodal": ("gemma3", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}),
    "granitemoe": (
        "granitemoe",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "tie_word_embeddings": True, "logits_scaling": 3.0}
        | {"embedding_multiplier": 6.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2},
    ),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_multimodal": ("qwen3_5", DELTA_NET | {"linear_conv_kernel_dim": 3}),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID_EXPERTS),
    "qwen3_5_moe_multimodal": ("qwen3_5_moe", HYBRID_EXPERTS),
}


def make_native(folder, family, dtype=torch.float32, saving=None, **changes):
    model_type, settings = NATIVE[family]
    return make_random(folder, model_type, copy.deepcopy(ODD | settings | changes), dtype, **saving or {})
