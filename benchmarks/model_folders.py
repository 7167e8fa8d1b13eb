"""The workloads' models, each with an end token that it practically never samples."""

import json
from pathlib import Path

from workloads import MODEL

SOURCES = {"dense": MODEL, "moe": "ibm-granite/granite-3.1-1b-a400m-instruct", "hybrid": MODEL}
END = "<empty_output>"
# Eight of Qwen3.5-0.8B's 24 layers, with SmolLM2's vocabulary: 216M weights.
HYBRID = {
    "model_type": "qwen3_5_text",
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 8,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL = {
    "dense": TINY | {"num_hidden_layers": 2},
    "moe": TINY | {"num_hidden_layers": 2, "logits_scaling": 1.0, "embedding_multiplier": 0.1},
    "hybrid": TINY | {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 1},
}


def _randomize(folder: Path, settings: dict, end: int) -> None:
    """Logits spread by about 4, and the end token's is 0."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    with torch.no_grad():
        head = model.lm_head.weight
        head[end] = 0
        model.model.norm.weight += 4 / head.norm(dim=1).mean() - 1
    model.to(torch.bfloat16).save_pretrained(folder)


def make_model(folder: Path, kind: str, changes: dict | None = None) -> Path:
    """With `changes` to its config, such as those of SMALL, a real model gets random weights too."""
    from noria.store.hub import model_folder

    source = model_folder(SOURCES[kind])
    end = json.loads((source / "vocab.json").read_text())[END]
    folder.mkdir()
    if kind == "hybrid" or changes:
        settings = HYBRID if kind == "hybrid" else json.loads((source / "config.json").read_text())
        _randomize(folder, settings | (changes or {}) | {"eos_token_id": end}, end)
    ends = {
        "config.json": {"eos_token_id": end},
        "generation_config.json": {"eos_token_id": end},
        "tokenizer_config.json": {"eos_token": END},
        "special_tokens_map.json": {"eos_token": END},
    }
    for file in source.iterdir():
        if (folder / file.name).exists():
            continue
        if file.name in ends:
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | ends[file.name]))
        else:
            (folder / file.name).symlink_to(file)
    return folder
