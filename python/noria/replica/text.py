"""The tokenizer and chat template of the built-in replica."""

import functools
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from noria._core import BadInput
from noria.chat import for_template
from noria.engine import TextCodec


def text_codec(folder: Path) -> TextCodec:
    """Through `tokenizers` alone until the first chat, because it loads many times faster than transformers."""
    codec = TextCodec()
    if not (folder / "tokenizer.json").exists():
        return codec
    settings = folder / "tokenizer_config.json"
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        eos = json.loads(settings.read_bytes()).get("eos_token") if settings.exists() else None
    except Exception as error:
        raise BadInput(f"cannot load the tokenizer in {folder}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    codec.encode = lambda text: tokenizer.encode(text).ids
    codec.decode = tokenizer.decode
    chat = _ChatTemplate(folder)
    codec.encode_chat = lambda body: tokenizer.encode(chat.render(json.loads(body)), add_special_tokens=False).ids
    eos_token = tokenizer.token_to_id(eos["content"] if isinstance(eos, dict) else eos) if eos else None
    codec.eos_tokens = [] if eos_token is None else [eos_token]
    return codec


class _ChatTemplate:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)

    def render(self, request: dict[str, Any]) -> str:
        text: str = self._tokenizer.apply_chat_template(
            for_template(request["messages"]),
            tools=request.get("tools") or None,
            add_generation_prompt=request.get("add_generation_prompt", True),
            continue_final_message=request.get("continue_final_message", False),
            tokenize=False,
            # Named here so that the keywords cannot bring a template of their own.
            chat_template=None,
            **(request.get("chat_template_kwargs") or {}),
        )
        return text
