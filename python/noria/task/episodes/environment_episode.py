"""An episode with an environment or tools, on a thread of its own, so that one which blocks holds up no other."""

import copy
import inspect
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from noria._core import Answer, Ask
from noria.chat import text_of
from noria.task.data import Example, Messages
from noria.task.episodes.dialogue import Message
from noria.task.episodes.environments import Tool
from noria.task.episodes.episode import Episode
from noria.task.episodes.setup import EpisodeSetup
from noria.task.rewards import Transcript
from noria.task.user_code import describe, fit_keywords


class _Abandoned(BaseException):
    pass


class EnvironmentEpisode(Episode):
    def __init__(
        self,
        setup: EpisodeSetup,
        example: Example,
        ask: Callable[[int, Ask], None],
        on_end: Callable[[Episode], None],
    ) -> None:
        super().__init__(example, on_end)
        self._setup, self._ask = setup, ask
        self._pool = setup.environments.pool_for(example) if setup.environments else None
        self._environment: Any = None
        self._answers: queue.SimpleQueue[list[int] | None] = queue.SimpleQueue()
        # The user's call that is under way, and when it is overdue.
        self._waiting: tuple[str, float] | None = None

    def start(self) -> None:
        # A daemon, because nothing can end a thread that hangs.
        threading.Thread(target=self._run, name="noria-episode", daemon=True).start()

    def answer(self, call: int, answer: Answer) -> None:
        self._answers.put(answer.tokens)

    def abandon(self) -> None:
        if self._ending.acquire(blocking=False):
            self._answers.put(None)
        else:
            self.release()

    def release(self) -> None:
        environment, self._environment = self._environment, None
        if self._pool and self.transcript and environment is not None:
            self._pool.put_back(environment)

    def fail_if_overdue(self) -> None:
        if (waiting := self._waiting) and time.monotonic() > waiting[1]:
            self._end(None, f"{waiting[0]} took longer than environment_timeout")

    def _end(self, transcript: Transcript | None, failure: str | None) -> None:
        if self._ending.acquire(blocking=False):
            self._report(transcript, failure)

    def _run(self) -> None:
        try:
            self._end(self._play(), None)
        except _Abandoned:
            # Its next episode starts with a reset, whatever state this one has left it in.
            if self._pool and self._environment is not None and not self.failure:
                self._pool.put_back(self._environment)
        except BaseException as error:
            self._end(None, describe(error))

    def _play(self) -> Transcript:
        setup, config = self._setup, self._setup.config
        prompt = self._open()
        tools = setup.tools_for(self._environment)
        completion: Messages = []
        context: list[int] = []
        addition = setup.dialogue.opening(prompt, list(tools.values()))
        room = config.max_completion_length
        while len(context) + len(addition) + room <= setup.text.episode_context:
            context += addition
            sampled = self._sample(context, room)
            answer = setup.dialogue.read(sampled, context, list(tools.values()))
            context += sampled
            completion.append(answer)
            replies = self._reply_plainly(answer, tools) if config.reply_tool else self._run_tool_calls(answer, tools)
            if not replies:
                break
            addition = setup.dialogue.bridge(answer, replies, sampled[-1])
            room -= len(sampled) + len(addition) if config.completion_spans_turns else 0
            if room <= 0:
                self.cut_short = True
                break
            completion += replies
        else:
            if not completion:
                raise ValueError(
                    f"an opening of {len(addition)} tokens leaves no room within {setup.text.episode_context}"
                )
            self.cut_short = True
        has_reward = hasattr(self._environment, "get_reward")
        reward = self._call(self._environment.get_reward) if has_reward else None
        return Transcript(prompt, completion, self._environment, reward, type(self._environment).__name__)

    def _open(self) -> Messages:
        prompt = self._example.prompt
        *earlier, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        observation = self._reset()
        if observation is not None:
            last = last | {"content": text_of(last["content"]) + self._setup.dialogue.inert(observation)}
        return [*earlier, last]

    def _reset(self) -> Any:
        if not self._pool or not self._setup.environments:
            return None
        arguments = copy.deepcopy(self._setup.environments.reset_arguments(self._example))
        if (idle := self._pool.take_idle()) is not None:
            self._environment = idle
            try:
                return self._call(idle.reset, **fit_keywords(idle.reset, arguments))
            except Exception:
                # Whatever broke it in an earlier episode, or while it stood idle, should not cost this one too.
                self._environment = None
        self._environment = self._call(self._pool.make)
        return self._call(self._environment.reset, **fit_keywords(self._environment.reset, arguments))

    def _sample(self, context: list[int], room: int) -> list[int]:
        self._ask(self.turns, Ask(context, room))
        answer = self._answers.get()
        if answer is None:
            raise _Abandoned
        self.sampled += answer
        self.turns += 1
        return answer

    def _out_of_turns(self) -> bool:
        limit = self._setup.config.max_tool_calling_iterations
        self.cut_short = limit is not None and self.turns > limit
        return self.cut_short

    def _reply_plainly(self, answer: Message, tools: dict[str, Tool]) -> Messages:
        # The last answer is played too; only the reply to it goes unread.
        self.tool_calls += 1
        reply = self._call(tools[str(self._setup.config.reply_tool)], answer["content"])
        return [] if reply is None or self._out_of_turns() else [{"role": "user", "content": str(reply)}]

    def _run_tool_calls(self, answer: Message, tools: dict[str, Tool]) -> Messages:
        calls = answer.get("tool_calls") or []
        if not calls or self._out_of_turns():
            return []
        return [
            {"role": "tool", "name": call["function"]["name"], "content": str(self._use(tools, call["function"]))}
            | ({"tool_call_id": call["id"]} if "id" in call else {})
            for call in calls
        ]

    def _use(self, tools: dict[str, Tool], call: Message) -> Any:
        """A tool's exception is the model's to read, as in TRL."""
        self.tool_calls += 1
        try:
            if call["name"] not in tools:
                raise ValueError(f"unknown tool {call['name']}")
            return self._call(tools[call["name"]], **call.get("arguments", {}))
        except Exception as error:
            self.tool_failures += 1
            return {"error": str(error)}

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        start = time.monotonic()
        self._waiting = (
            getattr(function, "__qualname__", repr(function)),
            start + self._setup.config.environment_timeout,
        )
        try:
            result = function(*arguments, **keywords)
            if inspect.iscoroutine(result):
                result = self._setup.run_async(result)
            return result
        finally:
            self._waiting = None
            self.environment_s += time.monotonic() - start
            if self._ending.locked():
                raise _Abandoned
