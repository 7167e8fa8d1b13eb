"""Trains an adapter to name the intent of a SNIPS request. For TRL, import the two classes from trl.

DATA is a file of JSON lines, each with `text` and `label`.
"""

import os
import re

import torch
from datasets import Dataset
from peft import LoraConfig

from noria import GRPOConfig, GRPOTrainer

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
LABELS = ["playlist", "restaurant", "weather", "music", "rating", "search", "cinema"]
QUESTION = "Classify the request as one of: {labels}.\n\nRequest: {text}\n\nAnswer with one word."


def to_prompt(row):
    question = QUESTION.format(labels=", ".join(LABELS), text=row["text"])
    return {"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]}


def named_in(completion):
    return [name for name in LABELS if re.search(rf"\b{name}\b", completion[0]["content"].lower())]


def accuracy(completions, label, **kwargs):
    return [float(named_in(completion) == [right]) for completion, right in zip(completions, label, strict=True)]


def one_label(completions, **kwargs):
    return [float(len(named_in(completion)) == 1) for completion in completions]


if __name__ == "__main__":
    trainer = GRPOTrainer(
        model=MODEL,
        reward_funcs=[accuracy, one_label],
        args=GRPOConfig(
            output_dir="runs/lora",
            bf16=torch.cuda.is_available(),
            activation_checkpointing=False,
            max_steps=int(os.environ.get("STEPS", 24)),
            per_device_train_batch_size=8,
            gradient_accumulation_steps=4,
            num_generations=4,
            max_completion_length=4,
            temperature=0.7,
            learning_rate=3e-4,
            lr_scheduler_type="constant",
            # Scaled, the reward for the form alone would soon have the model name one label for everything.
            scale_rewards="none",
            reward_weights=[1.0, 0.05],
            logging_steps=2,
        ),
        train_dataset=Dataset.from_json(os.environ["DATA"]).map(to_prompt),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.model.print_trainable_parameters()
    trainer.train()
    trainer.save_model()
