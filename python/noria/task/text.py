"""Between a run's text and its tokens. Text goes in once, as the prompt, and comes out only for the rewards."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.chat import Messages, for_template, read_tools
from noria.config.settings import Config
from noria.task import reasoning
from noria.task.data import Example
from noria.task.tool_calls.history import for_tokenizer

# Text that no template has of its own.
_PROBE = "noria7message{}."
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")


class TooLong(BadInput):
    """A prompt that leaves no room for the completion."""


class Text:
    def __init__(self, folder: Path, config: Config, context: int) -> None:
        from transformers import AutoTokenizer

        if not any((folder / name).exists() for name in _TOKENIZER_FILES):
            raise BadInput(f"{config.model} has no tokenizer files")
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
        except Exception as error:
            raise BadInput(f"cannot load the tokenizer of {config.model}: {error}") from None
        self._config = config
        self.context = context
        self.context_owner = "the model's"
        special = {
            number: token.content for number, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }
        # Without its tags, no reward could tell reasoning from the reply.
        self._tags = {number for number, text in special.items() if text in reasoning.TAGS}
        self._hidden = special.keys() - self._tags
        self._shown_roles: set[tuple[str, ...]] = set()

    @property
    def episode_context(self) -> int:
        return min(self.context, self._config.max_episode_tokens or self.context)

    def encode(self, example: Example) -> list[int]:
        """Throws TooLong, or BadInput if the prompt cannot be rendered."""
        try:
            text = self._text_of(example)
            # A template writes the special tokens itself, and text that the user has rendered has them too.
            bos = self.tokenizer.bos_token
            is_rendered = not isinstance(example.prompt, str) or bool(bos and text.startswith(bos))
            tokens = self.tokenizer(text, add_special_tokens=not is_rendered, verbose=False).input_ids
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
        if self._tags:
            return str(self.tokenizer.decode([token for token in tokens if token not in self._hidden]))
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def render(
        self, messages: Messages, tools: Sequence[Any] = (), ask: bool = True, options: Mapping[str, Any] | None = None
    ) -> list[int]:
        """With `ask`, the tokens end where the model's answer begins, or goes on if the last message is its own."""
        rendered = self._apply_template(messages, dict(options or {}) | ({"tools": list(tools)} if tools else {}), ask)
        return list(self.tokenizer(rendered, add_special_tokens=False, verbose=False).input_ids)

    def opens_reasoning(self, example: Example) -> bool:
        """Whether the completion begins within reasoning, because the prompt or its template has opened that."""
        prompt = example.prompt
        begun = not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"
        if begun and reasoning.reply_of(for_template(list(prompt[-1:]))[0]["content"]) is None:
            return True
        return reasoning.is_just_opened(self._text_of(example))

    def write_chat(self, messages: Messages, options: dict[str, Any], ask: bool) -> str:
        """With `ask`, the text ends where a new answer begins, whoever has spoken last."""
        ready, options = for_tokenizer(messages, self.tokenizer), self._config.chat_template_kwargs | options
        return str(self.tokenizer.apply_chat_template(ready, add_generation_prompt=ask, tokenize=False, **options))

    def template_options(self, example: Example) -> dict[str, Any]:
        own = example.columns.get("chat_template_kwargs") or {}
        own = json.loads(own) if isinstance(own, str) else own
        # A row may set the template's variables, but not bring a template of its own.
        options = {key: value for key, value in own.items() if value is not None and key != "chat_template"}
        if self._config.objective == "sft" and (tools := read_tools(example.columns.get("tools"), example.columnar)):
            options["tools"] = tools
        return options

    def _text_of(self, example: Example) -> str:
        if isinstance(example.prompt, str):
            return example.prompt
        options = self.template_options(example)
        self.check_roles(example.prompt, options)
        return self._apply_template(example.prompt, options)

    def check_roles(self, messages: Messages, options: dict[str, Any]) -> None:
        """Many templates pass over a message whose role, or whose place in the chat, they do not expect."""
        roles = tuple(message["role"] for message in messages)
        if roles in self._shown_roles:
            return
        probes = [message | {"content": _PROBE.format(place)} for place, message in enumerate(messages)]
        rendered = self._apply_template(probes, options)
        for place, role in enumerate(roles):
            # A template may show an answer's tool calls in place of its text.
            if role != "assistant" and _PROBE.format(place) not in rendered:
                raise ValueError(f"the model's chat template leaves out message {place + 1}, whose role is {role!r}")
        self._shown_roles.add(roles)

    def _apply_template(self, messages: Messages, options: dict[str, Any], ask: bool = True) -> str:
        messages = for_tokenizer(messages, self.tokenizer)
        continues = ask and messages[-1]["role"] == "assistant"
        if continues and messages[-1].get("tool_calls"):
            raise ValueError("the last message is a call to a tool, which the model cannot continue")
        if continues and not messages[-1]["content"]:
            messages, continues = messages[:-1], False
        rendered: str = self.tokenizer.apply_chat_template(
            messages,
            add_generation_prompt=ask and not continues,
            continue_final_message=continues,
            tokenize=False,
            **self._config.chat_template_kwargs | options,
        )
        return rendered
