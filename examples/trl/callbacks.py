"""Stops after three steps, resumes, and keeps the best weights. For TRL, import the two classes from trl."""

import os

import torch
from datasets import Dataset
from transformers import EarlyStoppingCallback, TrainerCallback

from noria import GRPOConfig, GRPOTrainer

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


class TakeABreak(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3:
            control.should_save = control.should_training_stop = True


def digits(completions, trainer_state, log_metric, **kwargs):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]


def make_trainer(*callbacks):
    sums = Dataset.from_list([{"prompt": f"{a} + {b} ="} for a in range(4) for b in range(3)])
    sums = sums.train_test_split(4, seed=0)
    args = GRPOConfig(
        output_dir="runs/callbacks",
        bf16=torch.cuda.is_available(),
        num_train_epochs=2,
        num_generations=4,
        max_completion_length=8,
        learning_rate=2e-5,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        load_best_model_at_end=True,
        metric_for_best_model="eval_reward",
    )
    callbacks = [EarlyStoppingCallback(early_stopping_patience=4), *callbacks]
    return GRPOTrainer(MODEL, digits, args, sums["train"], sums["test"], callbacks=callbacks)


make_trainer(TakeABreak()).train()
trainer = make_trainer()
result = trainer.train(resume_from_checkpoint=True)
trainer.save_model()
print(f"{result.global_step} steps; the best are the weights in {trainer.state.best_model_checkpoint}")
print(trainer.evaluate())
