"""Trains a model to multiply with a tool. For TRL, import the two classes from trl."""

import os

import torch
from datasets import Dataset
from peft import LoraConfig

from noria import GRPOConfig, GRPOTrainer

MODEL = os.environ.get("MODEL", "Qwen/Qwen3-0.6B")


def multiply(a: int, b: int) -> int:
    """Multiplies two integers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def right_answer(completions, product, **kwargs):
    lasts = [completion[-1] for completion in completions]
    return [
        float(last["role"] == "assistant" and str(right) in (last.get("content") or ""))
        for last, right in zip(lasts, product, strict=True)
    ]


def few_words(completion_ids, **kwargs):
    return [-len(set(ids)) / 1000 for ids in completion_ids]


rows = [
    {"prompt": [{"role": "user", "content": f"What is {a} times {b}?"}], "product": a * b}
    for a in range(317, 900, 97)
    for b in range(43, 99, 13)
]
trainer = GRPOTrainer(
    model=MODEL,
    reward_funcs=[right_answer, few_words],
    tools=[multiply],
    args=GRPOConfig(
        output_dir="runs/tools",
        bf16=torch.cuda.is_available(),
        max_steps=2,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=96,
        max_tool_calling_iterations=2,
        chat_template_kwargs={"enable_thinking": False},
        learning_rate=1e-4,
        logging_steps=1,
    ),
    train_dataset=Dataset.from_list(rows),
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
