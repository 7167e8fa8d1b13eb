"""Reward functions with TRL's signature: finding them, and checking what they take and give."""

import copy
import functools
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from noria._core import BadInput, Error
from noria.data import Example

RewardFunc = Callable[..., Any]
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")


@dataclass(frozen=True)
class Answers:
    """Completions of one example."""

    example: Example
    tokens: list[list[int]]
    texts: list[str]

    def keywords(self) -> dict[str, Any]:
        """A copy for each call, so that one function cannot change what the next sees."""
        count, prompt = len(self.texts), self.example.prompt
        chat = [[{"role": "assistant", "content": text}] for text in self.texts]
        given = ([prompt] * count, self.texts if isinstance(prompt, str) else chat, self.tokens)
        columns = {name: [value] * count for name, value in self.example.columns.items()}
        return copy.deepcopy(columns | dict(zip(_ALWAYS_GIVEN, given, strict=True)))


@dataclass(frozen=True)
class Reward:
    name: str
    function: RewardFunc

    def check_signature(self, columns: Sequence[str]) -> None:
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
        return self._awaited(result, answers) if inspect.isawaitable(result) else self._checked(result, answers)

    async def _awaited(self, pending: Awaitable[Any], answers: Answers) -> list[float]:
        try:
            result = await pending
        except Exception as error:
            raise self._raised(error, answers) from error
        return self._checked(result, answers)

    def _raised(self, error: Exception, answers: Answers) -> Error:
        return Error(f"the reward {self.name} raised {_describe(error)} on {answers.example.origin}")

    def _checked(self, result: Any, answers: Answers) -> list[float]:
        problem = f"the reward {self.name} must return a finite number or None for each completion, but for"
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


def name_rewards(functions: Iterable[RewardFunc]) -> list[Reward]:
    rewards: dict[str, Reward] = {}
    for function in functions:
        if not callable(function):
            raise BadInput(f"a reward must be callable, not {function!r}")
        named = function.func if isinstance(function, functools.partial) else function
        name = stem = getattr(named, "__name__", type(named).__name__).strip("<>")
        while name in rewards:
            name = f"{stem}_{len(rewards) + 1}" if name == stem else f"{name}_"
        rewards[name] = Reward(name, function)
    return list(rewards.values())


def import_rewards(references: Sequence[str]) -> list[RewardFunc]:
    """Each reference is `FILE.py:FUNCTION`. A file is run once, and may import the files beside it."""
    import_file = functools.cache(_import_file)
    functions = []
    for reference in references:
        file, _, name = reference.rpartition(":")
        if not file.endswith(".py"):
            raise BadInput(f"reward_funcs takes FILE.py:FUNCTION, not {Path(reference).name!r}")
        module = import_file(Path(file))
        if not hasattr(module, name):
            raise BadInput(f"{file} does not define {name!r}")
        functions.append(getattr(module, name))
    return functions


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise BadInput(f"the reward file {path} does not exist")
    spec = importlib.util.spec_from_file_location(f"noria_rewards_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise BadInput(f"importing {path} raised {_describe(error)}") from error
    return module


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
