"""A run's tasks, by the names of their `[mix]` tables. Without a mix there is one, whose name is empty."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from noria._core import BadInput
from noria.config.settings import Config, generated_by
from noria.task.data import Dataset, PromptForm
from noria.task.gym import Gym
from noria.task.streams import Stream
from noria.task.task import Given, Task, open_task, prompt_form
from noria.task.verifiers.environment import VerifiersEnvironment


@dataclass(frozen=True)
class Part:
    task: Task
    verifiers: VerifiersEnvironment | None = None


def open_parts(config: Config, given: Given) -> dict[str, Part]:
    if not config.mix:
        return {"": _open(config, given)}
    for key in ("dataset", "eval_dataset"):
        rows = getattr(given, key)
        if rows is not None and not (isinstance(rows, Mapping) and rows.keys() <= config.mix.keys()):
            raise BadInput(f"with a mix, {key} must map some of {list(config.mix)} to their rows")
    parts = {}
    for name, own in config.parts().items():
        with blaming(name):
            part = _open(own, _given_for(name, config, given))
            if isinstance(part.task.dataset, Stream):
                raise BadInput("a dataset in a mix must have a length")
        rewards = [dataclasses.replace(each, name=f"{name}/{each.name}", part=name) for each in part.task.rewards]
        parts[name] = dataclasses.replace(part, task=dataclasses.replace(part.task, rewards=rewards))
    return parts


@contextlib.contextmanager
def blaming(part: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        if not part:
            raise
        raise BadInput(f"mix.{part}: {error}") from error.__cause__


def _given_for(name: str, config: Config, given: Given) -> Given:
    """Objects stand for the keys above the tables, which a table's own keys outrank."""
    changes: dict[str, Any] = dict.fromkeys(config.mix[name].model_fields_set & vars(given).keys())
    changes |= {key: (getattr(given, key) or {}).get(name) for key in ("dataset", "eval_dataset")}
    return dataclasses.replace(given, **changes)


def _open(config: Config, given: Given) -> Part:
    package, name = generated_by(config.dataset if given.dataset is None else None)
    if not package:
        if config.dataset_options or generated_by(config.eval_dataset)[0]:
            key = "dataset_options" if config.dataset_options else f"eval_dataset = {config.eval_dataset!r}"
            raise BadInput(f'{key} needs a dataset "reasoning-gym:TASK" or "verifiers:TASKSET"')
        return Part(open_task(config, given))
    if given.eval_dataset is not None or config.eval_dataset not in (None, "", config.dataset):
        raise BadInput(f"{config.dataset} has held-out rows of its own, so leave out eval_dataset")
    config, evaluates = config.model_copy(update={"eval_dataset": None}), config.eval_dataset != ""
    part = (_open_gym if package == "reasoning-gym" else _open_verifiers)(name, config, given)
    return part if evaluates else dataclasses.replace(part, task=dataclasses.replace(part.task, held_out=None))


def _open_gym(name: str, config: Config, given: Given) -> Part:
    gym, form = (
        Gym(name, config.dataset_options, config.dataset_size, config.eval_dataset_size),
        prompt_form(config, given),
    )
    if "prompt_as_chat" not in config.model_fields_set:
        form = dataclasses.replace(form, as_chat=True)
    others: Any = config.reward_funcs if given.reward_funcs is None else given.reward_funcs
    others = list(others) if isinstance(others, list | tuple) else [others]
    weights = config.reward_weights
    if weights is not None and len(weights) != len(others):
        raise BadInput(f"reward_weights has {len(weights)} weights for {len(others)} reward functions")
    objects: dict[str, Any] = {"dataset": gym.training_rows(form), "eval_dataset": gym.held_out_rows(form)}
    config = config.model_copy(update={"reward_weights": [1.0, *weights] if weights else None})
    return Part(open_task(config, dataclasses.replace(given, **objects, reward_funcs=[gym.reward, *others])))


def _open_verifiers(name: str, config: Config, given: Given) -> Part:
    for key in ("agent", "environment_factory", "tools", "system_prompt"):
        if getattr(config, key) or getattr(given, key, None):
            raise BadInput(f"{config.dataset} plays its own episodes, so leave out {key}")
    environment, form = VerifiersEnvironment(name, config), PromptForm(optional=True)
    training, held_out = environment.rows(config.dataset_size, config.eval_dataset_size)
    objects: dict[str, Any] = {
        "dataset": Dataset(training, str(config.dataset), form),
        "eval_dataset": Dataset(held_out, f"{config.dataset} (held out)", form) if held_out else None,
    }
    return Part(open_task(config, dataclasses.replace(given, **objects, agent=environment.play)), environment)
