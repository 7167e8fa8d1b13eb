"""What a model's config says about it, and whether it can be trained. No weights are read."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noria._core import BadInput

# For models that have no table of positions, such as Mamba and BLOOM.
_ANY_CONTEXT = 32768
# bitsandbytes has a backward pass. The other two are widened as they load.
_QUANTIZATIONS = ("bitsandbytes", "mxfp4", "fp8")


@dataclass(frozen=True)
class ModelDescription:
    model_type: str
    max_positions: int
    vocab_size: int
    hidden_size: int
    eos_tokens: list[int]
    # The checkpoint's own `quant_method`. Such a model can only get an adapter.
    quantization: str | None


def describe(folder: Path, trust_remote_code: bool = False) -> ModelDescription:
    """Raises BadInput, with the reason, for a model that cannot work."""
    config = read_config(folder, trust_remote_code)
    text = config.get_text_config(decoder=True)
    limits = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len", "context_length"))
    eos = [getattr(part, "eos_token_id", None) for part in (config, text)]
    if (generation := folder / "generation_config.json").exists():
        eos.append(_read_json(generation).get("eos_token_id"))
    tokens = [token for ids in eos for token in (ids if isinstance(ids, list) else [ids]) if token is not None]
    return ModelDescription(
        config.model_type,
        next((limit for limit in limits if isinstance(limit, int) and limit > 0), _ANY_CONTEXT),
        text.vocab_size,
        getattr(text, "hidden_size", 1),
        list(dict.fromkeys(tokens)),
        quantization_of(config),
    )


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    """The config as transformers reads it, of a model that `describe` accepts."""
    import transformers

    written = _read_json(folder / "config.json")
    model_type = written.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        if "AutoConfig" not in written.get("auto_map", {}):
            raise BadInput(
                f"transformers {transformers.__version__} does not know the model_type {model_type!r} of {folder}"
            )
        if not trust_remote_code:
            raise _needs_trust(folder)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # Each family checks its own values, and raises what it likes.
    except Exception as error:
        raise BadInput(f"transformers cannot read {folder / 'config.json'}: {error}") from None
    if reason := _flaw(config):
        raise BadInput(f"{folder} holds a {config.model_type} model, which {reason}")
    auto_class(config, folder, trust_remote_code)
    return config


def auto_class(config: Any, folder: Path, trust_remote_code: bool) -> Any:
    """The class that loads the model with its language head."""
    import transformers

    for name, known in (
        ("AutoModelForCausalLM", transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        ("AutoModelForImageTextToText", transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    ):
        in_repository = name in (getattr(config, "auto_map", None) or {})
        if type(config) in known or (in_repository and trust_remote_code):
            return getattr(transformers, name)
        if in_repository:
            raise _needs_trust(folder)
    raise BadInput(f"{folder} holds a {config.model_type} model, which is not a causal language model")


def quantization_of(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    method = (settings if isinstance(settings, dict) else settings.to_dict()).get("quant_method", "bitsandbytes")
    return str(getattr(method, "value", method))


def _flaw(config: Any) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if getattr(config, "is_encoder_decoder", False):
        return "is an encoder-decoder; only causal language models can be trained"
    text = config.get_text_config(decoder=True)
    if (
        (config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False))
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or getattr(text, "is_causal", True) is False
    ):
        return "is an encoder, whose tokens see later ones; only causal language models can be trained"
    if not isinstance(getattr(text, "vocab_size", None), int):
        return "has no vocabulary, and so is not a causal language model"
    if (method := quantization_of(config)) and method not in _QUANTIZATIONS:
        return f"is quantized with {method} and cannot be trained; use the original weights, with load_in_4bit to fit"
    return None


def _needs_trust(folder: Path) -> BadInput:
    return BadInput(f"{folder} needs the code in its repository; read that, then set trust_remote_code = true")


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise BadInput(f"{file.parent} has no {file.name}") from None
    except ValueError as error:
        raise BadInput(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise BadInput(f"{file} does not hold a JSON object")
    return content
