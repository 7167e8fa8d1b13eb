"""Reward functions with TRL's signature: naming them, and checking what they take and give."""

import copy
import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from noria._core import BadInput, Error
from noria.builtin_rewards import BuiltinReward
from noria.data import Example, Messages
from noria.user_code import describe

RewardFunc = Callable[..., Any]
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")


@dataclass(frozen=True)
class Transcript:
    """What an episode has beyond a plain completion."""

    # With the environment's opening.
    prompt: Messages
    completion: Messages
    environment: Any
    # What the environment's get_reward() gave, if it has one.
    reward: Any


@dataclass(frozen=True)
class Answers:
    """Completions of one example."""

    example: Example
    tokens: list[list[int]]
    texts: list[str]
    transcripts: list[Transcript] | None = None

    @property
    def prompt(self) -> str | Messages:
        """What the first completion answers, with its environment's opening."""
        return self.transcripts[0].prompt if self.transcripts else self.example.prompt

    def keywords(self) -> dict[str, Any]:
        """A copy for each call, so that one function cannot change what the next sees."""
        count, prompt = len(self.texts), self.example.prompt
        prompts: list[Any] = [prompt] * count
        completions: list[Any] = self.texts
        if self.transcripts:
            prompts = [transcript.prompt for transcript in self.transcripts]
            completions = [transcript.completion for transcript in self.transcripts]
        elif not isinstance(prompt, str):
            completions = [[{"role": "assistant", "content": text}] for text in self.texts]
        columns = {name: [value] * count for name, value in self.example.columns.items()}
        keywords = copy.deepcopy(columns | dict(zip(_ALWAYS_GIVEN, (prompts, completions, self.tokens), strict=True)))
        if self.transcripts and self.transcripts[0].environment is not None:
            keywords["environments"] = [transcript.environment for transcript in self.transcripts]
        return keywords


@dataclass(frozen=True)
class Reward:
    name: str
    function: RewardFunc
    weight: float = 1.0

    def check_signature(self, columns: Sequence[str]) -> None:
        if isinstance(self.function, BuiltinReward):
            self.function.check_columns(columns)
        keywords = [*_ALWAYS_GIVEN, *columns]
        try:
            inspect.signature(self.function).bind(**dict.fromkeys(keywords))
        except TypeError as error:
            raise BadInput(
                f"the reward {self.name} cannot be called: {error}. It gets the keywords {', '.join(keywords)}; "
                "take those that it does not need as **kwargs"
            ) from None

    def __call__(self, answers: Answers) -> list[float] | Awaitable[list[float]]:
        """One value for each completion, NaN where the function gave None."""
        try:
            result = self.function(**answers.keywords())
        except Exception as error:
            raise self._raised(error, answers) from error
        return self._awaited(result, answers) if inspect.isawaitable(result) else checked(self.name, result, answers)

    async def _awaited(self, pending: Awaitable[Any], answers: Answers) -> list[float]:
        try:
            result = await pending
        except Exception as error:
            raise self._raised(error, answers) from error
        return checked(self.name, result, answers)

    def _raised(self, error: Exception, answers: Answers) -> Error:
        return Error(f"the reward {self.name} raised {describe(error)} on {answers.example.origin}")


def checked(name: str, result: Any, answers: Answers) -> list[float]:
    problem = f"the reward {name} must return a finite number or None for each completion, but for"
    count = len(answers.texts)
    try:
        values = [math.nan if value is None else value.__float__() for value in result]
    except (TypeError, ValueError, AttributeError, OverflowError):
        values = [math.inf] * count
    if len(values) != count:
        raise Error(f"{problem} {count} completions it returned {len(values)} values ({answers.example.origin})")
    if any(map(math.isinf, values)):
        raise Error(f"{problem} {answers.example.origin} it returned {result!r:.200}")
    return values


def name_rewards(functions: Iterable[RewardFunc], weights: Sequence[float] | None = None) -> list[Reward]:
    functions = list(functions)
    if weights is not None and len(weights) != len(functions):
        raise BadInput(f"reward_weights has {len(weights)} weights for {len(functions)} reward functions")
    rewards: dict[str, Reward] = {}
    for function, weight in zip(functions, weights or [1.0] * len(functions), strict=True):
        if not callable(function):
            raise BadInput(f"a reward must be callable, not {function!r}")
        named = function.func if isinstance(function, functools.partial) else function
        name = stem = getattr(named, "__name__", type(named).__name__).strip("<>")
        while name in rewards:
            name = f"{stem}_{len(rewards) + 1}" if name == stem else f"{name}_"
        rewards[name] = Reward(name, function, weight)
    return list(rewards.values())
