"""The settings that are chosen for a run where its config leaves them out. docs/training.md gives the reasons."""

import json
import math
from collections.abc import Mapping
from typing import Any

from noria.config.settings import Config

# A resumed run takes these from its first trainer. Trainers that recorded none had these values.
_UNRECORDED = {
    "trainer": "native",
    "learning_rate": 1e-6,
    "warmup_steps": 0,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "max_completion_length": 2048,
    "scale_rewards": "group",
}
# The rates were measured at this width and this lora_alpha.
_WIDTH, _ALPHA = 576, 16
_FULL_RATE = 3e-5
# With LoRA and without, for the objectives that have a signal at every token.
_DENSE_RATES = {"sft": (1e-3, 1e-4), "distill": (5e-4, 5e-5)}
_LENGTH_ON_A_CPU = 512
_FEWEST_STEPS = 40
_WARMUP_STEPS = 5


def steps_from_epochs(config: Config, rows: int) -> dict[str, Any]:
    """`max_steps`, and a default batch that is small enough for little data to give a useful number of steps."""
    if config.max_steps != -1:
        return {}
    prompts, groups, values = (config.num_train_epochs or 0) * rows, config.groups_per_step, {}
    if not {"per_device_train_batch_size", "gradient_accumulation_steps"} & config.model_fields_set:
        groups = max(1, min(groups, int(prompts // _FEWEST_STEPS)))
        values["per_device_train_batch_size"] = groups * config.num_generations
    return values | {"max_steps": math.ceil(prompts / groups)}


def fitted_defaults(config: Config, width: int, context: int) -> dict[str, Any]:
    """Those that depend on the model's hidden size and context, and on the device, which has been chosen."""
    rate = Config.model_fields["learning_rate"].default if config.use_peft else _FULL_RATE
    narrowing = min(1, _WIDTH / width)
    if dense := _DENSE_RATES.get(config.objective):
        rate, narrowing = (dense[0], math.sqrt(narrowing)) if config.use_peft else (dense[1], narrowing)
    if config.use_peft:
        rate *= min(1, _ALPHA / (config.lora_alpha * (math.sqrt(config.lora_r) if config.use_rslora else 1)))
    samples_here = config.device == "cpu" and isinstance(config.replicas, int)
    length = _LENGTH_ON_A_CPU if samples_here else config.max_completion_length
    values = {
        "learning_rate": float(f"{rate * narrowing:.2g}"),
        "max_completion_length": max(1, min(length, min(context, config.max_episode_tokens or context) // 2)),
    }
    if samples_here:
        # The replicas and the trainer take turns at the cores, so running further ahead only ages the samples.
        values["max_staleness"] = 1
    if "learning_rate" not in config.model_fields_set:
        values["warmup_steps"] = min(_WARMUP_STEPS, config.max_steps * _WARMUP_STEPS // _FEWEST_STEPS)
    if config.objective == "sft":
        # No replica waits for a version, and a full run's deltas would hold nearly every weight.
        values["weight_sync_steps"] = config.eval_steps or config.save_steps or config.max_steps
    return _left_open(config, values)


def to_record(config: Config) -> dict[str, str]:
    return {key: json.dumps(getattr(config, key)) for key in _UNRECORDED}


def inherited_values(config: Config, recorded: Mapping[str, str], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """From `to_record` of the run's first trainer, or else from the config in its run folder."""
    values = {
        key: json.loads(recorded[key]) if key in recorded else earlier.get(key, usual)
        for key, usual in _UNRECORDED.items()
    }
    return _left_open(config, values)


def _left_open(config: Config, values: Mapping[str, Any]) -> dict[str, Any]:
    given = {key for key in config.model_fields_set if getattr(config, key) != "auto"}
    return {key: value for key, value in values.items() if key not in given}
