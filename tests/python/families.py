"""A tiny random model of each of many families, saved as its real checkpoints are."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import EOS, VOCABULARY, make_tokenizer

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}
# Shorter than the tests' samples.
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_chunk_size": 16}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

# The model_type, and how its config differs from SIZES. None leaves a key out.
FAMILIES = {
    "gpt2": ("gpt2", {"num_key_value_heads": None, "intermediate_size": None}),
    "gpt_neox": ("gpt_neox", {"num_key_value_heads": None}),
    "bloom": ("bloom", {"num_key_value_heads": None, "intermediate_size": None, "max_position_embeddings": None}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "phi3": ("phi3", {}),
    "olmo2": ("olmo2", {}),
    "cohere": ("cohere", {"logit_scale": 0.5}),
    "gemma2": ("gemma2", WINDOW | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}),
    "gemma3": ("gemma3_text", WINDOW),
    "gemma3_multimodal": ("gemma3", WINDOW),
    "gemma4": (
        "gemma4_text",
        WINDOW
        | {"num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2}
        # Its attention scores are not scaled, and wider heads would magnify rounding.
        | {"head_dim": 4, "global_head_dim": 6}
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    ),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS),
    "granitemoe": ("granitemoe", EXPERTS | {"logits_scaling": 3.0, "tie_word_embeddings": True}),
    "gpt_oss": ("gpt_oss", EXPERTS | WINDOW | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    ),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_multimodal": ("qwen3_5", DELTA_NET),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "bamba": ("bamba", MAMBA | {"attn_layer_indices": [1]}),
    "falcon_h1": ("falcon_h1", MAMBA | {"mamba_d_ssm": 64, "head_dim": 8, "lm_head_multiplier": 0.5}),
}
# What a multimodal model has beside its text half.
WRAPPERS = {
    "gemma3": {"vision_config": TOWER | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    "qwen3_5": {
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2}
        | {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}
    },
}
WRAPPERS["qwen3_5_moe"] = WRAPPERS["qwen3_5"]


def make_family(folder, family, dtype=torch.float32, **changes):
    model_type, settings = FAMILIES[family]
    settings = {key: value for key, value in (SIZES | settings).items() if value is not None or "token" in key}
    return make_random(folder, model_type, settings | changes, dtype)


def make_random(folder, model_type, settings, dtype=torch.float32, **saving):
    torch.manual_seed(0)
    if model_type in WRAPPERS:
        config = transformers.AutoConfig.for_model(model_type, text_config=settings, **WRAPPERS[model_type])
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        # Biases of zero and norms of one would hide mistakes in both.
        for weight in model.parameters():
            weight.normal_(0, 0.15) if weight.dim() > 1 else weight.add_(torch.randn_like(weight), alpha=0.15)
        # Most heads would otherwise forget their state within a token.
        for module in model.modules():
            if hasattr(module, "in_proj_a"):
                module.A_log.copy_(torch.linspace(-6, 2, len(module.A_log)))
    model.to(dtype).save_pretrained(folder, **saving)
    make_tokenizer().save_pretrained(folder)
    return folder


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def quantize_to_fp8(folder):
    """In blocks of 16 by 16. Returns the tensors that the checkpoint now stands for."""
    widened, stored = load_file(folder / "model.safetensors"), {}
    for name, values in widened.items():
        if not name.endswith("_proj.weight"):
            stored[name] = values
            continue
        scales = stored[f"{name}_scale_inv"] = 2.0 ** torch.randint(-9, -6, [size // 16 for size in values.shape])
        scales = scales.kron(torch.ones(16, 16))
        stored[name] = (values / scales).to(torch.float8_e4m3fn)
        widened[name] = stored[name].float() * scales
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    change_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return widened


def load_family(folder, adapter=None):
    """As a user of transformers and PEFT would, without dropout."""
    import peft

    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plain)
    return (peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).eval()
