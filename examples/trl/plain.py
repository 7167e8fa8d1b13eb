"""Trains every weight to answer in about 40 characters. For TRL, import the two classes from trl."""

import os

import torch
from datasets import Dataset

from noria import GRPOConfig, GRPOTrainer

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
TOPICS = ["rain", "bread", "chess", "trains", "sleep", "maps", "bees", "music"]
FORMS = ["Describe {}.", "Why do people like {}?", "Tell me a fact about {}."]


def about_40_characters(completions, **kwargs):
    return [-abs(40 - len(completion[0]["content"])) for completion in completions]


dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": f.format(t)}]} for f in FORMS for t in TOPICS])
args = GRPOConfig(
    output_dir="runs/plain",
    bf16=torch.cuda.is_available(),
    num_train_epochs=1,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_completion_length=24,
    learning_rate=2e-5,
    logging_steps=2,
)
trainer = GRPOTrainer(model=MODEL, reward_funcs=about_40_characters, args=args, train_dataset=dataset)
result = trainer.train()
trainer.save_model(args.output_dir)
print(result.metrics)
