"""One call of `train`: its epochs and steps, with the events and control flags of transformers' callbacks."""

import shutil
import time
from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.grpo import metrics
from noria.grpo.completions import log_completions
from noria.grpo.translation import Length
from noria.run.stepping import Step, SteppedRun

# isort: split
import torch
import transformers
from transformers.trainer_utils import sort_checkpoints, speed_metrics


class Flow:
    def __init__(self, trainer: Any, length: Length, samples_per_step: int) -> None:
        self._trainer, self._length, self._samples_per_step = trainer, length, samples_per_step
        self._args, self._state, self._first_step = trainer.args, trainer.state, trainer.state.global_step
        self._last: Step | None = None
        # The figures of the steps since the last log.
        self._unlogged: list[dict[str, float]] = []
        self._total_loss = 0.0
        self._show_an_optimizer()

    def train(self, run: SteppedRun | None) -> tuple[int, float, dict[str, float]]:
        """The last step, the mean loss and the closing metrics. Without a run there is no step left to take."""
        trainer, began = self._trainer, time.time()
        self._tell("on_train_begin")
        if self._args.eval_on_start:
            trainer.evaluate()
        for epoch in range(self._first_step // self._length.steps_per_epoch, self._length.epochs):
            if not run or trainer.control.should_training_stop:
                break
            self._run_epoch(run, epoch)
        steps = self._state.global_step - self._first_step
        loss = self._total_loss / max(1, steps)
        figures = speed_metrics("train", began, steps * self._samples_per_step, steps)
        figures |= {"total_flos": self._state.total_flos, "train_loss": loss}
        trainer.log(figures)
        if self._state.best_model_checkpoint:
            self._settle_on_the_best()
        self._tell("on_train_end")
        trainer._finish_current_push()
        return self._state.global_step, loss, figures

    def _run_epoch(self, run: SteppedRun, epoch: int) -> None:
        trainer, per_epoch = self._trainer, self._length.steps_per_epoch
        self._tell("on_epoch_begin")
        for done in range(max(0, self._first_step - epoch * per_epoch), per_epoch):
            self._tell("on_step_begin")
            for _ in range(self._args.gradient_accumulation_steps - 1):
                self._tell("on_substep_end")
            self._tell("on_pre_optimizer_step")
            self._step(run)
            self._tell("on_optimizer_step")
            trainer.lr_scheduler.step()
            self._state.global_step, self._state.epoch = self._state.global_step + 1, epoch + (done + 1) / per_epoch
            self._tell("on_step_end")
            self._obey_control()
            trainer.control.should_training_stop |= self._state.global_step >= self._length.max_steps
            if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
                break
        self._tell("on_epoch_end")
        self._obey_control()

    def _step(self, run: SteppedRun) -> None:
        optimizer = self._trainer.optimizer
        if [group["lr"] for group in optimizer.param_groups] != self._trainer.lr_scheduler.get_last_lr():
            raise BadInput("a callback has changed the learning rate, which only GRPOConfig's schedule can do")
        step = self._last = run.step()
        self._state.num_input_tokens_seen += sum(run.tokens_of(answers) for answers, _ in step.groups)
        self._total_loss += step.metrics["loss"]
        figures = self._trainer.figures_of(step.groups) | metrics.of_record(step.metrics)
        self._unlogged.append({"loss": step.metrics["loss"]} | figures)

    def _obey_control(self) -> None:
        trainer = self._trainer
        if trainer.control.should_log and self._unlogged and self._last:
            latest = {name: self._last.metrics[name] for name in ("grad_norm", "learning_rate")}
            means, self._unlogged = metrics.mean_of(self._unlogged), []
            tokens = {"num_tokens": float(self._state.num_input_tokens_seen)}
            trainer.log({"loss": means["loss"]} | latest | tokens | means)
            if self._args.log_completions and self._last.groups:
                log_completions(self._last.groups, self._state.global_step, self._args)
        if trainer.control.should_evaluate:
            is_best = trainer._determine_best_metric(metrics=trainer.evaluate(), trial=None)
            if self._args.save_strategy == "best":
                trainer.control.should_save = is_best
        if trainer.control.should_save:
            trainer._save_checkpoint(trainer.model, None)
            self._tell("on_save")

    def _settle_on_the_best(self) -> None:
        if self._args.load_best_model_at_end:
            self._trainer.load_best_model()
        if self._args.save_total_limit == 1:
            for folder in sort_checkpoints(self._args.output_dir):
                if not Path(folder).samefile(self._state.best_model_checkpoint):
                    shutil.rmtree(folder)

    def _tell(self, event: str) -> None:
        trainer = self._trainer
        # Trackers upload the model at the end.
        if event == "on_train_end" or trainer.has_own_callbacks():
            trainer.update_model()
        trainer.control = getattr(trainer.callback_handler, event)(self._args, self._state, trainer.control)

    def _show_an_optimizer(self) -> None:
        """Callbacks read the learning rate from these two. They get no gradient, and so change nothing."""
        trainer, args, steps = self._trainer, self._args, self._length.max_steps
        trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        betas = args.adam_beta1, args.adam_beta2
        optimizer = torch.optim.AdamW(trained, args.learning_rate, betas, args.adam_epsilon, args.weight_decay)
        scheduler = transformers.get_scheduler(args.lr_scheduler_type, optimizer, args.get_warmup_steps(steps), steps)
        # The scheduler warns unless the optimizer has stepped before it.
        optimizer.zero_grad()
        optimizer.step()
        for _ in range(self._first_step):
            scheduler.step()
        trainer.optimizer = trainer.callback_handler.optimizer = optimizer
        trainer.lr_scheduler = trainer.callback_handler.lr_scheduler = scheduler
