"""Everything that a run reads, opened and checked before anything starts, the quickest checks first."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from noria._core import BadInput
from noria.config import Config
from noria.data import Dataset, Example, Row, open_dataset
from noria.hub import model_folder
from noria.prompts import PromptOrder
from noria.rewards import Reward, RewardFunc, import_rewards, name_rewards
from noria.run_folder import RunFolder
from noria.text import Text

_PROMPTS_CHECKED_AHEAD = 4096


@dataclass(frozen=True)
class Inputs:
    config: Config
    resume: bool
    folder: RunFolder
    model_folder: Path
    text: Text
    rewards: list[Reward]
    prompts: PromptOrder
    held_out: list[tuple[Example, list[int]]]


def open_inputs(
    config: Config,
    dataset: Sequence[Row] | None = None,
    eval_dataset: Sequence[Row] | None = None,
    reward_funcs: RewardFunc | Sequence[RewardFunc] | None = None,
    resume: bool = False,
) -> Inputs:
    """An argument replaces the config's key of the same name."""
    folder = RunFolder(config, resume)
    training = _dataset(dataset, "dataset", config.dataset, config.dataset_train_split)
    held_out = _dataset(eval_dataset, "eval_dataset", config.eval_dataset, config.dataset_test_split)
    if training is None:
        raise BadInput("dataset is required")
    if reward_funcs is None:
        reward_funcs = import_rewards(config.reward_funcs)
    rewards = name_rewards(reward_funcs if isinstance(reward_funcs, list | tuple) else [reward_funcs])  # type: ignore[list-item]
    if not rewards:
        raise BadInput("reward_funcs is required")
    for reward, rows in itertools.product(rewards, filter(None, [training, held_out])):
        reward.check_signature(rows.columns)

    from noria import engine

    files = model_folder(config.model, engine.read_model_config)
    text = Text(files, config, engine.read_model_config(files).max_positions)
    prompts = PromptOrder(training, config.seed)
    for number in range(min(len(training), config.max_steps * config.groups_per_step, _PROMPTS_CHECKED_AHEAD)):
        text.encode(prompts[number])
    examples = [held_out[i] for i in range(len(held_out))] if held_out else []
    encoded = [(example, text.encode(example)) for example in examples]
    return Inputs(config, resume, folder, files, text, rewards, prompts, encoded)


def _dataset(rows: Sequence[Row] | None, key: str, source: str | None, split: str) -> Dataset | None:
    if rows is not None:
        return Dataset(rows, key)
    return open_dataset(source, split) if source else None
