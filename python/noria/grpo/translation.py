"""From a GRPOConfig to the config of a run that has the same objective."""

import math
from collections.abc import Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.config.file import make_config
from noria.config.settings import Config
from noria.grpo.config import GRPOConfig
from noria.machine import torchrun

# transformers leaves what begins with an underscore out of a push to the Hub.
RUN_FOLDER = "_noria"
_SAME_NAMES = [
    "seed",
    "ddp_timeout",
    "trust_remote_code",
    "num_generations",
    "temperature",
    "top_p",
    "mask_truncated_completions",
    "max_tool_calling_iterations",
    "learning_rate",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "weight_decay",
    "importance_sampling_level",
    "epsilon",
    "epsilon_high",
    "beta",
    "use_bias_correction_kl",
    "max_staleness",
]
_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
_LOSSES = ("dapo", "grpo", "dr_grpo", "cispo")
# Those that say where and how fast a run goes. The others have an argument of TRL's.
_NORIA_KEYS = [
    "trainer",
    "device",
    "threads",
    "bucket",
    "replicas",
    "replica_engine",
    "kv_cache_gib",
    "token_budget",
    "gradient_checkpointing",
    "activation_memory_gib",
    "max_inflight_tasks",
    "queue_maxsize",
    "request_timeout",
    "server_timeout",
    "reward_timeout",
    "environment_timeout",
    "max_episode_tokens",
    "reply_tool",
]


@dataclass(frozen=True)
class Length:
    """Of a run, by TRL's arithmetic."""

    max_steps: int
    steps_per_epoch: int

    @property
    def epochs(self) -> int:
        return math.ceil(self.max_steps / self.steps_per_epoch)


def samples_per_step(args: GRPOConfig) -> int:
    return int(args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps)


def length_of(args: GRPOConfig, dataset: object) -> Length:
    if not isinstance(dataset, Sized):
        if args.max_steps <= 0:
            raise BadInput("GRPOConfig: give max_steps, since there is no train_dataset with a length")
        return Length(args.max_steps, args.max_steps)
    # An epoch has whole generation batches.
    generations = len(dataset) // ((args.generation_batch_size or 0) // args.num_generations)
    per_epoch = max(1, math.ceil(generations * (args.steps_per_generation or 0) / args.gradient_accumulation_steps))
    return Length(args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch), per_epoch)


def translate(args: GRPOConfig, model: Path, trains_adapter: bool, max_steps: int) -> Config:
    """Raises BadInput for what Noria cannot follow."""
    args.check_refused()
    _check_values(args)
    schedule, samples = _name(args.lr_scheduler_type), samples_per_step(args)
    values = {key: getattr(args, key) for key in _SAME_NAMES} | {
        "model": str(model),
        "output_dir": str(Path(args.output_dir, RUN_FOLDER)),
        "use_peft": trains_adapter,
        "max_steps": max_steps,
        "device": "cpu" if args.use_cpu else "auto",
        "bf16": None if args.bf16 else False,
        "shuffle_dataset": bool(args.shuffle_dataset),
        "chat_template_kwargs": args.chat_template_kwargs or {},
        "reward_weights": None if args.reward_weights is None else list(map(float, args.reward_weights)),
        "max_completion_length": args.max_completion_length,
        "top_k": max(0, args.top_k or 0),
        "min_p": args.min_p or 0.0,
        "generation_kwargs": _stops(args.generation_kwargs),
        "per_device_train_batch_size": samples,
        "queue_maxsize": max(Config.model_fields["queue_maxsize"].default, 2 * samples),
        "lr_scheduler_type": _SCHEDULES[schedule],
        "warmup_steps": 0 if schedule == "constant" else args.get_warmup_steps(max_steps),
        "max_grad_norm": max(0, args.max_grad_norm or 0),
        "loss_type": "dapo" if args.loss_type == "bnpo" else args.loss_type,
        "scale_rewards": args.scale_rewards,
        "unbiased_reward_std": True,
        "completion_spans_turns": True,
        "save_steps": 0,
        "keep_versions": args.max_staleness + 2,
    }
    return make_config(values | _own_keys(args.noria_kwargs))


def _name(choice: Any) -> str:
    """transformers makes enums of some strings."""
    return str(getattr(choice, "value", choice))


def _check_values(args: GRPOConfig) -> None:
    samples, optimizer = samples_per_step(args), _name(args.optim)
    one_batch = samples == args.per_device_train_batch_size
    if args.world_size != torchrun.ranks():
        problem = f"{args.world_size} processes were started in another way than by torchrun or accelerate launch"
    elif samples % args.num_generations:
        problem = (
            f"a step's {samples} samples are not whole groups of num_generations ({args.num_generations}); "
            "raise gradient_accumulation_steps until they are"
        )
    elif args.loss_type not in _LOSSES and not (args.loss_type == "bnpo" and one_batch):
        problem = f"loss_type {args.loss_type!r} is not supported; use one of {', '.join(_LOSSES)}"
    elif args.scale_rewards == "batch":
        problem = "scale_rewards 'batch' is not supported; use 'group' or 'none'"
    elif _name(args.lr_scheduler_type) not in _SCHEDULES:
        problem = f"lr_scheduler_type {_name(args.lr_scheduler_type)!r} is not supported; use {', '.join(_SCHEDULES)}"
    elif not optimizer.removeprefix("paged_").startswith("adamw_"):
        problem = f"optim {optimizer!r} is not supported; use adamw_torch"
    elif args.max_completion_length is None:
        problem = "max_completion_length is None; give a number"
    elif (args.metric_for_best_model or "").endswith("loss") and not has_eval_loss(args):
        problem = "there is no eval_loss with beta or with cispo; use metric_for_best_model='eval_reward'"
    else:
        return
    raise BadInput(f"GRPOConfig: {problem}")


def has_eval_loss(args: GRPOConfig) -> bool:
    """Whether the loss of fresh samples follows from their rewards and lengths."""
    return not args.beta and args.loss_type != "cispo"


def _stops(generation_kwargs: Any) -> dict[str, Any]:
    """The run's config refuses any other key."""
    values = dict(generation_kwargs or {})
    for key in ("pad_token_id", "use_cache", *(["do_sample"] if values.get("do_sample") else [])):
        values.pop(key, None)
    if (ends := values.pop("eos_token_id", None)) is not None:
        values["stop_token_ids"] = [*values.get("stop_token_ids", []), *([ends] if isinstance(ends, int) else ends)]
    return values


def _own_keys(noria_kwargs: Any) -> dict[str, Any]:
    values = dict(noria_kwargs or {})
    if others := sorted(values.keys() - _NORIA_KEYS):
        raise BadInput(f"GRPOConfig: noria_kwargs cannot set {others[0]}, only {', '.join(_NORIA_KEYS)}")
    return values
