"""The settings of a run. Keys have TRL's name and meaning where TRL has one."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator

from noria import _core
from noria.launch.settings import LaunchSettings

_TRAINER = _core.TrainerOptions()
_LORA = _core.LoraOptions()
_ROLLOUT = _core.RolloutOptions()
_CHECKPOINTS = _core.CheckpointOptions()
_SERVE = _core.ServeOptions()

Count = Annotated[int, Field(gt=0, lt=2**31)]
Number = Annotated[int, Field(ge=0, lt=2**31)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Config(BaseModel):
    """docs/config.md describes each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    model: Annotated[str, Field(min_length=1)]
    output_dir: Annotated[Path, Field(strict=False)]
    max_steps: Count
    bucket: str | None = None
    replicas: Annotated[int, Field(ge=1, le=64)] | Annotated[list[str], Field(min_length=1)] = 1
    replica_engine: Literal["builtin", "vllm"] = "builtin"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42

    dataset: str | None = None
    dataset_train_split: str = "train"
    eval_dataset: str | None = None
    dataset_test_split: str = "test"
    eval_steps: Number = 0
    reward_funcs: list[str] = []
    chat_template_kwargs: dict[str, Any] = {}

    num_generations: Annotated[int, Field(ge=2, lt=2**31)] = _ROLLOUT.num_generations
    max_completion_length: Count = _ROLLOUT.max_completion_length
    temperature: Annotated[float, Field(ge=0.01, le=2)] = _ROLLOUT.temperature
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    use_peft: bool = True
    lora_r: Count = _LORA.r
    lora_alpha: PositiveFloat = _LORA.lora_alpha
    lora_target_modules: list[str] | Literal["all-linear"] = _LORA.target_modules
    use_rslora: bool = _LORA.use_rslora

    per_device_train_batch_size: Count = 8
    gradient_accumulation_steps: Count = 1
    token_budget: Count = _TRAINER.token_budget
    gradient_checkpointing: bool = _TRAINER.gradient_checkpointing
    epsilon: NonNegativeFloat = _TRAINER.loss.epsilon
    epsilon_high: NonNegativeFloat | None = _TRAINER.loss.epsilon_high
    learning_rate: NonNegativeFloat = _TRAINER.optimizer.learning_rate
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Number = _TRAINER.optimizer.warmup_steps
    adam_beta1: Beta = _TRAINER.optimizer.adam_beta1
    adam_beta2: Beta = _TRAINER.optimizer.adam_beta2
    adam_epsilon: PositiveFloat = _TRAINER.optimizer.adam_epsilon
    weight_decay: NonNegativeFloat = _TRAINER.optimizer.weight_decay
    max_grad_norm: NonNegativeFloat = _TRAINER.optimizer.max_grad_norm

    max_staleness: Annotated[int, Field(ge=0, le=1024)] = _ROLLOUT.max_staleness
    weight_sync_steps: Count = _ROLLOUT.weight_sync_steps
    max_inflight_tasks: Count | Literal[-1] = _ROLLOUT.max_inflight_tasks
    queue_maxsize: Count = _ROLLOUT.queue_maxsize
    request_timeout: PositiveFloat = _ROLLOUT.request_timeout.total_seconds()
    server_timeout: PositiveFloat = _ROLLOUT.server_timeout.total_seconds()
    keep_versions: Number = 8
    anchor_interval: Number = 0
    save_steps: Number = _CHECKPOINTS.save_steps
    save_total_limit: Number = _CHECKPOINTS.save_total_limit

    report_to: list[Literal["tensorboard", "trackio", "wandb"]] = []
    project: str = "noria"
    run_name: str | None = None

    device: str = _TRAINER.model.device
    threads: Count | None = None
    kv_cache_gib: PositiveFloat = _SERVE.kv_cache_gib

    launch: LaunchSettings = LaunchSettings()

    @property
    def samples_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps

    @property
    def groups_per_step(self) -> int:
        return self.samples_per_step // self.num_generations

    @property
    def bucket_url(self) -> str:
        return self.bucket or str(self.output_dir / "bucket")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key in ("top_p", "top_k", "min_p", "repetition_penalty"):
            value, neutral = getattr(self, key), Config.model_fields[key].default
            if value != neutral:
                raise ValueError(
                    f"{key} = {value} makes the sampler's distribution differ from the trainer's, which biases every "
                    f"importance ratio; leave it at {neutral} and use temperature"
                )
        if self.samples_per_step % self.num_generations:
            raise ValueError(
                f"per_device_train_batch_size x gradient_accumulation_steps ({self.samples_per_step}) must be a "
                f"multiple of num_generations ({self.num_generations})"
            )
        if self.queue_maxsize < self.samples_per_step:
            raise ValueError(f"queue_maxsize ({self.queue_maxsize}) must hold a step's {self.samples_per_step} samples")
        if self.eval_steps % self.weight_sync_steps:
            raise ValueError(
                f"eval_steps ({self.eval_steps}) must be a multiple of weight_sync_steps ({self.weight_sync_steps})"
            )
        return self
