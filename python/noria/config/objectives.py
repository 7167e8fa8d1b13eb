"""The settings that an objective has no use for."""

from typing import Any

from noria.config.settings import Config

_SAMPLING = "temperature top_p top_k min_p mask_truncated_completions max_staleness replicas"
_POLICY_LOSS = "loss_type importance_sampling_level epsilon epsilon_high beta use_bias_correction_kl"
_GROUP_ADVANTAGES = "scale_rewards unbiased_reward_std"
_UNUSED = {"grpo": "", "sft": f"{_SAMPLING} {_POLICY_LOSS} {_GROUP_ADVANTAGES}", "distill": _GROUP_ADVANTAGES}


def unused_values(config: Config) -> dict[str, Any]:
    """The defaults of those that the config has changed. One file can so serve a warm start and the run after it."""
    defaults = {key: Config.model_fields[key].default for key in _UNUSED[config.objective].split()}
    return {key: value for key, value in defaults.items() if getattr(config, key) != value}
