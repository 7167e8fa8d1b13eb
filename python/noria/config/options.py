"""From a run's config to the core's option structs."""

from datetime import timedelta
from pathlib import Path

from noria import _core
from noria.config.settings import Config
from noria.machine.devices import choose_device


def _copy(config: Config, target: object, keys: str) -> None:
    for key in keys.split():
        setattr(target, key, getattr(config, key))


def trainer_options(config: Config) -> _core.TrainerOptions:
    options = _core.TrainerOptions()
    options.model_name = config.model
    _copy(config, options, "token_budget gradient_checkpointing activation_memory_gib seed")
    options.model.device, options.model.bf16 = choose_device(config.device), config.bf16
    _copy(config, options.loss, "temperature epsilon epsilon_high loss_type importance_sampling_level")
    _copy(config, options.loss, "beta use_bias_correction_kl max_completion_length")
    _copy(config, options.optimizer, "learning_rate lr_scheduler_type warmup_steps max_steps")
    _copy(config, options.optimizer, "adam_beta1 adam_beta2 adam_epsilon weight_decay max_grad_norm")
    if config.use_peft:
        lora = _core.LoraOptions()
        lora.r, lora.lora_alpha, lora.use_rslora = config.lora_r, config.lora_alpha, config.use_rslora
        targets = config.lora_target_modules
        lora.target_modules = [targets] if isinstance(targets, str) else targets
        options.lora = lora
    return options


def rollout_options(config: Config, url: str, key: str) -> _core.RolloutOptions:
    options = _core.RolloutOptions()
    options.url, options.api_key = url, key
    _copy(config, options, "num_generations max_completion_length temperature seed groups_per_step max_steps")
    _copy(config, options, "weight_sync_steps max_staleness max_inflight_tasks queue_maxsize")
    _copy(config, options, "request_timeout server_timeout")
    _copy(config, options, "mask_truncated_completions")
    options.stop, options.stop_token_ids = config.generation_kwargs.stop, config.generation_kwargs.stop_token_ids
    # The rewards have their own deadlines, which should be the ones to name a cause.
    options.stall_timeout += timedelta(seconds=8 * config.reward_timeout)
    options.scale_rewards = config.scale_rewards in ("group", True)
    return options


def publisher_options(config: Config) -> _core.WeightPublisherOptions:
    options = _core.WeightPublisherOptions()
    options.base_model = config.model
    _copy(config, options, "keep_versions anchor_interval")
    return options


def checkpoint_options(config: Config, logs: list[Path]) -> _core.CheckpointOptions:
    options = _core.CheckpointOptions()
    options.logs = logs
    _copy(config, options, "save_steps save_total_limit")
    return options
