"""What all of a run's episodes share: agents, environments, tools, the way they become tokens, and the limits."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine, Sequence
from typing import Any

from noria._core import BadInput
from noria.config.settings import Config
from noria.task.agents.host import Host
from noria.task.agents.policy import Policy
from noria.task.agents.roster import Agent, Agents, check_signature
from noria.task.data import Example
from noria.task.episodes.dialogue import Dialogue
from noria.task.episodes.environments import Environments, Tool, tools_of
from noria.task.text import Text


class EpisodeSetup:
    def __init__(
        self,
        config: Config,
        text: Text,
        environments: Environments | None,
        tools: Sequence[Tool],
        agents: Agents | None = None,
        vocabulary: int | None = None,
        service: contextlib.AbstractContextManager[None] | None = None,
    ) -> None:
        """Throws BadInput if the tools or the chat template will not do. `vocabulary` is the model's."""
        self.config, self.text, self.environments, self.agents = config, text, environments, agents
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting_loop = threading.Lock()
        self._standalone = list(tools)
        for tool in tools:
            if not callable(tool) or not hasattr(tool, "__name__"):
                raise BadInput(f"a tool must be a function with a name, not {tool!r}")
        specimens = [pool.specimen for pool in environments.pools.values()] if environments else [None]
        toolboxes = list(map(self.tools_for, specimens))
        self.dialogue = Dialogue(text, calls_tools=any(toolboxes) and not config.reply_tool)
        self.policy, self.host = Policy(config, text, self.dialogue, vocabulary or len(text.tokenizer)), Host(service)
        for offered in toolboxes if environments or tools else []:
            if config.reply_tool and config.reply_tool not in offered:
                raise BadInput(f"reply_tool is {config.reply_tool!r}, but the tools are {list(offered)}")
            self.dialogue.check(list(offered.values()))

    def hosting(self) -> contextlib.AbstractContextManager[None]:
        """Episodes are played within it. At its end no process of an agent's is left."""
        return self.host if self.agents else contextlib.nullcontext()

    def for_row(self, example: Example) -> "EpisodeSetup | None":
        """None for a row of a mix that takes a single turn."""
        return self

    def agent_for(self, example: Example) -> Agent | None:
        return self.agents.agent_for(example) if self.agents else None

    def check_row(self, example: Example) -> None:
        """Throws BadInput unless something can play it."""
        if agent := self.agent_for(example):
            check_signature(agent, example)
        elif self.environments:
            self.environments.pool_for(example)
        elif self.agents:
            raise BadInput(f"{example.origin}: its environment column names none of {list(self.agents.table)}")

    def tools_for(self, environment: Any) -> dict[str, Tool]:
        return {tool.__name__: tool for tool in [*self._standalone, *tools_of(environment)]}

    def run_async(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """On one event loop for all tools, since a client that they share is bound to its loop."""
        with self._starting_loop:
            if not self._loop:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_forever, args=[self._loop], name="noria-tools", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # A tool that exits has failed, as its task says, and the others go on.
        with contextlib.suppress(SystemExit):
            loop.run_forever()
