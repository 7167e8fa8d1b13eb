"""Environment instances: making them, finding their tools, and using them again."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from noria._core import BadInput
from noria.task.data import Example, find_column
from noria.task.user_code import describe

Factory = Callable[[], Any]
Tool = Callable[..., Any]


def tools_of(environment: Any) -> list[Tool]:
    # From the class, because listing an instance's members evaluates its properties.
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    return [getattr(environment, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")]


class Pool:
    """The idle instances of one environment. Any thread may call it."""

    def __init__(self, factory: Factory) -> None:
        if not callable(factory):
            raise BadInput(f"an environment_factory must be callable, not {factory!r}")
        self.make = factory
        try:
            # It shows what the environment offers, and then plays like any other.
            self.specimen = factory()
        except (Exception, SystemExit) as error:
            raise BadInput(f"the environment_factory raised {describe(error)}") from error
        if not callable(getattr(self.specimen, "reset", None)):
            raise BadInput(f"the environment {type(self.specimen).__name__} has no reset method")
        self._idle = [self.specimen]

    def take_idle(self) -> Any | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def put_back(self, environment: Any) -> None:
        self._idle.append(environment)


class Environments:
    """One environment for every row, or several that the `environment` column chooses from."""

    def __init__(self, factory: Factory | Mapping[str, Factory]) -> None:
        self._named = isinstance(factory, Mapping)
        factories = factory if isinstance(factory, Mapping) else {"": factory}
        self.pools = {name: Pool(make) for name, make in factories.items()}

    @property
    def give_rewards(self) -> bool:
        return any(hasattr(pool.specimen, "get_reward") for pool in self.pools.values())

    def pool_for(self, example: Example) -> Pool:
        name = example.columns.get(find_column(example.columns, "environment") or "") if self._named else ""
        if not isinstance(name, str) or name not in self.pools:
            raise BadInput(f"{example.origin}: the environment {name!r} is not one of {list(self.pools)}")
        return self.pools[name]

    def reset_arguments(self, example: Example) -> dict[str, Any]:
        columns = {name: value for name, value in example.columns.items() if not self._named or name != "environment"}
        return {"prompt": example.prompt} | columns
