"""A Llama folder as llama.cpp's file, with a vocabulary that lets its server return any sampled token."""

import json
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from tokenizers.decoders import ByteLevel


def _pairs_side_by_side(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """llama.cpp rotates neighbours, where transformers rotates a head's two halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def write_gguf(folder: Path, file: Path, dtype: str) -> Path:
    """`dtype` is f32, f16 or bf16."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary = json.loads((folder / "vocab.json").read_text())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    # The server answers 500 to a completion that is not UTF-8, so tokens that are parts of characters get other names.
    text = ByteLevel().decode
    names = sorted(vocabulary, key=vocabulary.get)
    writer.add_token_list([f"[{i}]" if "\ufffd" in text([name]) else name for i, name in enumerate(names)])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        for ending, heads in {"q_proj.weight": "num_attention_heads", "k_proj.weight": "num_key_value_heads"}.items():
            if name.endswith(ending):
                weight = _pairs_side_by_side(weight, config[heads])
        kind = gguf.GGMLQuantizationType[dtype.upper() if weight.dim() == 2 else "F32"]
        writer.add_tensor(
            tensor_names.get_name(name, [".weight"]), gguf.quantize(weight.float().numpy(), kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
