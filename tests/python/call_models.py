"""Byte tokenizers under the real chat templates of families that call tools, with those families' special tokens."""

import importlib.util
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
