"""Reward functions with TRL's signature: naming them, and checking what they take and give."""

import copy
import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from noria._core import BadInput, Error, Insertion
from noria.task import reward_hooks
from noria.task.builtin_rewards import BuiltinReward
from noria.task.data import Example, Messages
from noria.task.reward_hooks import RewardLog, TrainerState
from noria.task.user_code import fit_keywords

RewardFunc = Callable[..., Any]
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")


@dataclass(frozen=True)
class Transcript:
    """What an episode has beyond a plain completion."""

    # With the environment's opening.
    prompt: Messages
    completion: Messages
    environment: Any
    # What the agent returned, or the environment's get_reward() if it has one, and the name that this goes by.
    reward: Any
    reward_name: str


@dataclass(frozen=True)
class Sampled:
    """What a teacher needs of a prompt's completions, and for each of their tokens the advantage that it gives."""

    prompt: list[int]
    completions: list[list[int]]
    logprobs: list[list[float]]
    # Only episodes have any.
    insertions: list[list[Insertion]] = field(default_factory=list)
    advantages: list[list[float]] = field(default_factory=list)


@dataclass(frozen=True)
class Answers:
    """Completions of one example."""

    example: Example
    tokens: list[list[int]]
    texts: list[str]
    transcripts: list[Transcript] | None = None
    # Whether the prompt has opened the model's reasoning.
    in_reasoning: bool = False
    sampled: Sampled | None = None

    @property
    def prompt(self) -> str | Messages:
        """What the first completion answers, with its environment's opening."""
        return self.transcripts[0].prompt if self.transcripts else self.example.prompt

    def keywords(self) -> dict[str, Any]:
        """Each entry is a copy, so that changing one changes no other, nor what the next function sees."""
        count, prompt = len(self.texts), self.example.prompt
        prompts: list[Any] = [prompt] * count
        completions: list[Any] = self.texts
        if self.transcripts:
            prompts = [transcript.prompt for transcript in self.transcripts]
            completions = [transcript.completion for transcript in self.transcripts]
        elif not isinstance(prompt, str):
            completions = [[{"role": "assistant", "content": text}] for text in self.texts]
        columns = {name: [value] * count for name, value in self.example.columns.items()}
        lists = columns | {"prompts": prompts, "completions": completions}
        keywords = {name: [copy.deepcopy(entry) for entry in entries] for name, entries in lists.items()}
        keywords["completion_ids"] = list(map(list, self.tokens))
        if self.transcripts and self.transcripts[0].environment is not None:
            keywords["environments"] = [transcript.environment for transcript in self.transcripts]
        return keywords


class BadResult(Error):
    """A reward has returned something else than a number or None for each completion."""


@dataclass(frozen=True)
class Reward:
    name: str
    function: RewardFunc
    weight: float = 1.0
    # It scores only the examples of this part of a mix.
    part: str = ""

    @property
    def none_means(self) -> str | None:
        if not isinstance(self.function, BuiltinReward):
            return None
        return f"{self.name} gives None where the column {self.function.column!r} is empty or cannot be read"

    def check_signature(self, columns: Sequence[str]) -> None:
        if isinstance(self.function, BuiltinReward):
            self.function.check_columns(columns)
        keywords = [*_ALWAYS_GIVEN, *columns, *reward_hooks.NAMES]
        try:
            inspect.signature(self.function).bind(**fit_keywords(self.function, dict.fromkeys(keywords)))
        except TypeError as error:
            raise BadInput(
                f"the reward {self.name} cannot be called: {error}. It may take the keywords {', '.join(keywords)}"
            ) from None

    def __call__(self, answers: Answers, state: TrainerState, log: RewardLog) -> list[float] | Awaitable[list[float]]:
        """One value for each completion, NaN where the function gave None. Throws BadResult, or whatever it raises."""
        hooks = {"trainer_state": state, "log_metric": log.log_metric, "log_extra": log.log_extra}
        keywords = fit_keywords(self.function, hooks | answers.keywords())
        if isinstance(self.function, BuiltinReward):
            keywords["in_reasoning"] = answers.in_reasoning
        result = self.function(**keywords)
        return self._awaited(result, answers) if inspect.isawaitable(result) else checked(self.name, result, answers)

    async def _awaited(self, pending: Awaitable[Any], answers: Answers) -> list[float]:
        return checked(self.name, await pending, answers)


def checked(name: str, result: Any, answers: Answers) -> list[float]:
    problem = f"the reward {name} must return a finite number or None for each completion, but for"
    count = len(answers.texts)
    try:
        values = [math.nan if value is None else value.__float__() for value in _entries(result)]
    except (TypeError, ValueError, AttributeError, OverflowError):
        values = [math.inf] * count
    if len(values) != count:
        raise BadResult(f"{problem} {count} completions it returned {len(values)} values ({answers.example.origin})")
    if any(map(math.isinf, values)):
        raise BadResult(f"{problem} {answers.example.origin} it returned {result!r:.200}")
    return values


def _entries(result: Any) -> Iterable[Any]:
    # Iterating over these would give numbers, but not the completions'.
    if isinstance(result, Mapping | set | bytes):
        raise TypeError
    return list(result)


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
