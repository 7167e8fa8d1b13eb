"""An episode that an agent plays."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

from noria._core import Answer, Ask
from noria.task.agents.host import Host
from noria.task.agents.line import Line
from noria.task.agents.policy import Policy
from noria.task.agents.roster import Agent, keywords_for
from noria.task.agents.routes import Routes
from noria.task.agents.tree import Tree
from noria.task.data import Example
from noria.task.episodes.episode import Episode
from noria.task.rewards import Transcript
from noria.task.user_code import describe

# For an agent whose episode is no longer wanted to end by itself, as it does when its next call is refused.
_GRACE_S = 10.0
_LONGEST_CAUSE = 1000


class AgentEpisode(Episode):
    def __init__(
        self,
        host: Host,
        policy: Policy,
        agent: Agent,
        example: Example,
        ask: Callable[[int, Ask], None],
        on_end: Callable[[Episode], None],
    ) -> None:
        super().__init__(example, on_end)
        self._host, self._agent, self._timeout_s = host, agent, policy.config.environment_timeout
        self._line, self._tree = Line(policy, ask), Tree()
        self._routes = Routes(policy, self._line, self._tree)
        self._runner = host.new_runner(self._timeout_s)
        self._access: dict[str, str] = {}

    def start(self) -> None:
        self._access = self._host.gateway.admit(self._routes)
        self._runner.start(functools.partial(_call, self._agent, self._example, self._access), self._returned)

    def answer(self, call: int, answer: Answer) -> None:
        self.sampled += answer.tokens
        self.turns += 1
        self._line.deliver(call, answer)

    def abandon(self) -> None:
        if self._access and self._ending.acquire(blocking=False):
            self._close(min(_GRACE_S, self._timeout_s))

    def fail_if_overdue(self) -> None:
        if self._access and self._line.idle_s > self._timeout_s:
            cause = f"the agent went {self._timeout_s:g} s without a call to the model, which is environment_timeout"
            self._finish(None, cause + self._last_refusal(), 0)

    def _returned(self, reward: Any, error: BaseException | None) -> None:
        prompt, completion = self._tree.transcript()
        failure = _describe_raised(error) if error is not None else _describe_bad_reward(reward)
        if not failure and not completion:
            failure = f"the agent returned without an answer from the model at its base_url{self._last_refusal()}"
        self._finish(None if failure else Transcript(prompt, completion, None, reward, "agent"), failure, _GRACE_S)

    def _finish(self, transcript: Transcript | None, failure: str | None, grace_s: float) -> None:
        if not self._ending.acquire(blocking=False):
            return
        self._close(grace_s)
        self.branches, self.environment_s = self._tree.branches(), self._line.total_idle_s
        self.cut_short = self._line.has_met_a_limit
        if transcript:
            self.tool_calls = sum(len(message.get("tool_calls", [])) for message in transcript.completion)
        # An error may quote a command line or a header.
        cause = failure and failure.replace(self._access["api_key"], "[api_key]")[:_LONGEST_CAUSE]
        self._report(transcript, cause and cause.encode(errors="backslashreplace").decode())

    def _close(self, grace_s: float) -> None:
        self._host.gateway.revoke(self._access)
        self._line.close()
        self._host.retire(self._runner, grace_s)

    def _last_refusal(self) -> str:
        return f"; its last refused call got: {refusal}" if (refusal := self._routes.last_refusal) else ""


def _call(agent: Agent, example: Example, access: dict[str, str]) -> Any:
    return agent(**copy.deepcopy(keywords_for(agent, example, access)))


def _describe_raised(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    shares_a_loop = isinstance(error, RuntimeError) and "loop" in str(error)
    return f"the agent raised {describe(error)}" + ("; each episode has its own event loop" if shares_a_loop else "")


def _describe_bad_reward(reward: Any) -> str | None:
    try:
        is_good = reward is None or not math.isinf(reward)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        is_good = False
    return None if is_good else f"the agent must return a finite number or None, not {reward!r}"
