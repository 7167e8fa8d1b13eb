"""The episodes of a mix, whose parts each have their own environment, or none."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping

from noria._core import Answer, Ask
from noria.config.settings import Config
from noria.task.data import Example
from noria.task.episodes.episode import Episode
from noria.task.episodes.setup import EpisodeSetup
from noria.task.rewards import Transcript
from noria.task.text import Text


class MixedSetup(EpisodeSetup):
    def __init__(self, config: Config, text: Text, parts: Mapping[str, EpisodeSetup]) -> None:
        """`parts` are those that have episodes."""
        super().__init__(config, text, None, [], next((part.agents for part in parts.values() if part.agents), None))
        self._parts = parts

    def for_row(self, example: Example) -> EpisodeSetup | None:
        return self._parts.get(example.part)

    @contextlib.contextmanager
    def hosting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in self._parts.values():
                stack.enter_context(part.hosting())
            yield


class SingleTurn(Episode):
    """A plain prompt and its completion, in a run whose every sample must be an episode."""

    def __init__(
        self, setup: EpisodeSetup, example: Example, ask: Callable[[int, Ask], None], on_end: Callable[[Episode], None]
    ) -> None:
        super().__init__(example, on_end)
        self._setup, self._ask = setup, ask

    def start(self) -> None:
        self._ask(0, Ask(self._setup.text.encode(self._example), self._setup.config.max_completion_length))

    def answer(self, call: int, answer: Answer) -> None:
        if self._ending.acquire(blocking=False):
            self.sampled, self.turns = answer.tokens, 1
            # The caller may hold the lock that the end needs. The rewards get the completion, not this transcript.
            threading.Thread(target=self._report, args=[Transcript([], [], None, None, ""), None], daemon=True).start()

    def abandon(self) -> None:
        self._ending.acquire(blocking=False)

    def fail_if_overdue(self) -> None:
        """It waits only for the model."""
