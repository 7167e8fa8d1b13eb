"""The run's agents: which one plays a row, and what it is called with."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from noria._core import BadInput
from noria.task.data import Example, find_column
from noria.task.user_code import fit_keywords

Agent = Callable[..., Any]
_ACCESS = ("base_url", "api_key", "model")


class Agents:
    """One agent for every row, or several that the `environment` column chooses from."""

    def __init__(self, agent: Agent | Mapping[str, Agent]) -> None:
        self._named = isinstance(agent, Mapping)
        self.table = dict(agent) if isinstance(agent, Mapping) else {"": agent}
        for each in self.table.values():
            if not callable(each):
                raise BadInput(f"an agent must be callable, not {each!r}")

    def agent_for(self, example: Example) -> Agent | None:
        """None if the table has no agent for this row."""
        name = example.columns.get(find_column(example.columns, "environment") or "") if self._named else ""
        return self.table.get(name) if isinstance(name, str) else None


def keywords_for(agent: Agent, example: Example, access: Mapping[str, str]) -> dict[str, Any]:
    """Those that the agent takes. `access` has the address, the key and the model's name."""
    prompt = {"prompt": example.prompt} if example.prompt else {}
    return fit_keywords(agent, prompt | example.columns | dict(access))


def check_signature(agent: Agent, example: Example) -> None:
    keywords = keywords_for(agent, example, dict.fromkeys(_ACCESS, ""))
    try:
        inspect.signature(agent).bind(**keywords)
    except TypeError as error:
        offered = ", ".join([*_ACCESS, *(["prompt"] if example.prompt else []), *map(str, example.columns)])
        raise BadInput(f"{example.origin}: the agent cannot be called: {error}. It may take {offered}") from None
