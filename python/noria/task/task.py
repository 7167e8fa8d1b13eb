"""The user's part of a run: rows, rewards, agents, environments and tools. Opening it needs no model."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from noria._core import BadInput
from noria.config.settings import BUILTIN_REWARDS, Config, generated_by, names_a_model
from noria.task import builtin_rewards
from noria.task.agents.roster import Agent, Agents
from noria.task.data import Dataset, PromptForm, Row, open_dataset
from noria.task.demonstrations import DemonstrationForm
from noria.task.episodes.environments import Environments, Factory, Tool
from noria.task.reward_models import RewardModel, is_model
from noria.task.rewards import Reward, RewardFunc, name_rewards
from noria.task.streams import Stream, is_stream
from noria.task.user_code import UserCode


@dataclass(frozen=True)
class Given:
    """Python objects that replace the config's keys of the same names."""

    dataset: Iterable[Row] | None = None
    eval_dataset: Iterable[Row] | None = None
    reward_funcs: RewardFunc | str | Sequence[RewardFunc | str] | None = None
    environment_factory: Factory | Mapping[str, Factory] | None = None
    tools: Sequence[Tool] | None = None
    agent: Agent | Mapping[str, Agent] | None = None


@dataclass(frozen=True)
class Task:
    dataset: Dataset
    held_out: Dataset | None
    rewards: list[Reward]
    environments: Environments | None
    tools: list[Tool]
    agents: Agents | None

    @property
    def has_episodes(self) -> bool:
        return bool(self.environments or self.tools or self.agents)


def check_required(config: Config, given: Given) -> None:
    """An environment, an agent or a generated dataset may stand in for both."""
    if given.dataset is None and generated_by(config.dataset)[0]:
        return
    if config.objective == "sft" and given.dataset is None and not config.dataset:
        raise BadInput("dataset is required")
    for key in ("dataset", "reward_funcs") if config.objective == "grpo" else ("dataset",):
        if getattr(given, key) is None and not getattr(config, key) and not _has_environment(config, given):
            raise BadInput(f"{key} is required")


def demonstration_form(config: Config, optional: bool = False) -> DemonstrationForm:
    return DemonstrationForm(
        config.prompt_column, config.prompt_as_chat, config.system_prompt, optional, config.completion_column
    )


def prompt_form(config: Config, given: Given) -> PromptForm:
    if config.objective == "sft":
        return demonstration_form(config, _has_environment(config, given))
    return PromptForm(
        config.prompt_column, config.prompt_as_chat, config.system_prompt, _has_environment(config, given)
    )


def _has_environment(config: Config, given: Given) -> bool:
    return bool(given.environment_factory or config.environment_factory or given.agent or config.agent)


def open_task(config: Config, given: Given) -> Task:
    check_required(config, given)
    form = prompt_form(config, given)

    def rows_of(rows: Any, key: str, split: str) -> Dataset | None:
        if isinstance(rows, Dataset):
            return rows
        if is_stream(rows):
            return Stream(rows, key, form) if key == "dataset" else Dataset(list(rows), key, form)
        if rows is not None:
            return Dataset(rows, key, form)
        return open_dataset(source, split, form, config.dataset_config) if (source := getattr(config, key)) else None

    dataset = rows_of(given.dataset, "dataset", config.dataset_train_split)
    held_out = rows_of(given.eval_dataset, "eval_dataset", config.dataset_test_split)
    dataset = dataset or Dataset([{}], "the environment's own prompt", form)

    functions, factory, tools, agent = import_code(config, given)
    scored = [held_out] if config.objective == "sft" else [dataset, held_out]
    rewards = fit_rewards(config, functions, filter(None, scored), bool(factory))
    environments = Environments(factory) if factory else None
    agents = Agents(agent) if agent else None
    if agent and not isinstance(agent, Mapping) and (factory or tools):
        raise BadInput(
            "an agent brings its own tools and environment, so it cannot go with tools or environment_factory"
        )
    # Held-out episodes are judged by rewards, whatever the objective.
    needs_rewards = config.objective == "grpo" or (held_out and (environments or tools))
    if needs_rewards and not rewards and not agents and not (environments and environments.give_rewards):
        raise BadInput("reward_funcs is required" + (", or an environment with get_reward" if environments else ""))
    if config.reply_tool and not (environments or tools):
        raise BadInput("reply_tool needs an environment_factory or tools")
    return Task(dataset, held_out, rewards, environments, tools, agents)


def fit_rewards(
    config: Config, functions: list[RewardFunc], datasets: Iterable[Dataset], has_environment: bool
) -> list[Reward]:
    rewards = name_rewards(functions, config.reward_weights)
    for reward, rows in itertools.product(rewards, datasets):
        reward.check_signature([*rows.columns, *(["environments"] if has_environment else [])])
    return rewards


def import_code(config: Config, given: Given) -> tuple[list[RewardFunc], Any, list[Tool], Any]:
    """The rewards, the environment factory, the tools and the agent. None of them is called yet."""
    code = UserCode()

    def one_or_table(key: str) -> Any:
        if (objects := getattr(given, key)) is not None or not (named := getattr(config, key)):
            return objects
        if isinstance(named, dict):
            return {name: code.find(reference, key) for name, reference in named.items()}
        return code.find(named, key)

    def reward(name: Any) -> Any:
        if is_model(name) or (isinstance(name, str) and names_a_model(name)):
            return RewardModel(name)
        if not isinstance(name, str):
            return name
        if name in BUILTIN_REWARDS:
            return builtin_rewards.BuiltinReward(name, config.answer_column, config.generation_kwargs.stop)
        return code.find(name, "reward_funcs")

    chosen = config.reward_funcs if given.reward_funcs is None else given.reward_funcs
    rewards = list(map(reward, chosen if isinstance(chosen, list | tuple) else [chosen]))
    factory, agent = one_or_table("environment_factory"), one_or_table("agent")
    tools = [code.find(reference, "tools") for reference in config.tools] if given.tools is None else given.tools
    return rewards, factory, list(tools), agent
