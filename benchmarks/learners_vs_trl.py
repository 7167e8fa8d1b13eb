"""One step's forward and backward pass with LoRA: Noria's two learners beside TRL's AsyncGRPOTrainer.

All three get the same model, adapter shape, samples and clipped loss, in fp32, and take turns in one process. Every
sample has an advantage, so none is skipped. All of TRL's step is its own but for its GPU attention kernel, for which
padded, batched SDPA stands in. Its checkpointing and score centering are off, as both would only slow it.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workloads import GROUP_SIZE, MODEL, RANK, record

from noria import _core, engine

# isort: split
import datasets
import numpy as np
import peft
import trl
from noria.config.file import make_config
from noria.learners.choice import start_learner
from noria.store.hub import ModelFiles, open_model
from trl.trainer import async_grpo_trainer
from trl_on_cpu import stand_in_for_the_gpu

# As in the batches that a learner takes: (prompt, [(tokens, logprobs, advantage), ...]).
Groups = list[tuple[list[int], list[tuple[list[int], list[float], float]]]]
# Runs the passes, and returns the mean entropy, which shows that all sides have computed the same.
Side = Callable[[Groups], float]
# Either workload fits one row, so TRL repeats no prefix.
TRL_TOKEN_BUDGET = 2048


@dataclass(frozen=True)
class Shape:
    groups: int
    template_tokens: int
    prompt_tokens: int
    completion_tokens: int


SHAPES = {"quickstart": Shape(12, 30, 20, 3), "short": Shape(4, 0, 64, 24)}


def make_groups(shape: Shape) -> Groups:
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(1000, 5000), k=count)

    def sample() -> tuple[list[int], list[float], float]:
        return tokens(shape.completion_tokens), [-11.0] * shape.completion_tokens, rng.choice([-1.0, 1.0])

    template = tokens(shape.template_tokens)
    return [
        (template + tokens(shape.prompt_tokens), [sample() for _ in range(GROUP_SIZE)]) for _ in range(shape.groups)
    ]


def noria_side(files: ModelFiles, trainer: str) -> Side:
    config = make_config({"model": MODEL, "output_dir": "unused", "max_steps": 1, "device": "cpu", "lora_r": RANK})
    learner = _core.Trainer(start_learner(config.model_copy(update={"trainer": trainer}), files, "cpu"), files.folder)
    return lambda groups: learner.compute_gradients(groups)["entropy"]


def trl_sample(group: int, prompt: list[int], tokens: list[int], logprobs: list[float], advantage: float) -> Any:
    length = len(prompt) + len(tokens)
    return {
        "input_ids": np.array(prompt + tokens),
        "completion_mask": np.arange(length) >= len(prompt),
        "old_log_probs": np.array([0.0] * len(prompt) + logprobs),
        "sampling_mask": np.zeros(0, np.int64),
        "sampling_mask_counts": np.zeros(length, np.int64),
        "sampler_ids": np.zeros((length, 0), np.int64),
        "sampler_log_probs": np.zeros((length, 0), np.float32),
        "advantage": advantage,
        "group_id": group,
        "metrics": {},
    }


def trl_side(files: ModelFiles, scratch: str) -> Side:
    stand_in_for_the_gpu()

    class WithoutServer(trl.AsyncGRPOTrainer):
        def _init_lora_sync(self, _: object) -> bool:
            return True

    off = dict.fromkeys(("bf16", "activation_checkpointing", "score_centering"), False)
    trainer = WithoutServer(
        str(files.folder),
        lambda **_: [],
        trl.AsyncGRPOConfig(scratch, max_steps=1, use_cpu=True, report_to="none", **off),
        datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": ""}]}]),
        peft_config=peft.LoraConfig(r=RANK, target_modules="all-linear"),
    )
    assert not trainer.model.is_activation_checkpointing
    trainer.current_gradient_accumulation_steps = 1
    collate = async_grpo_trainer.DataCollatorForRollout(0, token_budget=TRL_TOKEN_BUDGET)

    def run(groups: Groups) -> float:
        row = async_grpo_trainer.TreeRow()
        for group, (prompt, samples) in enumerate(groups):
            for sample in samples:
                row.add(trl_sample(group, prompt, *sample))
        trainer.model.zero_grad()
        trainer.training_step(trainer.model, collate([[row]]), None)
        return float(trainer._metrics["train"]["entropy"][-1])

    return run


def compare(name: str, sides: dict[str, Side], repeats: int) -> None:
    groups = make_groups(SHAPES[name])
    entropies = [side(groups) for side in sides.values()]
    assert max(entropies) - min(entropies) < 1e-3, f"the sides disagree: {entropies}"
    wall, cpu = defaultdict(list), defaultdict(list)
    for _ in range(repeats):
        for label, side in sides.items():
            starts = time.perf_counter(), time.process_time()
            side(groups)
            wall[label].append(time.perf_counter() - starts[0])
            cpu[label].append(time.process_time() - starts[1])
    print(f"{name}: {SHAPES[name]}")
    times = {label: {"s": statistics.median(wall[label]), "cpu_s": statistics.median(cpu[label])} for label in sides}
    for label, figures in times.items():
        print(f"  {label:<14}{figures['s']:6.2f} s, {figures['cpu_s']:6.2f} s of CPU")
    ratios = {f"{label}_learner_{name}": times["trl"]["s"] / times[label]["s"] for label in ("native", "transformers")}
    record(ratios, **{f"learners_{name}": times})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    engine.use_threads(arguments.threads)
    files = open_model(MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        sides = {name: noria_side(files, name) for name in ("native", "transformers")} | {
            "trl": trl_side(files, scratch)
        }
        for name in arguments.only:
            compare(name, sides, arguments.repeats)


if __name__ == "__main__":
    main()
