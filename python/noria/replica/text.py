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
from noria.replica.chats import Chats

_logger = logging.getLogger("noria")
# The second ends a call. Many configs name only one end token, and the model would run on past the others.
_LLAMA_ENDS = ("<|eot_id|>", "<|eom_id|>")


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
    _take_chats(codec, Chats(whole), lambda text: tokenizer.encode(text, add_special_tokens=False).ids)
    eos = settings.get("eos_token")
    ends = filter(None, [eos["content"] if isinstance(eos, dict) else eos, *_LLAMA_ENDS])
    codec.eos_tokens = [token for token in map(tokenizer.token_to_id, ends) if token is not None]
    return codec


def _through_transformers(tokenizer: Any) -> TextCodec:
    codec = TextCodec()
    codec.encode = tokenizer.encode
    # A model's head may have more rows than its tokenizer has tokens.
    known = len(tokenizer)
    codec.decode = lambda tokens: tokenizer.decode([t for t in tokens if t < known], skip_special_tokens=True)
    _take_chats(codec, Chats(lambda: tokenizer), lambda text: tokenizer.encode(text, add_special_tokens=False))
    ends = [tokenizer.eos_token_id, *map(tokenizer.get_added_vocab().get, _LLAMA_ENDS)]
    codec.eos_tokens = [token for token in ends if token is not None]
    return codec


def _take_chats(codec: TextCodec, chats: Chats, encode: Callable[[str], list[int]]) -> None:
    codec.encode_chat = lambda body: encode(chats.render(body))
    codec.decode_calls = chats.decode_calls
    codec.read_calls = chats.read_calls
