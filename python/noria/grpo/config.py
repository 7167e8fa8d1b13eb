"""TRL's GRPOConfig: the same arguments, with the same defaults. docs/trl-scripts.md says what becomes of each."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from noria import engine  # noqa: F401 (it sets what torch reads as it loads)
from noria._core import BadInput
from noria.config import trl_keys
from noria.machine import torchrun

# isort: split
import torch
from transformers import TrainingArguments

_OWN = ("max_staleness", "noria_kwargs")
_UNKNOWN = "remove it: this release of Noria does not know it"


@dataclass
class GRPOConfig(TrainingArguments):  # type: ignore[misc]
    """As `trl.GRPOConfig`, with two more arguments.

    Args:
        max_staleness: How many steps older than the trainer's weights those that sampled a completion may be.
        noria_kwargs: Keys of Noria's own config for which TRL has no argument, such as `{"replicas": 2}`.
    """

    _VALID_DICT_FIELDS: ClassVar[list[str]] = [
        *TrainingArguments._VALID_DICT_FIELDS,
        "model_init_kwargs",
        "generation_kwargs",
        "chat_template_kwargs",
        "transformers_continuous_batching_config",
        "noria_kwargs",
    ]

    max_staleness: int = 1
    noria_kwargs: dict[str, Any] | str | None = None

    learning_rate: float = 1e-6
    logging_steps: float = 10
    bf16: bool | None = None
    remove_unused_columns: bool | None = False

    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    disable_dropout: bool = False
    cast_lm_head_to_fp32: bool = False
    shuffle_dataset: bool | None = True
    pad_to_multiple_of: int | str | None = "auto"

    num_generations: int = 8
    num_generations_eval: int | None = None
    max_completion_length: int | None = 512
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | str | None = None
    chat_template_kwargs: dict[str, Any] | str | None = None
    max_tool_calling_iterations: int | None = None

    cache_implementation: str | None = None
    ds3_gather_for_generation: bool = True
    use_transformers_continuous_batching: bool = False
    transformers_continuous_batching_config: dict[str, Any] | str | None = None
    use_transformers_paged: bool = False
    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_structured_outputs_regex: str | None = None
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_group_port: int = 51216
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_cap: float | None = None

    loss_type: str = "dapo"
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    num_iterations: int = 1
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    importance_sampling_level: str = "token"
    off_policy_mask_threshold: float | None = None
    reward_weights: list[float] | None = None
    multi_objective_aggregation: str = "sum_then_normalize"
    scale_rewards: str = "group"
    mask_truncated_completions: bool = False
    sapo_temperature_neg: float = 1.05
    sapo_temperature_pos: float = 1.0
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2

    log_completions: bool = False
    log_multimodal: bool = True
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False
    log_completions_hub_repo: str | None = None

    def __post_init__(self) -> None:
        self.check_refused()
        if torchrun.has_ranks() and not torch.cuda.is_available():
            self.use_cpu = True
        # transformers computes nothing here, so it need not find a device for these types.
        in_bf16 = not self.fp16 if self.bf16 is None else self.bf16
        self.bf16 = False
        super().__post_init__()
        self.bf16, self.mixed_precision = in_bf16, "no"
        switches: dict[object, str] = {True: "group", False: "none"}
        self.scale_rewards = switches.get(self.scale_rewards, self.scale_rewards)
        if self.loss_type == "cispo" and self.epsilon_high is None:
            self.epsilon_high = 5.0
        if self.full_determinism:
            self.max_staleness = 0
        self._settle_batches()

    def __getstate__(self) -> dict[str, Any]:
        """transformers pickles the arguments beside each model that it saves or pushes."""
        return vars(self) | {"hub_token": None}

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__.update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = copy.copy(self)
        other.__dict__.update(copy.deepcopy(vars(self), memo))
        return other

    def check_refused(self) -> None:
        """Raises BadInput for each argument that would change what TRL does, and that Noria cannot follow."""
        uses = {key: use for use in trl_keys.SCRIPT_ARGUMENTS for key in use.keys.split()}
        problems = []
        for field in dataclasses.fields(GRPOConfig):
            use, value = uses.get(field.name), getattr(self, field.name, None)
            if field.name in _OWN or not field.init or (use and use.kind != "refused"):
                continue
            default = None if field.default is dataclasses.MISSING else field.default
            if value != default and (value or default):
                problems.append(f"{field.name} is not supported; {use.remark if use else _UNKNOWN}")
        if problems:
            raise BadInput("GRPOConfig: " + "\n".join(problems))

    def _settle_batches(self) -> None:
        batch = self.per_device_train_batch_size * self.world_size
        if self.generation_batch_size is None:
            self.generation_batch_size = batch * (self.steps_per_generation or self.gradient_accumulation_steps)
        elif self.steps_per_generation not in (None, self.generation_batch_size / batch):
            raise BadInput("GRPOConfig: give generation_batch_size or steps_per_generation, not both")
        self.steps_per_generation = self.generation_batch_size // batch
        if self.num_generations < 2:
            raise BadInput(f"GRPOConfig: num_generations is {self.num_generations}, and advantages need at least 2")
        for name, size in (("the batch of all devices", batch), ("num_generations", self.num_generations)):
            if self.generation_batch_size % size:
                raise BadInput(
                    f"GRPOConfig: generation_batch_size ({self.generation_batch_size}) must be divisible by "
                    f"{name} ({size})"
                )
