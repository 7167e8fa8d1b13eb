"""Trains a model object against a reward model and an async reward. For TRL, import the two classes from trl."""

import asyncio
import itertools
import os

import torch
from datasets import IterableDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from noria import GRPOConfig, GRPOTrainer

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
REWARD_MODEL = os.environ.get("REWARD_MODEL", "trl-lib/Qwen2-0.5B-Reward")


def questions():
    for years in itertools.count(2):
        yield {"prompt": [{"role": "user", "content": f"Suggest a gift for someone who turns {years % 90 + 2}."}]}


async def ends_a_sentence(completions, **kwargs):
    await asyncio.sleep(0.01)  # A judge on a server would be called here.
    return [float(completion[0]["content"].rstrip().endswith(".")) for completion in completions]


trainer = GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
    processing_class=AutoTokenizer.from_pretrained(MODEL, padding_side="left"),
    reward_funcs=[REWARD_MODEL, ends_a_sentence],
    args=GRPOConfig(
        output_dir="runs/reward_model",
        bf16=torch.cuda.is_available(),
        max_steps=4,
        num_generations=4,
        max_completion_length=24,
        learning_rate=2e-5,
        beta=0.04,
        logging_steps=2,
        log_completions=True,
        num_completions_to_print=2,
    ),
    train_dataset=IterableDataset.from_generator(questions),
)
trainer.train()
trainer.save_model()
