"""Byte tokenizers under the real chat templates of families that call tools, with those families' special tokens."""

import importlib.util
import itertools
import re
from pathlib import Path

import tokenizers
import transformers

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The forecast for a city.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name."},
                "code": {"type": "string", "description": "Its postal code."},
                "days": {"type": "integer", "description": "How many."},
                "metric": {"type": "boolean", "description": "The units."},
                "hours": {"type": "array", "items": {"type": "number"}, "description": "Which."},
            },
        },
    },
}
CLOCK = {
    "type": "function",
    "function": {"name": "clock", "description": "The time.", "parameters": {"type": "object", "properties": {}}},
}
TOOLS = [WEATHER, CLOCK]
_SPECIAL = re.compile(r"<\|\w+\|>|\[/?[A-Z_]{4,}\]")
_EXTRA = {"llama": ["<|python_tag|>", "<|eom_id|>"], "mistral": ["[CALL_ID]"]}
_ENDS = {"llama": "<|eot_id|>", "mistral": "</s>"}


def tokenizer_with(template, eos, special=()):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", eos, *special, *_SPECIAL.findall(template)}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=eos, chat_template=template
    )


def tokenizer_of(name):
    """`name` is one of TRL's templates, or "granite" for that model's own tokenizer."""
    if name == "granite":
        return transformers.AutoTokenizer.from_pretrained(GRANITE)
    family = re.match("[a-z]+", name)[0]
    template = (TEMPLATES / f"{name}.jinja").read_text()
    return tokenizer_with(template, _ENDS.get(family, "<|im_end|>"), _EXTRA.get(family, ()))


def make_reciter(folder, tokenizer, *scripts):
    """A model that follows each piece of a script with the next. A script's first piece is the end of a prompt."""
    tokenizer.add_tokens([piece for script in scripts for piece in script[1:] if len(tokenizer.tokenize(piece)) > 1])
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=4096, bos_token_id=None, eos_token_id=None, **sizes
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    layer, embedding, head = model.model.layers[0], model.model.embed_tokens.weight, model.lm_head.weight
    for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, embedding, head):
        weight.zero_()
    added = tokenizer.get_added_vocab()
    chains = [[added.get(p) or tokenizer.encode(p, add_special_tokens=False)[-1] for p in script] for script in scripts]
    for axis, (token, following) in enumerate(dict(p for chain in chains for p in itertools.pairwise(chain)).items()):
        embedding[token, axis], head[following, axis] = 1, 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
