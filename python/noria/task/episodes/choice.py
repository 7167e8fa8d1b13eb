"""Who plays a row: its agent, or else Noria with the row's environment and the tools."""

from collections.abc import Callable

from noria._core import Ask
from noria.task.agents.episode import AgentEpisode
from noria.task.data import Example
from noria.task.episodes.environment_episode import EnvironmentEpisode
from noria.task.episodes.episode import Episode
from noria.task.episodes.mixed import SingleTurn
from noria.task.episodes.setup import EpisodeSetup


def new_episode(
    setup: EpisodeSetup, example: Example, ask: Callable[[int, Ask], None], on_end: Callable[[Episode], None]
) -> Episode:
    """Within `setup.hosting()`."""
    if not (own := setup.for_row(example)):
        return SingleTurn(setup, example, ask, on_end)
    if agent := own.agent_for(example):
        return AgentEpisode(own.host, own.policy, agent, example, ask, on_end)
    return EnvironmentEpisode(own, example, ask, on_end)
