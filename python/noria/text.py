"""Between a run's text and its tokens. Text goes in once, as the prompt, and comes out only for the rewards."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.config import Config
from noria.data import Example, Messages


class TooLong(BadInput):
    """A prompt that leaves no room for the completion."""


class Text:
    def __init__(self, folder: Path, config: Config, context: int) -> None:
        from transformers import AutoTokenizer

        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise BadInput(f"{config.model} has no tokenizer files")
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise BadInput(f"cannot load the tokenizer of {config.model}: {error}") from None
        self._config = config
        self.context = context
        self.context_owner = "the model's"

    def encode(self, example: Example) -> list[int]:
        """Throws TooLong, or BadInput if the prompt cannot be rendered."""
        prompt = example.prompt
        try:
            tokens = self.tokenizer(prompt, verbose=False).input_ids if isinstance(prompt, str) else self.render(prompt)
        except Exception as error:
            raise BadInput(f"{example.origin}: cannot tokenize the prompt: {error}") from None
        if not tokens:
            raise BadInput(f"{example.origin}: the prompt has no tokens")
        if len(tokens) + self._config.max_completion_length > self.context:
            raise TooLong(
                f"{example.origin}: the prompt's {len(tokens)} tokens and max_completion_length "
                f"({self._config.max_completion_length}) do not fit {self.context_owner} context of {self.context}"
            )
        return list(tokens)

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def render(self, messages: Messages, tools: Sequence[Callable[..., Any]] = (), ask: bool = True) -> list[int]:
        """With `ask`, the tokens end where the model's answer begins."""
        options = ({"tools": list(tools)} if tools else {}) | self._config.chat_template_kwargs
        rendered = self.tokenizer.apply_chat_template(messages, add_generation_prompt=ask, tokenize=False, **options)
        return list(self.tokenizer(rendered, add_special_tokens=False, verbose=False).input_ids)
