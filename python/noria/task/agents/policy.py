"""The model in training, as all of a run's agents see it."""

import functools
from dataclasses import dataclass

from noria.config.settings import Config
from noria.task.episodes.dialogue import Dialogue
from noria.task.text import Text
from noria.task.tool_calls.parser import CallParser


@dataclass(frozen=True)
class Policy:
    config: Config
    text: Text
    dialogue: Dialogue
    vocabulary: int

    @property
    def context(self) -> int:
        return self.text.episode_context

    @functools.cached_property
    def parser(self) -> CallParser:
        """Throws BadInput if the model's way of writing calls is unknown, which matters only once tools are sent."""
        return CallParser(self.text.tokenizer)
