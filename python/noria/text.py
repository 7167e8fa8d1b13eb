"""Between a run's text and its tokens. Text goes in once, as the prompt, and comes out only for the rewards."""

from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.config import Config
from noria.data import Example


class Text:
    def __init__(self, folder: Path, config: Config, context: int) -> None:
        from transformers import AutoTokenizer

        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise BadInput(f"{config.model} has no tokenizer files")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise BadInput(f"cannot load the tokenizer of {config.model}: {error}") from None
        self._config = config
        self._context = context

    def encode(self, example: Example) -> list[int]:
        """Throws BadInput if the prompt cannot be rendered, or leaves no room for the completion."""
        try:
            tokens: list[int] = self._tokenize(example.prompt)
        except Exception as error:
            raise BadInput(f"{example.origin}: cannot tokenize the prompt: {error}") from None
        if not tokens:
            raise BadInput(f"{example.origin}: the prompt has no tokens")
        if len(tokens) + self._config.max_completion_length > self._context:
            raise BadInput(
                f"{example.origin}: the prompt's {len(tokens)} tokens and max_completion_length "
                f"({self._config.max_completion_length}) do not fit the model's context of {self._context}"
            )
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _tokenize(self, prompt: str | list[dict[str, Any]]) -> Any:
        if isinstance(prompt, str):
            return self._tokenizer(prompt, verbose=False)["input_ids"]
        rendered = self._tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, tokenize=False, **self._config.chat_template_kwargs
        )
        return self._tokenizer(rendered, add_special_tokens=False, verbose=False)["input_ids"]
