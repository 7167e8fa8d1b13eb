"""An episode's calls to the model: their limits, and the wait for their answers."""

import threading
import time
from collections.abc import Callable

from noria._core import Answer, Ask, Error
from noria.task.agents.policy import Policy
from noria.task.agents.protocol import ApiError, Limits, bad_key

# An agent that never stops must not fill the memory.
_MOST_CALLS = 1000
_MOST_STOPS = 64


class Line:
    """Any thread may call it. `ask` gets each call with its number, and the answer comes back through `deliver`."""

    def __init__(self, policy: Policy, ask: Callable[[int, Ask], None]) -> None:
        self._policy, self._ask = policy, ask
        self._changed = threading.Condition()
        self._answers: dict[int, Answer] = {}
        self._calls = self._waiting = 0
        self._closed = False
        self._idle_since, self._idle_before_s = time.monotonic(), 0.0
        self.has_met_a_limit = False

    @property
    def idle_s(self) -> float:
        """For how long no call has waited for the model."""
        with self._changed:
            return 0 if self._waiting else time.monotonic() - self._idle_since

    @property
    def total_idle_s(self) -> float:
        return self._idle_before_s + self.idle_s

    def sample(self, context: list[int], limits: Limits) -> list[Answer]:
        """Throws ApiError, also for whatever a replica would refuse, since that would end the run."""
        ask, calls = self._checked(context, limits), self._number(limits.n or 1)
        try:
            for call in calls:
                self._ask(call, ask)
        except Error:
            # The rollout has failed, and the trainer reports why.
            self.close()
        with self._changed:
            self._changed.wait_for(lambda: self._closed or all(call in self._answers for call in calls))
            if self._closed:
                raise bad_key()
            return [self._answers.pop(call) for call in calls]

    def deliver(self, call: int, answer: Answer) -> None:
        with self._changed:
            self._answers[call] = answer
            self._waiting -= 1
            self._idle_since = time.monotonic()
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def too_long(self, size: str) -> ApiError:
        self.has_met_a_limit = True
        return ApiError(
            f"This model's maximum context length is {self._policy.context} tokens. However, your messages resulted "
            f"in {size}, which leaves no room for an answer. Please reduce the length of the messages.",
            "context_length_exceeded",
        )

    def _checked(self, context: list[int], limits: Limits) -> Ask:
        config, vocabulary, stop_ids = self._policy.config, self._policy.vocabulary, limits.stop_token_ids or []
        if not context:
            raise ApiError("the prompt has no tokens")
        if (room := self._policy.context - len(context)) < 1:
            raise self.too_long(f"{len(context)} tokens")
        if (largest := max(context + stop_ids)) >= vocabulary:
            raise ApiError(f"the token {largest} is outside the model's vocabulary of {vocabulary}")
        if len(limits.stop) > (most := _MOST_STOPS - len(config.generation_kwargs.stop)):
            raise ApiError(f"stop takes at most {most} strings")
        return Ask(context, min(room, limits.max_tokens or room, config.max_completion_length), limits.stop, stop_ids)

    def _number(self, count: int) -> range:
        replies = self._policy.config.max_tool_calling_iterations
        most = _MOST_CALLS if replies is None else replies + 1
        with self._changed:
            if self._closed:
                raise bad_key()
            if self._calls + count > most:
                self.has_met_a_limit = True
                message = f"an episode gets at most {most} answers; max_tool_calling_iterations is one less than that"
                raise ApiError(message, "episode_limit_exceeded")
            self._idle_before_s += self.idle_s
            self._calls, self._waiting = self._calls + count, self._waiting + count
            return range(self._calls - count, self._calls)
