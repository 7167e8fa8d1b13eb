"""TRL's GRPOTrainer. transformers' Trainer gives it callbacks, logs, saving and the Hub, and a run takes its steps."""

import contextlib
import dataclasses
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.config.settings import Config
from noria.grpo import metrics, policy, staging
from noria.grpo.completions import log_completions
from noria.grpo.config import GRPOConfig
from noria.grpo.flow import Flow
from noria.grpo.translation import has_eval_loss, length_of, samples_per_step, translate
from noria.machine import torchrun
from noria.run.evaluate import Answer, serving
from noria.run.ranks import assist
from noria.run.saved_state import SavedState, has_state
from noria.run.start import prepare
from noria.run.stepping import SteppedRun, stepped_run
from noria.task.data import Dataset, PromptForm
from noria.task.inputs import Inputs, open_inputs
from noria.task.reward_models import RewardModel, is_model
from noria.task.rewards import name_rewards
from noria.task.streams import is_stream
from noria.task.task import Given

# isort: split
import huggingface_hub
import peft
import transformers
from accelerate.utils import broadcast_object_list
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput, rotate_checkpoints, sort_checkpoints, speed_metrics

_STATE_FILE = "trainer_state.json"
# A subclass that has one of these means to change what a run does in their place.
_NEVER_CALLED = [
    "compute_loss",
    "_compute_loss",
    "training_step",
    "prediction_step",
    "evaluation_loop",
    "create_optimizer",
    "create_scheduler",
    "create_optimizer_and_scheduler",
    "get_train_dataloader",
    "get_eval_dataloader",
    "_get_train_sampler",
    "_get_eval_sampler",
    "_prepare_inputs",
    "_generate",
    "_generate_single_turn",
    "_generate_and_score_completions",
    "_calculate_rewards",
    "_tokenize_prompts",
    "_tool_call_loop",
    "_get_per_token_logps_and_entropies",
    "get_high_entropy_mask",
    "get_off_policy_mask",
]


def _fixed(read: Callable[[GRPOConfig], Any]) -> Any:
    """An attribute that TRL's trainer lets a script change while it trains."""

    def refuse(*_: object) -> None:
        raise BadInput("a run's settings cannot be changed on the trainer; set them in GRPOConfig, before train()")

    return property(lambda trainer: read(trainer.args), refuse)


class GRPOTrainer(transformers.Trainer):  # type: ignore[misc]
    """As `trl.GRPOTrainer`, but completions are sampled while earlier ones train. See docs/trl-scripts.md."""

    args: GRPOConfig
    control: Any
    beta = _fixed(lambda args: args.beta)
    epsilon_low = _fixed(lambda args: args.epsilon)
    epsilon_high = _fixed(lambda args: args.epsilon if args.epsilon_high is None else args.epsilon_high)
    loss_type = _fixed(lambda args: args.loss_type)
    max_completion_length = _fixed(lambda args: args.max_completion_length)
    num_generations = _fixed(lambda args: args.num_generations)
    reward_weights = _fixed(lambda args: args.reward_weights and tuple(args.reward_weights))
    temperature = _fixed(lambda args: args.temperature)

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        is_name = isinstance(model, str | os.PathLike)
        args = args or GRPOConfig(f"{Path(model if is_name else model.config.name_or_path).name}-GRPO")
        self._check_request(args, optimizers, rollout_func)
        # Before the model is loaded, which may take minutes.
        translate(args, Path(), False, 1)
        self.reward_funcs = _rewards(reward_funcs, reward_processing_classes, args)
        self.reward_func_names = [reward.name for reward in name_rewards(self.reward_funcs, args.reward_weights)]
        self.tools, self.environment_factory = list(tools or []), environment_factory
        if not environment_factory and (train_dataset is None or not self.reward_funcs):
            raise BadInput("train_dataset and reward_funcs are required, unless an environment_factory supplies them")
        length_of(args, train_dataset)

        transformers.set_seed(args.seed)
        model = policy.load_policy(model, args, quantization_config) if is_name else model
        if peft_config is not None:
            if policy.has_adapter(model):
                raise BadInput("the model is a PeftModel already; leave peft_config out, or merge_and_unload() first")
            model = peft.get_peft_model(model, peft_config)
        policy.check_trainable(model)
        if processing_class is None:
            processing_class = policy.load_tokenizer(model, args)
        self._tokenizer = getattr(processing_class, "tokenizer", processing_class)
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        policy.base_of(model).generation_config.pad_token_id = self._tokenizer.pad_token_id

        # While `train` runs: the run, its inputs, and the step whose weights the model has.
        self._run: SteppedRun | None = None
        self._inputs: Inputs | None = None
        self._model_step: int | None = None
        # The last run's starting point, which is the reference for `beta`, and the folder that holds it.
        self._start: tuple[Path, tempfile.TemporaryDirectory[str]] | None = None
        super().__init__(
            model=model,
            args=args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=list(callbacks or []),
        )

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None) -> Any:
        """Afterwards `model` has the trained weights, also if this is interrupted."""
        if trial is not None:
            raise BadInput("hyperparameter_search is not supported; make a trainer for each trial")
        checkpoint = self._find_checkpoint(resume_from_checkpoint)
        length = length_of(self.args, self.train_dataset)
        self._begin_state(checkpoint, length.max_steps, length.epochs)
        if not (checkpoint and self._start):
            self._start = self._stage()
        config = self._config(self._start[0], length.max_steps)
        flow = Flow(self, length, samples_per_step(self.args))
        output = None
        if self.state.global_step >= length.max_steps and checkpoint:
            policy.read_weights(self.model, checkpoint)
            output = flow.train(None) if torchrun.rank() == 0 else None
        elif torchrun.rank() > 0:
            assist(config)
        else:
            with self._running(config, checkpoint) as run:
                output = flow.train(run)
        output, self.state.global_step = broadcast_object_list([output, self.state.global_step])
        if not self.args.beta:
            self._start[1].cleanup()
            self._start = None
        return TrainOutput(*output)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """`num_generations_eval` answers to each prompt, sampled as in training."""
        sets = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(sets, str):
            sets = self.eval_dataset[sets]
        if sets is None:
            raise BadInput("there is nothing to evaluate on; give an eval_dataset")
        named = {f"_{name}": rows for name, rows in sets.items()} if isinstance(sets, Mapping) else {"": sets}
        listed = {metric_key_prefix + name: list(rows) if is_stream(rows) else rows for name, rows in named.items()}
        if self._run and self._inputs:
            return self._evaluate_sets(listed, self._inputs, self._run.answer)
        figures = None
        folder, scratch = self._stage()
        with scratch:
            if torchrun.rank() == 0:
                inputs = open_inputs(self._config(folder, 1), self._given(next(iter(listed.values()))))
                with serving(inputs, None, 0, self.state) as (_, answer):
                    figures = self._evaluate_sets(listed, inputs, answer)
            return dict(broadcast_object_list([figures])[0])

    def predict(self, *_: Any, **__: Any) -> None:
        raise BadInput("predict is not supported; use evaluate, or trainer.model.generate")

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        self.update_model()
        super().save_model(output_dir, _internal_call)

    def update_model(self) -> None:
        """During `train`, gives `model` the weights of the last step."""
        if self._run and self._model_step != self._run.trainer.steps:
            policy.take_weights(self.model, self._run.trainer, Path(self.args.output_dir))
            self._model_step = self._run.trainer.steps

    def load_best_model(self) -> None:
        self.update_model()
        policy.read_weights(self.model, Path(self.state.best_model_checkpoint))

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Any = None, **_: Any
    ) -> None:
        if not self.is_world_process_zero():
            return
        base = policy.base_of(self.model).name_or_path
        facts = huggingface_hub.ModelCardData(
            base_model=base if base and not Path(base).is_dir() else None,
            datasets=dataset_name,
            library_name="peft" if policy.has_adapter(self.model) else "transformers",
            tags=["generated_from_trainer", "grpo", "noria", *([tags] if isinstance(tags, str) else tags or [])],
        )
        title = model_name or Path(self.args.output_dir).name
        card = f"---\n{facts.to_yaml()}\n---\n\n# {title}\n\nTrained with GRPO by Noria.\n"
        Path(self.args.output_dir, "README.md").write_text(card, encoding="utf-8")

    def figures_of(self, groups: Any) -> dict[str, float]:
        return metrics.of_groups(groups, self._end_tokens(), self.args.max_completion_length or 0)

    def _check_request(self, args: Any, optimizers: tuple[Any, Any], rollout_func: Any) -> None:
        if not isinstance(args, GRPOConfig):
            raise BadInput("args must be a noria.GRPOConfig; import GRPOConfig from noria too")
        if any(each is not None for each in optimizers):
            raise BadInput("optimizers is not supported; set AdamW and its schedule in GRPOConfig")
        if rollout_func is not None:
            raise BadInput("rollout_func is not supported; use tools or an environment_factory, or noria.train's agent")
        for name in _NEVER_CALLED:
            if getattr(type(self), name, None) is not getattr(GRPOTrainer, name, None):
                raise BadInput(
                    f"{type(self).__name__}.{name} would never be called, since Noria samples and trains outside this "
                    "class; use GRPOConfig, a reward or a callback"
                )

    def _find_checkpoint(self, wanted: Any) -> Path | None:
        if not wanted:
            return None
        # A process that was killed may have left the newest unfinished.
        whole = [each for each in sort_checkpoints(self.args.output_dir) if Path(each, _STATE_FILE).is_file()]
        found = next(reversed(whole), None) if wanted is True else wanted
        if found is None:
            raise BadInput(f"there is no checkpoint in {self.args.output_dir} to resume from")
        if not Path(found, _STATE_FILE).is_file():
            raise BadInput(f"{found} is not a whole checkpoint: it has no {_STATE_FILE}")
        if not has_state(Path(found)):
            raise BadInput(
                f"{found} lacks Noria's optimizer state, as one from TRL or with save_only_model does; "
                "load its weights as the model, and train without resume_from_checkpoint"
            )
        return Path(found)

    def _begin_state(self, checkpoint: Path | None, max_steps: int, epochs: int) -> None:
        self.state = transformers.TrainerState()
        if checkpoint:
            self.state = transformers.TrainerState.load_from_json(checkpoint / _STATE_FILE)
            self._load_callback_state()
            if not Path(self.state.best_model_checkpoint or "").is_dir():
                self.state.best_model_checkpoint = None
        self.state.train_batch_size = self.args.per_device_train_batch_size
        self.state.compute_steps(self.args, max_steps)
        self.state.init_training_references(self, max_steps, epochs, None)

    def _stage(self) -> tuple[Path, tempfile.TemporaryDirectory[str]]:
        """Every rank gets rank 0's folder."""
        policy.check_trainable(self.model)
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        scratch, folder = tempfile.TemporaryDirectory(prefix="_start-", dir=Path(self.args.output_dir).resolve()), None
        if torchrun.rank() == 0:
            if self._tokenizer.chat_template and self._is_chat():
                staging.stop_at_end_of_turn(self.model, self._tokenizer)
            folder = staging.stage(self.model, self._tokenizer, Path(scratch.name), bool(self.args.bf16))
        return broadcast_object_list([folder])[0], scratch

    def _is_chat(self) -> bool:
        if self.tools or self.environment_factory:
            return True
        # A generator would lose the row.
        rows = iter(self.train_dataset)
        first: Any = {} if rows is self.train_dataset else next(rows, {})
        return isinstance(first.get("prompt"), list)

    def _config(self, folder: Path, max_steps: int) -> Config:
        config = translate(self.args, folder, policy.has_adapter(self.model), max_steps)
        return config.model_copy(update={"trust_remote_code": True}) if policy.has_own_code(self.model) else config

    def _given(self, rows: Any) -> Given:
        if found := {"image", "images"} & set(getattr(rows, "column_names", None) or []):
            raise BadInput(f"the dataset has the column {found.pop()!r}, and Noria trains on text alone; remove it")
        if is_stream(rows) and hasattr(rows, "shuffle") and self.args.shuffle_dataset:
            rows = rows.shuffle(seed=self.args.seed)
        return Given(
            rows, reward_funcs=self.reward_funcs, environment_factory=self.environment_factory, tools=self.tools
        )

    @contextlib.contextmanager
    def _running(self, config: Config, checkpoint: Path | None) -> Iterator[SteppedRun]:
        # As in TRL, a script may be run again into the same folder. Its checkpoints need nothing of this one.
        shutil.rmtree(config.output_dir, ignore_errors=True)
        start = prepare(config, self._given(self.train_dataset), False, None)
        saved = SavedState(checkpoint, not self.args.ignore_data_skip) if checkpoint else None
        start.inputs.notes.extend([_staleness_note(config), *policy.left_out(self.model, self.args)])
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(shutil.rmtree, config.output_dir / "bucket", ignore_errors=True)
            afterwards.enter_context(self._leaving_the_gpu())
            run = afterwards.enter_context(stepped_run(dataclasses.replace(start, saved=saved), self.state))
            self._run, self._inputs, self._model_step = run, start.inputs, None if checkpoint else 0
            self.is_in_train = True
            try:
                yield run
            finally:
                try:
                    run.stop()
                    self.update_model()
                    self.state.global_step = run.trainer.steps
                finally:
                    self._run, self._inputs, self.is_in_train = None, None, False

    @contextlib.contextmanager
    def _leaving_the_gpu(self) -> Iterator[None]:
        """The run has a copy of its own there."""
        device, base = self.model.device, policy.base_of(self.model)
        stays = self.has_own_callbacks() or getattr(base, "hf_device_map", None) or getattr(base, "is_quantized", False)
        if device.type == "cpu" or stays:
            yield
            return
        self.model.to("cpu")
        self.accelerator.free_memory()
        try:
            yield
        finally:
            self.model.to(device)

    def has_own_callbacks(self) -> bool:
        """transformers' do not read the model's weights."""
        return any(not type(each).__module__.startswith("transformers.") for each in self.callback_handler.callbacks)

    def _end_tokens(self) -> set[int]:
        ends = policy.base_of(self.model).generation_config.eos_token_id
        return {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    def _evaluate_sets(self, sets: Mapping[str, Any], inputs: Inputs, answer: Answer) -> dict[str, float]:
        everything: dict[str, float] = {}
        for prefix, rows in sets.items():
            began = time.time()
            asked = inputs.holding_out(
                Dataset(rows, "eval_dataset", PromptForm(optional=bool(self.environment_factory)))
            )
            for note in asked.notes:
                print(note)
            groups = answer(asked, self.args.num_generations_eval or self.args.num_generations, self.args.temperature)
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
            found = self.figures_of(groups)
            # TRL gives these the prefix `eval` whatever the set's name.
            figures = {f"{each}_{name}": value for each in ("eval", prefix) for name, value in found.items()}
            if has_eval_loss(self.args):
                figures[f"{prefix}_loss"] = metrics.loss_when_fresh(groups, self._end_tokens(), self.args)
            samples = sum(len(answers.tokens) for answers, _ in groups)
            figures |= speed_metrics(prefix, began, samples, math.ceil(samples / self.args.per_device_eval_batch_size))
            self.log(figures)
            if self.args.log_completions:
                log_completions(groups, self.state.global_step, self.args)
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, figures)
            everything |= figures
        return everything

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        args, state = self.args, self.state
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        # It is written last, so a folder that has it is whole.
        (folder / _STATE_FILE).unlink(missing_ok=True)
        self.save_model(str(folder), _internal_call=True)
        if self._run and not args.save_only_model:
            self._run.save_state(folder)
        if state.best_global_step and (best := folder.with_name(f"checkpoint-{state.best_global_step}")).is_dir():
            state.best_model_checkpoint = str(best)
        stateful = [
            each for each in [*self.callback_handler.callbacks, self.control] if isinstance(each, ExportableState)
        ]
        state.stateful_callbacks = transformers.TrainerState(stateful_callbacks=stateful).stateful_callbacks
        state.save_to_json(folder / _STATE_FILE)
        if args.push_to_hub:
            self._push_from_checkpoint(str(folder))
        rotate_checkpoints(args.output_dir, args.save_total_limit, state.best_model_checkpoint, use_mtime=True)


def _rewards(functions: Any, tokenizers: Any, args: GRPOConfig) -> list[Any]:
    functions = [] if functions is None else list(functions) if isinstance(functions, list | tuple) else [functions]
    if not isinstance(tokenizers, list):
        tokenizers = [None] * len(functions) if tokenizers is None else [tokenizers]
    if len(tokenizers) != len(functions):
        raise BadInput(f"there are {len(tokenizers)} reward_processing_classes for {len(functions)} reward_funcs")
    # The revision is the policy's.
    options = {key: value for key, value in policy.load_options(args).items() if key != "revision"}
    return [
        RewardModel(function, tokenizer, options) if isinstance(function, str) or is_model(function) else function
        for function, tokenizer in zip(functions, tokenizers, strict=True)
    ]


def _staleness_note(config: Config) -> str:
    if not config.max_staleness:
        return "max_staleness is 0: as in TRL, each step trains on samples of the newest weights"
    return (
        f"max_staleness is {config.max_staleness}: unlike in TRL, samples may lag the weights by that many steps, "
        "with clipped ratios. GRPOConfig(max_staleness=0) samples as TRL does, but never while it trains"
    )
