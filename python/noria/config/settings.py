"""The settings of a run. docs/config.md is generated from this file, with a section for each class."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    field_validator,
    model_serializer,
    model_validator,
)

from noria import _core
from noria.config.launch import LaunchSettings
from noria.config.urls import replica_url, teacher_address

_TRAINER = _core.TrainerOptions()
_ADAM = _TRAINER.optimizer
_LORA = _core.LoraOptions()
_ROLLOUT = _core.RolloutOptions()
_CHECKPOINTS = _core.CheckpointOptions()
_SERVE = _core.ServeOptions()

BUILTIN_REWARDS = ("exact_match", "math_verify")
_OBJECTIVE_DEFAULTS: dict[str, dict[str, int]] = {
    "grpo": {},
    "sft": {"per_device_train_batch_size": 16},
    "distill": {"per_device_train_batch_size": 64, "num_generations": 4},
}

Count = Annotated[int, Field(gt=0, lt=2**31)]
Number = Annotated[int, Field(ge=0, lt=2**31)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]


def names_a_model(reward: str) -> bool:
    """A reward model's Hub id or folder, and not a function."""
    if reward in BUILTIN_REWARDS or reward.endswith(".py") or ".py:" in reward:
        return False
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", reward)) or (Path(reward) / "config.json").is_file()


def generated_by(dataset: str | None) -> tuple[str, str]:
    """The package that makes a dataset's rows, and its name there. The first is empty for rows that are stored."""
    package, _, name = (dataset or "").partition(":")
    return (package, name) if package in ("reasoning-gym", "verifiers") and name else ("", "")


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class GenerationKwargs(_Section):
    # vLLM's name and transformers'. The limits are the replica's.
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=64)] = Field(
        default=[], validation_alias=AliasChoices("stop", "stop_strings")
    )
    stop_token_ids: list[Number] = []

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class _Run(_Section):
    """Run"""

    model: Name
    """A Hub id or a folder, of a [model or a PEFT adapter](models.md)."""
    objective: Literal["grpo", "sft", "distill"] = "grpo"
    """`"sft"` trains on [the dataset's own answers](objectives.md), and `"distill"` towards `teacher_model`."""
    teacher_model: Name | None = None
    """A model or adapter that the run serves, or a server's URL, with
    [the student's vocabulary](objectives.md#distillation)."""
    trainer: Literal["auto", "native", "transformers"] = "auto"
    """The learner: `native` or `transformers`. `auto` is the native one where that can train the model."""
    trust_remote_code: bool = False
    """Runs the code in the model's repository, in the trainer and in the replicas that it starts."""
    load_in_4bit: bool = False
    """Trains the adapter on a base in NF4, through bitsandbytes. The replicas serve the same base."""
    output_dir: Annotated[Path, Field(strict=False)]
    """The [run folder](runs.md#the-run-folder). One that holds a run is refused without `--resume`."""
    max_steps: Count | Literal[-1] = -1
    """Optimizer steps. The data repeats as often as they need."""
    num_train_epochs: PositiveFloat | None = None
    """Sets `max_steps`, rounded up, where that is -1. One of the two is required."""
    bucket: str | None = None
    """A folder, `s3://` or `hf://buckets/` [URL](buckets.md), by default `output_dir/bucket`. It holds one run."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    """Seeds the data order, the sampling and the adapter. With `max_staleness` above 0, timing decides which version
    samples which prompt, so two runs with one seed differ."""
    device: str = "auto"
    """A torch device, for the trainer and [its replicas](serving.md#placement). `auto` is `cuda` where torch can use a
    GPU, and otherwise `cpu`."""
    bf16: bool | None = _TRAINER.model.bf16
    """Whether the trainer and built-in replicas multiply in bf16; by default on a [GPU](gpus.md#types)."""
    threads: Count | None = None
    """For each process; by default every core it may use. A process that waits leaves its cores to the others."""
    ddp_timeout: PositiveFloat = 1800.0
    """Seconds that one [rank](training.md#ranks) waits for another."""


class _Replicas(_Section):
    """Replicas"""

    replicas: Annotated[int, Field(ge=1, le=64)] | Annotated[list[str], Field(min_length=1)] = 1
    """How many to start, or the URLs of [servers that are already running](vllm.md)."""
    replica_engine: Literal["auto", "builtin", "transformers", "vllm"] = "auto"
    """The [engine](serving.md#engines) of the started replicas: `builtin`, `transformers` or `vllm`. `auto` is vLLM on
    a GPU where it is [installed](vllm.md#installing), else the built-in one if it can serve the model."""
    replica_tensor_parallel_size: Count | None = None
    """Tells a [sharded trainer](models.md#sharding) how many workers each vLLM server has, so that each fetches only
    its part of a version. The default is the `--tensor-parallel-size` in `launch.replica_args`, or else 1."""
    replica_expert_parallel: bool | None = None
    """The same for `--enable-expert-parallel`."""
    bucket_mount: Annotated[str, Field(pattern=r"^/[^\x00]*$")] | None = None
    """The path at which replicas have mounted the whole `hf://` or `s3://` bucket. Those that do not follow it are
    given each adapter by its path there. With it, `noria launch` [starts such replicas](launch.md#stock-vllm)."""
    kv_cache_gib: PositiveFloat | None = _SERVE.kv_cache_gib
    """For each started replica; by default [what the machine leaves](serving.md#memory)."""
    allow_quantized_replicas: bool = False
    """Accepts servers whose weights or KV cache are quantized. Their samples are off-policy, so more ratios are
    clipped."""


class _Data(_Section):
    """Data"""

    dataset: str | None = None
    """A [file, folder or Hub id](your-task.md#data), [`reasoning-gym:TASK`](your-task.md#reasoning-gym) or
    [`verifiers:TASKSET`](environments.md#verifiers). Required, unless an environment or agent supplies every prompt."""
    eval_dataset: str | None = None
    """Held-out rows, answered greedily before the first step and after the last."""
    dataset_options: dict[str, Any] = {}
    """A reasoning-gym task's options, or verifiers' `[env]` table."""
    dataset_size: Count = 10_000
    """Rows to train on, from one of those two."""
    eval_dataset_size: Number = 200
    """And rows to hold out, but at most a fifth of a taskset that has too few for both."""
    dataset_config: str | None = None
    """The subset that `datasets.load_dataset` reads."""
    dataset_train_split: str = "train"
    """The split that it reads for `dataset`, or the sheet of a workbook that has several."""
    dataset_test_split: str = "test"
    """The split that it reads for `eval_dataset`."""
    eval_steps: Number = 0
    """Also evaluate every so many steps. A multiple of `weight_sync_steps`."""
    shuffle_dataset: bool = True
    """A new order for each epoch, rather than the dataset's own."""
    allow_changed_dataset: bool = False
    """Lets a run resume although answers or other columns have been edited. Its prompts must still be the same."""
    prompt_column: Name = "prompt"
    """The column that holds the prompt."""
    completion_column: Name = "completion"
    """The column that holds the answer to train on, for `objective = "sft"`."""
    prompt_as_chat: bool = False
    """Sends a text prompt through the chat template as a user's message, as instruction-tuned models expect."""
    system_prompt: str | None = None
    """Goes before each prompt that has none. It implies `prompt_as_chat`."""
    chat_template_kwargs: dict[str, Any] = {}
    """Passed to the chat template."""


class _Rewards(_Section):
    """Rewards"""

    reward_funcs: list[str] = []
    """Each is `"FILE.py:FUNCTION"`, `"exact_match"`, `"math_verify"` or a reward model's Hub id or folder
    ([rewards](your-task.md#rewards)). Required, unless an environment or agent gives the reward."""
    reward_weights: list[float] | None = None
    """One for each function; by default all 1."""
    answer_column: Name = "answer"
    """What the two built-in rewards compare with."""
    reward_timeout: Annotated[float, Field(gt=0, le=10**6)] = 300.0
    """Seconds for each call to a reward. Past them [the call has failed](your-task.md#when-a-reward-fails)."""


class _Episodes(_Section):
    """Agents, environments and tools"""

    agent: str | dict[str, str] | None = None
    """`"FILE.py:FUNCTION"` ([agents](agents.md)), or a table of them by the `environment` column's values."""
    environment_factory: str | dict[str, str] | None = None
    """`"FILE.py:CLASS"` ([environments](environments.md)), or a table of them by the `environment` column's values."""
    tools: list[str] = []
    """Each is `"FILE.py:FUNCTION"`."""
    reply_tool: str | None = None
    """For a model that cannot call tools: this one gets each answer, and its result is the next user message."""
    max_tool_calling_iterations: Number | None = None
    """Replies in an episode, so one less than its turns. By default only tokens limit it, and an agent gets
    1,000 answers."""
    completion_spans_turns: bool = False
    """With tools or an environment, `max_completion_length` limits all turns and replies together, as in TRL's
    `GRPOTrainer`, and not each turn."""
    max_episode_tokens: Count | None = None
    """Of a whole episode; by default the replicas' context. It ends when a turn of full length would not fit.
    For an agent it is the context of each call."""
    environment_timeout: PositiveFloat = 120.0
    """Seconds for each call to an environment or tool, and between an agent's calls to the model. Past them that
    episode is left out."""
    environment_python: str | None = None
    """The Python that has [verifiers](environments.md#verifiers) and the taskset; by default Noria's own."""


class MixPart(_Episodes, _Rewards, _Data):
    weight: PositiveFloat = 1.0

    @property
    def changes(self) -> dict[str, Any]:
        """To the run's settings."""
        own = {key: getattr(self, key) for key in self.model_fields_set - {"weight"}}
        return ({"reward_weights": None} if "reward_funcs" in own else {}) | own

    @model_validator(mode="before")
    @classmethod
    def _refuse_keys_of_the_run(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key in _OF_THE_RUN or (key in Config.model_fields and key not in cls.model_fields):
                raise ValueError(f"{key} is the whole run's, so it belongs above the tables")
        return values

    @model_serializer(mode="wrap")
    def _without_defaults(self, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


_OF_THE_RUN = (
    *("eval_steps", "shuffle_dataset", "allow_changed_dataset"),
    *("chat_template_kwargs", "reward_timeout", "max_episode_tokens"),
)


class _Mix(_Section):
    """Several tasks"""

    mix: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], MixPart] = {}
    """A table `[mix.NAME]` for [each task](your-task.md#several-tasks), with its `weight` and its keys of the three
    sections above."""


class _Sampling(_Section):
    """Sampling"""

    num_generations: Count = _ROLLOUT.num_generations
    """Completions of each prompt, which form a group. GRPO needs 2 or more, and `"sft"` has always 1."""
    max_completion_length: Count = _ROLLOUT.max_completion_length
    """Tokens in one answer. With the prompt it must fit the replicas' context. The default is at most half of the
    model's context, and 512 where the run starts its replicas on a CPU."""
    temperature: Annotated[float, Field(ge=0.01, le=2)] = _ROLLOUT.temperature
    """The trainer divides its logits by it too."""
    top_p: Annotated[float, Field(gt=0, le=1)] = _ROLLOUT.top_p
    """Samples from the likeliest tokens that have this share of the probability. The trainer
    [normalises over the same tokens](training.md#top_p-top_k-and-min_p)."""
    top_k: Annotated[int, Field(ge=0, le=_core.MAX_CANDIDATES)] = _ROLLOUT.top_k
    """Likewise, from this many, up to 1,024. 0 is all of them, or 1,024 if `top_p` or `min_p` is set."""
    min_p: Annotated[float, Field(ge=0, le=1)] = _ROLLOUT.min_p
    """Likewise, from those with at least this share of the likeliest one's probability."""
    repetition_penalty: float = 1.0
    """Other values are refused. The sampler would draw from a distribution that the trainer does not compute, which
    biases every importance ratio."""
    generation_kwargs: GenerationKwargs = GenerationKwargs()
    """A table with `stop` (or `stop_strings`) and `stop_token_ids`, such as `{stop = ["</answer>"]}`. A completion ends
    with the token that completes one of them, which is trained on and which the rewards see."""
    mask_truncated_completions: bool = _ROLLOUT.mask_truncated_completions
    """Leaves completions that reach `max_completion_length` out of the loss. Their rewards still count in their
    group's mean."""


class _Trained(_Section):
    """What is trained"""

    use_peft: bool = True
    """LoRA. `false` trains every weight and publishes [deltas](weight-sync.md)."""
    lora_r: Count = _LORA.r
    """The rank."""
    lora_alpha: PositiveFloat = _LORA.lora_alpha
    """The adapter is scaled by this over the rank."""
    use_rslora: bool = _LORA.use_rslora
    """Scales by the rank's square root instead."""
    lora_target_modules: list[str] | Literal["all-linear"] = _LORA.target_modules
    """Or a list of name endings, such as `["q_proj", "layers.3.mlp.up_proj", "lm_head"]`."""


class _Steps(_Section):
    """Steps"""

    per_device_train_batch_size: Count = 128
    """Times `gradient_accumulation_steps`, the samples in a step, which must be a multiple of `num_generations`. The
    default is rounded down to whole groups, and is 8 where `gradient_accumulation_steps` is above 1."""
    gradient_accumulation_steps: Count = 1
    """Neither of the two affects memory."""
    token_budget: Count | None = _TRAINER.token_budget
    """Tokens in one forward pass; by default [chosen for each step](training.md#micro-batches-and-memory).
    A longer sample gets a pass of its own. The gradient does not depend on it."""
    gradient_checkpointing: bool | None = _TRAINER.gradient_checkpointing
    """Keeps only each layer's input, and computes the layer again in the backward pass; by default only for a pass that
    would not fit otherwise."""
    activation_memory_gib: Annotated[float, Field(gt=0, lt=2**20)] | None = _TRAINER.activation_memory_gib
    """What those two defaults may fill, on each rank; by default half the free memory."""
    learning_rate: NonNegativeFloat = 3e-4
    """The default is [lower](training.md#defaults) for a full run, a wider model or a larger `lora_alpha`."""
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    """Or `"linear"` or `"cosine"`. Each follows the warm-up."""
    warmup_steps: Number = _ADAM.warmup_steps
    """The first has a rate of 0. Where `learning_rate` is left out too, 5, or an eighth of a shorter run."""
    adam_beta1: Beta = _ADAM.adam_beta1
    """AdamW's decay of the mean."""
    adam_beta2: Beta = _ADAM.adam_beta2
    """Its decay of the square."""
    adam_epsilon: PositiveFloat = _ADAM.adam_epsilon
    """Added to its denominator."""
    weight_decay: NonNegativeFloat = _ADAM.weight_decay
    """Biases and norms do not decay."""
    max_grad_norm: NonNegativeFloat = _ADAM.max_grad_norm
    """0 turns clipping off."""


class _Loss(_Section):
    """Loss"""

    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = "dapo"
    """Or `"grpo"`, `"dr_grpo"` or `"cispo"` ([formulas](training.md#losses))."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """`"sequence"` gives each sample one ratio, as GSPO does."""
    epsilon: NonNegativeFloat = _TRAINER.loss.epsilon
    """The ratio is clipped below at 1 minus this."""
    epsilon_high: NonNegativeFloat | None = _TRAINER.loss.epsilon_high
    """And above at 1 plus this; by default `epsilon`. For `"cispo"` it is the cap itself, and is required."""
    scale_rewards: Literal["mean", "group", "none"] | bool = "mean"
    """What [advantages](rollouts.md#advantages) are divided by. `"group"` or `true` is plain GRPO's standard deviation,
    and `"none"` or `false` is 1."""
    unbiased_reward_std: bool = False
    """That deviation is the sample's plus 1e-4, as in TRL's `GRPOTrainer`, and not the population's plus 1e-8. It
    needs `scale_rewards = "group"`."""
    beta: NonNegativeFloat = _TRAINER.loss.beta
    """The weight of a KL term towards the starting model."""
    use_bias_correction_kl: bool = _TRAINER.loss.use_bias_correction_kl
    """Multiplies that term by each token's ratio."""


class _Pipeline(_Section):
    """Pipeline"""

    max_staleness: Annotated[int, Field(ge=0, le=1024)] = _ROLLOUT.max_staleness
    """A sample is trained only if the trainer's version minus its oldest token's is at most this. 0 is on-policy.
    The default is 1 where the run starts its replicas on its own CPU."""
    weight_sync_steps: Count = _ROLLOUT.weight_sync_steps
    """Steps between versions. Staleness counts versions, not steps."""
    max_inflight_tasks: Count | Literal[-1] = _ROLLOUT.max_inflight_tasks
    """Open requests. With -1 the limit [tunes itself](rollouts.md)."""
    queue_maxsize: Count = _ROLLOUT.queue_maxsize
    """Samples between admission and the trainer. It must hold one step's."""
    request_timeout: PositiveFloat = _ROLLOUT.request_timeout.total_seconds()
    """Seconds for each attempt at a request."""
    server_timeout: PositiveFloat = _ROLLOUT.server_timeout.total_seconds()
    """Seconds for the replicas to start, for which every request may fail, or a needed version stay unserved."""


class _Kept(_Section):
    """What the bucket keeps"""

    keep_versions: Number = 8
    """The newest versions that stay. 0 keeps all."""
    anchor_interval: Number = 0
    """Versions between whole models in a full run. With 0, one comes when replaying the deltas would cost more."""
    save_steps: Number = _CHECKPOINTS.save_steps
    """Steps between [checkpoints](resume.md). With 0 there is one only when the run ends or is interrupted."""
    save_total_limit: Number = _CHECKPOINTS.save_total_limit
    """The newest checkpoints that stay, beside [the last good ones](resume.md#what-stays). 0 keeps all."""


class _Elsewhere(_Section):
    """Trackers and jobs"""

    report_to: list[Literal["tensorboard", "trackio", "wandb"]] = []
    """Any of `"tensorboard"`, `"trackio"` and `"wandb"`, which then [get the metrics too](reading-a-run.md)."""
    project: str = "noria"
    """The project's name there."""
    run_name: str | None = None
    """The run's name there."""
    launch: LaunchSettings = LaunchSettings()
    """The [`[launch]` table](launch.md#settings), whose keys are `launch.KEY` to `--set`."""


# pydantic puts the last base's keys first.
class Config(
    _Elsewhere, _Kept, _Pipeline, _Loss, _Steps, _Trained, _Sampling, _Mix, _Episodes, _Rewards, _Data, _Replicas, _Run
):
    def parts(self) -> dict[str, Self]:
        """The settings of each task in the mix, by its name, or else these under an empty name."""
        mixed = {name: self.model_copy(update=part.changes | {"mix": {}}) for name, part in self.mix.items()}
        return mixed or {"": self}

    @property
    def samples_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps

    @property
    def groups_per_step(self) -> int:
        return self.samples_per_step // self.num_generations

    @property
    def adapter_slots(self) -> int:
        """Every version that may still be asked for, and the one that is arriving."""
        return self.max_staleness + 2

    @property
    def truncates(self) -> bool:
        """Whether each token is drawn from a set of candidates."""
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0

    @property
    def bucket_url(self) -> str:
        return self.bucket or str(self.output_dir / "bucket")

    @property
    def weights_folder(self) -> Path:
        return self.output_dir / ("adapter" if self.use_peft else "model")

    def _fit_to_objective(self) -> None:
        for key, value in _OBJECTIVE_DEFAULTS[self.objective].items():
            if key not in self.model_fields_set:
                self.__dict__[key] = value
        if self.objective == "sft":
            self.__dict__["num_generations"] = 1
        if self.objective == "distill" and not self.teacher_model:
            raise ValueError('objective = "distill" needs a teacher_model')
        if self.objective != "distill" and self.teacher_model:
            raise ValueError('teacher_model needs objective = "distill"')
        if self.teacher_model and "://" in self.teacher_model:
            teacher_address(self.teacher_model)
        if self.objective == "grpo" and self.num_generations < 2:
            raise ValueError("num_generations must be at least 2, since GRPO compares a prompt's completions")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for url in self.replicas if isinstance(self.replicas, list) else []:
            replica_url(url)
        self._fit_to_objective()
        if "per_device_train_batch_size" not in self.model_fields_set:
            groups = max(1, min(self.per_device_train_batch_size, self.queue_maxsize) // self.num_generations)
            whole_step = self.gradient_accumulation_steps == 1
            self.__dict__["per_device_train_batch_size"] = groups * self.num_generations if whole_step else 8
        if self.mix and (self.dataset or self.eval_dataset):
            raise ValueError("with a mix, dataset and eval_dataset belong in its tables")
        if self.max_steps == -1 and self.num_train_epochs is None:
            raise ValueError("max_steps is required, or else num_train_epochs")
        if self.repetition_penalty != 1:
            raise ValueError(
                f"repetition_penalty = {self.repetition_penalty} makes the sampler's distribution differ from the "
                "trainer's, which biases every importance ratio; leave it at 1.0"
            )
        if self.unbiased_reward_std and self.scale_rewards == "mean":
            raise ValueError('unbiased_reward_std needs scale_rewards = "group"')
        if self.loss_type == "cispo" and (self.epsilon_high or 0) < 1:
            raise ValueError(
                'loss_type = "cispo" caps the ratio at epsilon_high itself: set that to 1 or more, such as 5'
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
