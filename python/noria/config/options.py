"""From a run's config to the core's option structs."""

from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from noria import _core
from noria.config.settings import Config
from noria.machine.devices import choose_device

_Options = TypeVar("_Options")


def _fill(options: _Options, config: Config, **values: object) -> _Options:
    """Each member gets the value given here, or else the config's value of the same name, if it has one."""
    for name in vars(type(options)):
        if name in Config.model_fields and name not in values:
            setattr(options, name, getattr(config, name))
    for name, value in values.items():
        setattr(options, name, value)
    return options


def trainer_options(config: Config) -> _core.TrainerOptions:
    targets = config.lora_target_modules
    modules = [targets] if isinstance(targets, str) else targets
    return _fill(
        _core.TrainerOptions(),
        config,
        model_name=config.model,
        model=_fill(_core.ModelOptions(), config, device=choose_device(config.device)),
        loss=_fill(_core.LossOptions(), config),
        optimizer=_fill(_core.OptimizerOptions(), config),
        lora=_fill(_core.LoraOptions(), config, r=config.lora_r, target_modules=modules) if config.use_peft else None,
    )


def rollout_options(config: Config, url: str, key: str) -> _core.RolloutOptions:
    options, episode_s = _core.RolloutOptions(), min(config.environment_timeout, 10**6)
    scale = config.scale_rewards
    return _fill(
        options,
        config,
        url=url,
        api_key=key,
        groups_per_step=config.groups_per_step,
        stop=config.generation_kwargs.stop,
        stop_token_ids=config.generation_kwargs.stop_token_ids,
        # The rewards and episodes have their own deadlines, which should be the ones to name a cause.
        stall_timeout=options.stall_timeout + timedelta(seconds=8 * config.reward_timeout + episode_s),
        scale_rewards=scale if isinstance(scale, str) else "group" if scale else "none",
    )


def publisher_options(config: Config, base_model: str) -> _core.WeightPublisherOptions:
    return _fill(_core.WeightPublisherOptions(), config, base_model=base_model)


def checkpoint_options(config: Config, logs: list[Path]) -> _core.CheckpointOptions:
    return _fill(_core.CheckpointOptions(), config, logs=logs)
