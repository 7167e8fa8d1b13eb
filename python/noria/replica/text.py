"""The tokenizer and chat template of a replica."""

import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from noria._core import BadInput
from noria.engine import TextCodec
from noria.task.tool_calls.history import for_tokenizer

_logger = logging.getLogger("noria")


def text_codec(folder: Path, trust_remote_code: bool = False) -> TextCodec:
    """Where it can, through `tokenizers` alone until the first chat: that loads many times faster than transformers."""

    @functools.cache
    def whole() -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)

    file = folder / "tokenizer_config.json"
    try:
        settings = json.loads(file.read_bytes()) if file.exists() else {}
        if trust_remote_code and settings.get("auto_map"):
            return _through_transformers(whole())
        if (folder / "tokenizer.json").exists():
            return _through_tokenizers(Tokenizer.from_file(str(folder / "tokenizer.json")), settings, whole)
    except Exception as error:
        raise BadInput(f"cannot load the tokenizer in {folder}: {error}") from None
    try:
        return _through_transformers(whole()) if settings else TextCodec()
    except Exception as error:
        _logger.warning("prompts must be token ids, because the tokenizer in %s does not load: %s", folder, error)
        return TextCodec()


def _through_tokenizers(tokenizer: Tokenizer, settings: dict[str, Any], whole: Callable[[], Any]) -> TextCodec:
    codec = TextCodec()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    codec.encode = lambda text: tokenizer.encode(text).ids
    codec.decode = tokenizer.decode
    codec.encode_chat = lambda body: tokenizer.encode(_render(whole(), body), add_special_tokens=False).ids
    eos = settings.get("eos_token")
    eos_token = tokenizer.token_to_id(eos["content"] if isinstance(eos, dict) else eos) if eos else None
    codec.eos_tokens = [] if eos_token is None else [eos_token]
    return codec


def _through_transformers(tokenizer: Any) -> TextCodec:
    codec = TextCodec()
    codec.encode = tokenizer.encode
    # A model's head may have more rows than its tokenizer has tokens.
    known = len(tokenizer)
    codec.decode = lambda tokens: tokenizer.decode([t for t in tokens if t < known], skip_special_tokens=True)
    codec.encode_chat = lambda body: tokenizer.encode(_render(tokenizer, body), add_special_tokens=False)
    codec.eos_tokens = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return codec


def _render(tokenizer: Any, body: str) -> str:
    request = json.loads(body)
    text: str = tokenizer.apply_chat_template(
        for_tokenizer(request["messages"], tokenizer),
        tools=request.get("tools") or None,
        add_generation_prompt=request.get("add_generation_prompt", True),
        continue_final_message=request.get("continue_final_message", False),
        tokenize=False,
        # Named here so that the keywords cannot bring a template of their own.
        chat_template=None,
        **(request.get("chat_template_kwargs") or {}),
    )
    return text
