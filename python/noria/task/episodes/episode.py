"""What a run needs of an episode, whoever plays it."""

import abc
import threading
from collections.abc import Callable

from noria._core import Answer
from noria.task.data import Example
from noria.task.rewards import Transcript


class Episode(abc.ABC):
    """It passes each call to the model, with its number, to an `ask`. The answer comes back through `answer`.

    `on_end` is called once, with `transcript` or `failure` set, unless the episode is abandoned first.
    """

    def __init__(self, example: Example, on_end: Callable[["Episode"], None]) -> None:
        self._example, self._on_end, self.part = example, on_end, example.part
        # Taken for good by whoever ends it.
        self._ending = threading.Lock()
        self.sampled: list[int] = []
        self.transcript: Transcript | None = None
        self.failure: str | None = None
        self.turns = self.tool_calls = self.tool_failures = 0
        self.branches = 1
        self.cut_short = False
        self.environment_s = 0.0

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def answer(self, call: int, answer: Answer) -> None: ...

    @abc.abstractmethod
    def abandon(self) -> None: ...

    @abc.abstractmethod
    def fail_if_overdue(self) -> None: ...

    def release(self) -> None:  # noqa: B027
        """Lets a later episode use what this finished one has held for the rewards."""

    def _report(self, transcript: Transcript | None, failure: str | None) -> None:
        self.transcript, self.failure = transcript, failure and f"{self._example.origin}: {failure}"
        self._on_end(self)
